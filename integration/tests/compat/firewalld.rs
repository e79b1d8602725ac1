//! `firewall` beside a real firewalld, on a D-Bus of the host's own.

use std::process::{Command, Stdio};

use holdfast_integration::tools::Package;
use holdfast_integration::*;
use serde_json::json;

use crate::support::*;

const DBUS: Package = Package::debian(&["dbus-daemon", "dbus-bin"], &["dbus-daemon", "dbus-send"]);
const FIREWALLD: Package = Package::debian(&["firewalld"], &["firewalld"]).never_from_path();

const USUAL_SOCKET: &str = "/run/dbus/system_bus_socket";
const NAME: &str = "org.fedoraproject.FirewallD1";

struct Firewalld<'a> {
    host: &'a Host,
    socket: &'static str,
    _daemons: [Daemon; 2],
}

fn start_bus(host: &Host, socket: &str) -> Result<Daemon, Missing> {
    host.add_tool(&DBUS.get()?);
    let configuration = format!(
        r#"<busconfig>
          <listen>unix:path={socket}</listen>
          <auth>EXTERNAL</auth>
          <policy context="default">
            <allow own="*"/><allow send_destination="*"/><allow receive_sender="*"/>
          </policy>
        </busconfig>"#
    );
    host.write("/run/dbus/bus.conf", configuration);
    let mut bus = host.command("dbus-daemon");
    let bus = bus.args(["--nofork", "--config-file=/run/dbus/bus.conf"]);
    let bus = Daemon::start(bus.stderr(Stdio::null()));
    wait_until("the bus", || {
        host.enter(|| std::fs::exists(socket).unwrap())
    });
    Ok(bus)
}

impl<'a> Firewalld<'a> {
    fn start(host: &'a Host, socket: &'static str) -> Result<Self, Missing> {
        let (root, tool) = (FIREWALLD.unpack()?, FIREWALLD.get()?);
        let bus = start_bus(host, socket)?;
        host.write("/run/firewalld.d/firewalld.conf", "DefaultZone=public\n");
        let mut firewalld = host.command(tool.program("firewalld"));
        firewalld
            .envs(tool.env())
            .env("PYTHONPATH", root.join("usr/lib/python3/dist-packages"))
            .env("DBUS_SYSTEM_BUS_ADDRESS", format!("unix:path={socket}"))
            .args(["--nofork", "--nopid", "--log-target", "file"])
            .args(["--log-file", "/run/firewalld.log"])
            .args(["--system-config", "/run/firewalld.d", "--default-config"])
            .arg(root.join("usr/lib/firewalld"));
        let started = Self {
            host,
            socket,
            _daemons: [Daemon::start(&mut firewalld), bus],
        };
        wait_until("firewalld", || {
            let answer = started.call("getDefaultZone").output();
            answer.unwrap().status.success()
        });
        Ok(started)
    }

    fn call(&self, method: &str) -> Command {
        let mut send = self.host.command("dbus-send");
        send.arg(format!("--bus=unix:path={}", self.socket))
            .args(["--print-reply", &format!("--dest={NAME}")])
            .args(["/org/fedoraproject/FirewallD1", &format!("{NAME}.{method}")]);
        send
    }

    fn sources(&self, zone: &str) -> Vec<String> {
        let mut call = self.call("zone.getSources");
        let answer = call.arg(format!("string:{zone}")).output().unwrap();
        assert!(answer.status.success(), "{answer:?}");
        let answer = String::from_utf8(answer.stdout).unwrap();
        let quoted = answer.split('"').skip(1).step_by(2);
        quoted.map(Into::into).collect()
    }

    fn reload(&self) {
        assert!(self.call("reload").output().unwrap().status.success());
    }
}

fn network(backend: Option<&str>) -> Network {
    dual_network().set("firewall", "backend", backend)
}

#[test]
fn a_running_firewalld_is_found_told_checked_and_told_again() {
    let host = need!(Host::new());
    let firewalld = need!(Firewalld::start(&host, USUAL_SOCKET));
    host.outside().serve(80);
    let web = host.start_web(&network(None));
    assert_eq!(
        firewalld.sources("trusted"),
        ["10.1.0.2/32", "fd00:1::2/128"]
    );

    host.assert_mends(&web, "trusted", || {
        firewalld.reload();
        web.assert_unreachable((OUTSIDE_V4, 80));
    });
    web.assert_reaches((OUTSIDE_V4, 80), "outside");
    web.assert_reaches((OUTSIDE_V6, 80), "outside");
    host.outside().assert_reaches((HOST_V4, 8080), "web");

    host.attach(web.attachment.clone());
    host.assert_removes(&[&web]);
    assert!(firewalld.sources("trusted").is_empty());

    // Nomad's `"backend": "iptables"` means that firewalld is not asked.
    host.start_on(&network(Some("iptables")), "direct");
    assert!(firewalld.sources("trusted").is_empty());
}

#[test]
fn the_zone_and_the_bus_are_the_ones_asked_for() {
    let host = need!(Host::new());
    let firewalld = need!(Firewalld::start(&host, "/run/dbus/other"));
    host.set_env("DBUS_SYSTEM_BUS_ADDRESS", "unix:path=/run/dbus/other");
    let in_zone = |zone| network(Some("firewalld")).set("firewall", "firewalldZone", zone);
    host.assert_refuses(Attachment::new(&in_zone("nowhere"), "lost"), &["nowhere"]);

    let web = host.start_web(&in_zone("internal").at_version("1.1.0"));
    assert_eq!(firewalld.sources("internal").len(), 2);
    assert!(firewalld.sources("trusted").is_empty());

    let attachment = web.kill();
    host.gc(&attachment.network, Some(&[])).unwrap();
    assert!(firewalld.sources("internal").is_empty());
    host.assert_clean();
}

#[test]
fn sources_that_the_reference_added_are_checked_and_removed() {
    let host = need!(reference::host(Flavour::Nft));
    let firewalld = need!(Firewalld::start(&host, USUAL_SOCKET));
    let web = host.start_web(&network(None));
    assert_eq!(firewalld.sources("trusted").len(), 2);

    host.install_ours();
    host.check(&web.attachment).unwrap();
    host.del(&web.attachment).unwrap();
    assert!(firewalld.sources("trusted").is_empty());
    host.assert_clean();
}

#[test]
fn without_firewalld_on_the_bus_iptables_serves_unless_firewalld_was_named() {
    let host = need!(Host::new());
    let _bus = need!(start_bus(&host, USUAL_SOCKET));
    let named = Attachment::new(&network(Some("firewalld")), "named");
    host.assert_refuses(named, &["firewalld"]);

    host.outside().serve(80);
    host.drop_forwarding();
    let web = host.start_web(&dual_network().with("firewall", json!({"backend": ""})));
    web.assert_reaches((OUTSIDE_V4, 80), "outside");
}
