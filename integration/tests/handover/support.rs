use holdfast_integration::*;
use serde_json::json;

pub fn network() -> Network {
    Network::bridged("net", &["10.1.0.0/24"]).at_version("1.0.0")
}

pub fn on_port(network: &Network, id: &str, port: u16) -> Attachment {
    Attachment::new(network, id)
        .scheduled()
        .port(port, SERVED_PORT)
}

pub fn reference_host() -> Result<Host, Missing> {
    let host = Host::options().plugins(Plugins::Reference).start()?;
    // Without this, each IPv6 address of theirs is unusable for a second or two.
    host.set_sysctl("ipv6/conf/default/accept_dad", "0");
    Ok(host)
}

/// Whether the installed reference has its nftables back ends. The packaged one is too old.
pub fn has_nftables(host: &Host) -> bool {
    let answer = host.run(&host.plain_call("portmap", Verb::Version, &json!({})));
    answer.unwrap()["supportedVersions"]
        .to_string()
        .contains("1.1.0")
}

/// All that a run of `holdfast` printed. It must have exited with `status`.
#[track_caller]
pub fn holdfast(host: &Host, arguments: &str, status: i32) -> String {
    let output = host.try_sh(&format!("exec holdfast {arguments} 2>&1"));
    let text = String::from_utf8(output.stdout).unwrap();
    println!("$ holdfast {arguments}\n{text}");
    assert_eq!(output.status.code(), Some(status), "{text}");
    text
}

/// The host's rules, link names and journals.
pub fn everything(host: &Host) -> String {
    let script = "nft --stateless list ruleset; ip link show | grep altname || true";
    format!(
        "{}{:#?}{:#?}",
        host.sh(script),
        host.iptables_rules(),
        host.journals()
    )
}

/// A running `holdfast watch`.
pub struct Watch(std::process::Child);

impl Watch {
    pub fn start(host: &Host) -> Self {
        let mut command = host.command("sh");
        command.args(["-c", "exec holdfast watch --interval 1 2>/run/watch.log"]);
        let watch = Self(host.enter(|| command.spawn()).unwrap());
        wait_until("watch to start", || {
            host.try_sh("grep -q watching /run/watch.log")
                .status
                .success()
        });
        watch
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        self.0.kill().and_then(|()| self.0.wait()).unwrap();
    }
}
