//! Firewall reloads: flushes, and old rulesets that come back.

use std::net::IpAddr;
use std::sync::Mutex;
use std::time::Instant;

use holdfast_integration::{Flavour, Host, OUTSIDE_V4};

/// It outlasts a reboot.
const SAVED: &str = "/run/host/saved";
/// The operator keeps this subnet from that server.
pub const RESTRICTED: &str = "10.8.0.0/24";
pub const FORBIDDEN: (IpAddr, u16) = (OUTSIDE_V4, 23);

/// FORWARD drops all but published ports, and the networks that have no `firewall` plugin.
pub fn load_own_rules(host: &Host) {
    let both = "*filter\n:FORWARD DROP\n-A FORWARD -m conntrack --ctstate DNAT -j ACCEPT\n";
    let (address, port) = FORBIDDEN;
    let mut ipv4 = format!("{both}:CNI-ADMIN -\n");
    for protocol in ["tcp", "udp"] {
        ipv4 += &format!(
            "-A CNI-ADMIN -s {RESTRICTED} -d {address} -p {protocol} --dport {port} -j DROP\n"
        );
    }
    for subnet in ["10.4.0.0/15", "10.7.0.0/24"] {
        ipv4 += &format!("-A FORWARD -s {subnet} -j ACCEPT\n-A FORWARD -d {subnet} -j ACCEPT\n");
    }
    for (program, rules) in [("iptables", &*ipv4), ("ip6tables", both)] {
        run_with_retries(
            host,
            &format!("{program}-restore --wait --noflush <<END\n{rules}COMMIT\nEND"),
        );
    }
}

/// Reloads the firewall, and remembers when.
#[derive(Default)]
pub struct Reloads(Mutex<Latest>);

#[derive(Default)]
enum Latest {
    #[default]
    Never,
    Running,
    Ended(Instant),
}

impl Reloads {
    /// Whether a reload has been at work at any time since `start`.
    pub fn overlap(&self, start: Instant) -> bool {
        match *self.0.lock().unwrap() {
            Latest::Never => false,
            Latest::Running => true,
            Latest::Ended(end) => end >= start,
        }
    }

    pub fn flush(&self, host: &Host) {
        match host.flavour() {
            Flavour::Nft => self.run(host, "exec nft flush ruleset"),
            // `Host::flush_firewall` takes several steps, which fail if a rule comes in between.
            Flavour::Legacy => self.run(host, &restore_iptables("/dev/null")),
        }
        load_own_rules(host);
    }

    /// Replaces the ruleset with the one that was last [saved](save).
    pub fn restore(&self, host: &Host) {
        if host.uses_iptables() {
            self.run(host, &restore_iptables(&format!("{SAVED}.$family")));
        } else {
            self.run(host, &format!("exec nft --file {SAVED}"));
        }
    }

    fn run(&self, host: &Host, script: &str) {
        *self.0.lock().unwrap() = Latest::Running;
        run_with_retries(host, script);
        *self.0.lock().unwrap() = Latest::Ended(Instant::now());
    }
}

pub fn save(host: &Host) {
    let script = if host.uses_iptables() {
        format!("for family in ip ip6; do ${{family}}tables-save > {SAVED}.$family; done")
    } else {
        format!("echo flush ruleset > {SAVED}; exec nft list ruleset >> {SAVED}")
    };
    run_with_retries(host, &script);
}

/// iptables-restore leaves alone the tables that its input does not name, so this empties those.
fn restore_iptables(file: &str) -> String {
    format!(
        r#"for family in ip ip6; do
               cat {file} > {SAVED}.input
               for table in $(${{family}}tables-save | sed -n 's/^\*//p'); do
                   grep -qxF "*$table" {file} || printf '*%s\nCOMMIT\n' $table >> {SAVED}.input
               done
               ${{family}}tables-restore --wait < {SAVED}.input
           done"#
    )
}

/// These programs may give up when the rules change under them.
fn run_with_retries(host: &Host, script: &str) {
    if !(0..5).any(|_| host.try_sh(script).status.success()) {
        host.sh(script);
    }
}
