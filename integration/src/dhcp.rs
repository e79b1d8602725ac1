//! A real DHCP server outside, and the plugin's daemon on the host.

use std::fs::{self, File};
use std::net::IpAddr;
use std::os::unix::net::UnixStream;
use std::process::Stdio;

use serde_json::json;

use crate::daemons::Daemon;
use crate::{CNI_PATH, Host, Missing, Network, Node, SCRATCH, tools, wait_until};

pub const SOCKET: &str = "/run/cni/dhcp.sock";

impl Network {
    /// A macvlan on the host's `eth0`, with its address from DHCP.
    pub fn leased() -> Self {
        Self::stacked("lan", "macvlan", 1).set("macvlan", "ipam", json!({"type": "dhcp"}))
    }
}

impl Host {
    /// Runs whichever `dhcp` is installed. Dropping it kills it.
    pub fn start_dhcp_daemon(&self, flags: &[&str]) -> Daemon {
        let mut command = self.command(format!("{CNI_PATH}/dhcp"));
        let daemon = Daemon::start(command.arg("daemon").args(flags).stderr(Stdio::null()));
        self.wait_for_dhcp_daemon();
        daemon
    }

    pub fn wait_for_dhcp_daemon(&self) {
        wait_until("the DHCP daemon", || {
            self.enter(|| UnixStream::connect(SOCKET)).is_ok()
        });
    }
}

/// It leases 192.0.2.100 to 192.0.2.139 for two minutes, and wants each renewed after three seconds.
pub struct Dnsmasq {
    outside: Node,
    _daemon: Daemon,
}

impl Dnsmasq {
    /// Another `--dhcp-range` among the options replaces the usual one. It starts with no leases.
    pub fn start(host: &Host, options: &[&str]) -> Result<Self, Missing> {
        let (tool, outside) = (tools::DNSMASQ.get()?, host.outside());
        outside.write(Self::path("leases"), "");
        let log = outside
            .enter(|| File::create(Self::path("log")))
            .expect("a log");
        let has_range = options.iter().any(|one| one.starts_with("--dhcp-range"));
        let mut command = outside.command(tool.program("dnsmasq"));
        command.envs(tool.env()).stderr(log);
        command.args([
            "--no-daemon",
            "--conf-file=/dev/null",
            "--port=0",
            "--log-facility=/dev/null",
            "--log-dhcp",
        ]);
        command.args([
            "--no-ping",
            "--dhcp-authoritative",
            "--dhcp-option=option:T1,3",
        ]);
        command.arg(format!("--dhcp-leasefile={}", Self::path("leases")));
        command.args((!has_range).then_some("--dhcp-range=192.0.2.100,192.0.2.139,2m"));
        let server = Self {
            _daemon: Daemon::start(command.args(options)),
            outside: outside
                .node_at("outside", outside.network_path())
                .expect("a second handle"),
        };
        wait_until("dnsmasq", || server.log().contains("IP range"));
        Ok(server)
    }

    fn path(kind: &str) -> String {
        format!("{SCRATCH}/dnsmasq.{kind}")
    }

    pub fn log(&self) -> String {
        self.outside.read(Self::path("log"))
    }

    /// A line for each lease: its end, MAC, address, host name and client ID.
    pub fn leases(&self) -> Vec<Vec<String>> {
        let text = self
            .outside
            .enter(|| fs::read_to_string(Self::path("leases")))
            .expect("the leases");
        text.lines()
            .map(|line| line.split(' ').map(String::from).collect())
            .collect()
    }

    pub fn leased(&self) -> Vec<IpAddr> {
        self.leases()
            .iter()
            .filter_map(|lease| lease.get(2)?.parse().ok())
            .collect()
    }

    /// Waits until it has acknowledged the address once more.
    #[track_caller]
    pub fn wait_for_renewal(&self, address: IpAddr) {
        let count = || {
            self.log()
                .matches(&format!("DHCPACK(eth0) {address} "))
                .count()
        };
        let before = count();
        wait_until("a renewal", || count() > before);
    }
}
