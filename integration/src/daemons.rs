//! Servers that a test starts.

use std::path::Path;
use std::process::{Child, Command, Stdio};

use crate::tools::{self, Package};
use crate::{BIN_DIR, Host, Missing, wait_until};

const DBUS: Package = Package::debian(&["dbus-daemon", "dbus-bin"], &["dbus-daemon", "dbus-send"]);
const FIREWALLD: Package = Package::debian(&["firewalld"], &["firewalld"]).never_from_path();
const FIREWALLD_2: Package =
    Package::debian_suite("trixie", &["firewalld", "python3-firewall"], &[]);

/// Where the system bus listens.
pub const USUAL_SOCKET: &str = "/run/dbus/system_bus_socket";
const NAME: &str = "org.fedoraproject.FirewallD1";

/// A process that ends with the test.
pub struct Daemon(Child);

impl Daemon {
    #[track_caller]
    pub fn start(command: &mut Command) -> Self {
        Self(command.spawn().expect("starting a daemon"))
    }

    /// Its process ID.
    pub fn id(&self) -> u32 {
        self.0.id()
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        // It may have ended by itself, which the test will have noticed.
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// A real firewalld, on a D-Bus of the host's own.
pub struct Firewalld<'a> {
    host: &'a Host,
    socket: &'static str,
    daemons: [Daemon; 2],
}

/// A system bus that lets everyone in.
pub fn start_bus(host: &Host, socket: &str) -> Result<Daemon, Missing> {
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
    pub fn start(host: &'a Host, socket: &'static str) -> Result<Self, Missing> {
        Self::start_from(&FIREWALLD.unpack()?, "", "", host, socket)
    }

    /// Debian 13's, which is firewalld 2, with further lines for its `firewalld.conf`.
    pub fn start_second(host: &'a Host, settings: &str) -> Result<Self, Missing> {
        // It needs its own release's libnftables, and so that release's loader.
        let libraries = format!(
            "'{}'/usr/lib/*-linux-gnu",
            tools::DEBIAN_13_FIREWALL.unpack()?.display()
        );
        let python = format!(
            "sh -c 'exec $0/ld-linux*.so.? --library-path $0:$LD_LIBRARY_PATH /usr/bin/python3 \"$@\"' {libraries}"
        );
        Self::start_from(
            &FIREWALLD_2.unpack()?,
            &python,
            settings,
            host,
            USUAL_SOCKET,
        )
    }

    /// Both releases run on the Python modules that this machine's needs.
    fn start_from(
        root: &Path,
        interpreter: &str,
        settings: &str,
        host: &'a Host,
        socket: &'static str,
    ) -> Result<Self, Missing> {
        let (base, tool) = (FIREWALLD.unpack()?, FIREWALLD.get()?);
        let bus = start_bus(host, socket)?;
        host.write(
            "/run/firewalld.d/firewalld.conf",
            format!("DefaultZone=public\n{settings}\n"),
        );
        let modules = [root, &base].map(|root| root.join("usr/lib/python3/dist-packages"));
        let modules = std::env::join_paths(modules).expect("paths without a colon");
        let variables = tool.env().chain([("PYTHONPATH", &modules)]);
        let variables = String::from_iter(
            variables.map(|(key, value)| format!("{key}='{}' ", value.display())),
        );
        for (dir, name) in [("sbin", "firewalld"), ("bin", "firewall-cmd")] {
            let script = format!(
                "{variables} exec {interpreter} '{}/usr/{dir}/{name}' \"$@\"",
                root.display()
            );
            host.write_script(&format!("{BIN_DIR}/{name}"), &script);
        }
        let mut firewalld = host.command(format!("{BIN_DIR}/firewalld"));
        firewalld
            .env("DBUS_SYSTEM_BUS_ADDRESS", format!("unix:path={socket}"))
            .args(["--nofork", "--nopid", "--log-target", "file"])
            .args(["--log-file", "/run/firewalld.log"])
            .args(["--system-config", "/run/firewalld.d", "--default-config"])
            .arg(root.join("usr/lib/firewalld"));
        let started = Self {
            host,
            socket,
            daemons: [Daemon::start(&mut firewalld), bus],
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

    pub fn sources(&self, zone: &str) -> Vec<String> {
        let mut call = self.call("zone.getSources");
        let answer = call.arg(format!("string:{zone}")).output().unwrap();
        assert!(answer.status.success(), "{answer:?}");
        let answer = String::from_utf8(answer.stdout).unwrap();
        let quoted = answer.split('"').skip(1).step_by(2);
        quoted.map(Into::into).collect()
    }

    pub fn process(&self) -> u32 {
        self.daemons[0].id()
    }

    pub fn reload(&self) {
        assert!(self.call("reload").output().unwrap().status.success());
    }
}
