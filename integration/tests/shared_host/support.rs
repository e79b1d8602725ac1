//! What the tests of this binary share.

use std::process::{Child, Command};

use holdfast_integration::*;

pub const SUBNET_V4: &str = "10.1.0.0/24";
pub const SUBNET_V6: &str = "fd00:1::/64";

/// Variables with values that they do not take.
pub const BAD_SETTINGS: [(&str, &str); 3] = [
    ("HOLDFAST_BACKEND", "iptable"),
    ("HOLDFAST_REPAIR", "sometimes"),
    ("HOLDFAST_TIMEOUT", "soon"),
];

/// The whole chain on the bridge `net`, at a version that every reference release takes.
pub fn ipv4() -> Network {
    Network::bridged("net", &[SUBNET_V4]).at_version("1.0.0")
}

pub fn dual_stack() -> Network {
    Network::bridged("net", &[SUBNET_V4, SUBNET_V6]).at_version("1.0.0")
}

/// The container `web`, with its server published on 8080.
pub fn web_on(network: &Network) -> Attachment {
    Attachment::new(network, "web").port(8080, SERVED_PORT)
}

/// A container with every kind of rule, and a client that its conditions exclude.
pub struct Gated {
    pub web: Workload,
    pub excluded: Neighbour,
}

impl Gated {
    pub fn launch(host: &Host) -> Self {
        let excluded = host.neighbour("excluded", 1);
        let network = host
            .excluding(&excluded, dual_stack())
            .set("bridge", "macspoofchk", true);
        let web = web_on(&network)
            .port_on(HOST_V4, 8081, SERVED_PORT)
            .port_on(HOST_V6, 8081, SERVED_PORT);
        let web = host.launch(web);
        Self { web, excluded }
    }

    /// Tries TCP alone, where a refusal needs no waiting.
    #[track_caller]
    pub fn assert_shut(&self, when: &str) {
        for address in [HOST_V4, HOST_V6] {
            for port in [8080, 8081] {
                let answer = self.excluded.ask_briefly(Protocol::Tcp, (address, port));
                assert!(
                    answer.is_err(),
                    "port {port} of {address} is open to all {when}"
                );
            }
        }
    }

    #[track_caller]
    pub fn assert_works(&self, host: &Host) {
        host.assert_works(&self.web);
        for address in [HOST_V4, HOST_V6] {
            host.outside().assert_reaches((address, 8081), "web");
        }
        self.assert_shut("on a host that should be whole");
    }
}

/// Asserts that CHECK fails after `damage`, and that both kinds of repair mend it.
#[track_caller]
pub fn assert_noticed_and_mended(host: &Host, workload: &Workload, what: &str, damage: impl Fn()) {
    let attachment = &workload.attachment;
    let assert_whole = |when: &str| {
        if let Err(error) = host.check_only(attachment) {
            panic!("CHECK {when} {what}: {error}");
        }
        host.assert_works(workload);
    };
    damage();
    assert!(
        host.check_only(attachment).is_err(),
        "CHECK passes over {what}"
    );
    host.check_and_repair(attachment).expect(what);
    assert_whole("after it repaired");

    damage();
    host.sh("exec holdfast repair");
    assert_whole("after the command repaired");
}

/// Puts shell commands in front of the program at `path`. They may exit in its place.
pub fn wrap(host: &Host, path: &str, commands: &str) {
    // iptables goes by the name under which it is run, so only the directory may change.
    let real = format!("{SCRATCH}/wrapped{path}");
    host.sh(&format!("mkdir -p $(dirname {real}); mv {path} {real}"));
    host.write_script(path, &format!("{commands}\nexec {real} \"$@\""));
}

/// A process that ends with the test.
pub struct Background(Child);

impl Background {
    #[track_caller]
    pub fn start(command: &mut Command) -> Self {
        Self(command.spawn().expect("starting a process"))
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        // It may have ended by itself, which the test will have noticed.
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
