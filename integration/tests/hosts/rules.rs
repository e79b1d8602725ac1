//! The firewall rules that each [`Part`] loads. Those of other programs keep their chains, order
//! and marks, and leave out what no probe could meet, such as logging and DHCP.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use crate::addresses::{
    DOCKER, DOCKER_PORT, Family, HOST_PORTS, INTERNET, SERVED_PORT, SERVICES, UPLINK, VPN,
};
use crate::networks::Settings;
use crate::parts::{Part, ROUTING_MARK};
use crate::scenario::{LateRule, Scenario};

/// The host's address on the uplink that only [`Part::Snat`] uses.
pub const SNAT_ADDRESS: u8 = 3;

/// The host's own iptables rules, as input for `iptables-restore`.
pub fn iptables(scenario: &Scenario, family: Family) -> String {
    let mut tables = Tables::default();
    for &part in &scenario.parts {
        tables.load(part, family, &scenario.networks);
    }
    tables.into_text()
}

/// As input for `iptables-restore --noflush`.
pub fn late(rule: LateRule, family: Family) -> String {
    let (host, outside) = (UPLINK.host(family), UPLINK.neighbour(family));
    let dnat = |command: &str| {
        let ports = HOST_PORTS.map(|port| port.to_string()).join(",");
        let server = SocketAddr::new(host, SERVED_PORT);
        let matches = format!("-d {host} -p tcp -m multiport --dports {ports}");
        format!("{command} PREROUTING {matches} -j DNAT --to {server}")
    };
    let command = match rule {
        LateRule::ExemptFromMasquerade => format!("-I POSTROUTING -d {outside} -j ACCEPT"),
        LateRule::ExemptFromPorts => format!("-I PREROUTING -s {outside} -j ACCEPT"),
        LateRule::DnatAhead => dnat("-I"),
        LateRule::DnatBehind => dnat("-A"),
    };
    format!("*nat\n{command}\nCOMMIT\n")
}

/// The host's own nftables rules, as input for `nft -f`.
pub fn nftables(scenario: &Scenario) -> Option<String> {
    let redirected = if scenario.has(Part::NftablesAllowingDnat) {
        "ct status dnat accept"
    } else if scenario.has(Part::Nftables) {
        ""
    } else {
        return None;
    };
    Some(format!(
        "table inet firewall {{
            chain input {{
                type filter hook input priority filter; policy drop
                ct state vmap {{ established : accept, related : accept, invalid : drop }}
                meta l4proto ipv6-icmp accept
                iifname {{ lo, lan0, red, nomad }} accept
            }}
            chain forward {{
                type filter hook forward priority filter; policy drop
                ct state established,related accept
                meta l4proto ipv6-icmp accept
                iifname {{ lan0, docker0, red, blue, nomad }} accept
                {redirected}
            }}
        }}\n"
    ))
}

/// The commands for each iptables table.
#[derive(Default)]
struct Tables(BTreeMap<&'static str, Vec<String>>);

impl Tables {
    fn add(&mut self, table: &'static str, commands: &str) {
        let lines = commands.lines().map(|line| line.trim().to_owned());
        self.0.entry(table).or_default().extend(lines);
    }

    fn into_text(self) -> String {
        let mut text = String::new();
        for (table, mut commands) in self.0 {
            // Two parts may both create one admin chain.
            let mut seen = BTreeSet::new();
            commands.retain(|line| !line.starts_with("-N") || seen.insert(line.clone()));
            text += &format!("*{table}\n{}\nCOMMIT\n", commands.join("\n"));
        }
        text
    }

    fn load(&mut self, part: Part, family: Family, networks: &[Settings]) {
        let (host, outside) = (UPLINK.host(family), UPLINK.neighbour(family));
        let (first, last) = (&networks[0], &networks[networks.len() - 1]);
        match part {
            Part::ForwardPolicyDrop => self.add("filter", "-P FORWARD DROP"),
            Part::ForwardFinalReject => self.add("filter", "-A FORWARD -j REJECT"),
            Part::Ufw => self.ufw(family),
            Part::Docker => self.docker(family),
            Part::KubeProxy => self.kube_proxy(family, first),
            Part::NetBird => self.netbird(),
            Part::Tailscale => self.tailscale(family),

            Part::AdminAccept => {
                let subnet = first.subnet.prefix(family);
                self.admin(first, &format!("-d {subnet} -j ACCEPT"));
            }
            Part::AdminDrop => {
                let subnet = last.subnet.prefix(family);
                self.admin(last, &format!("-s {subnet} -d {outside} -j DROP"));
            }

            Part::Snat => {
                let address = UPLINK.address(family, SNAT_ADDRESS);
                self.nat(&format!("-A POSTROUTING -o eth0 -j SNAT --to {address}"));
            }
            Part::PostroutingAccept => self.nat(&format!("-I POSTROUTING -d {outside} -j ACCEPT")),
            Part::PostroutingReturn => self.nat(&format!("-I POSTROUTING -d {outside} -j RETURN")),
            Part::PostroutingAcceptInSubchain => self.nat(&format!(
                "-N NO-NAT
                 -A NO-NAT -d {outside} -j ACCEPT
                 -I POSTROUTING -j NO-NAT"
            )),
            Part::PreroutingAccept => self.nat(&format!("-I PREROUTING -s {outside} -j ACCEPT")),
            Part::PreroutingReturn => self.nat(&format!("-I PREROUTING -s {outside} -j RETURN")),
            Part::OutputAccept => self.nat(&format!("-I OUTPUT -d {host} -j ACCEPT")),

            Part::WgQuick => self.add(
                "mangle",
                "-A PREROUTING -p udp -j CONNMARK --restore-mark
                 -A POSTROUTING -p udp -m mark --mark 0xca6c -j CONNMARK --save-mark",
            ),
            Part::RouteByMark => {
                let internet = INTERNET.prefix(family);
                let rule = format!("-A PREROUTING -d {internet} -j MARK --set-mark {ROUTING_MARK}");
                self.add("mangle", &rule);
            }

            Part::Lan
            | Part::BrNetfilter
            | Part::StrictRpFilter
            | Part::Nftables
            | Part::NftablesAllowingDnat
            | Part::RouteBySource => {}
        }
    }

    fn nat(&mut self, commands: &str) {
        self.add("nat", commands);
    }

    fn admin(&mut self, network: &Settings, rule: &str) {
        let chain = network.admin_chain;
        self.add("filter", &format!("-N {chain}\n-I {chain} {rule}"));
    }

    /// After `ufw allow 80/tcp`, `ufw route allow in on lan0` and `ufw enable`.
    fn ufw(&mut self, family: Family) {
        let ufw = family.either("ufw", "ufw6");
        let ping = family.either(
            "-p icmp --icmp-type echo-request",
            "-p icmpv6 --icmpv6-type echo-request",
        );
        for hook in ["input", "forward"] {
            let builtin = hook.to_uppercase();
            let rules = format!(
                "-P {builtin} DROP
                 -N {ufw}-before-{hook}
                 -N {ufw}-user-{hook}
                 -N {ufw}-after-{hook}
                 -A {builtin} -j {ufw}-before-{hook}
                 -A {builtin} -j {ufw}-after-{hook}
                 -A {ufw}-before-{hook} -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT
                 -A {ufw}-before-{hook} {ping} -j ACCEPT
                 -A {ufw}-before-{hook} -j {ufw}-user-{hook}"
            );
            self.add("filter", &rules);
        }
        let rules = format!(
            "-I {ufw}-before-input -m conntrack --ctstate INVALID -j DROP
             -I {ufw}-before-input -i lo -j ACCEPT
             -A {ufw}-user-input -p tcp --dport {SERVED_PORT} -j ACCEPT
             -A {ufw}-user-forward -i lan0 -j ACCEPT"
        );
        self.add("filter", &rules);
        if family == Family::V6 {
            let discovery = "-I ufw6-before-input -p icmpv6 -m hl --hl-eq 255 -j ACCEPT";
            self.add("filter", discovery);
        }
    }

    fn docker(&mut self, family: Family) {
        let (subnet, container) = (DOCKER.prefix(family), DOCKER.neighbour(family));
        let target = SocketAddr::new(container, SERVED_PORT);
        let loopback = family.either("127.0.0.0/8", "::1");
        self.add(
            "filter",
            "-P FORWARD DROP
             -N DOCKER
             -N DOCKER-USER
             -N DOCKER-ISOLATION-STAGE-1
             -N DOCKER-ISOLATION-STAGE-2
             -I FORWARD 1 -j DOCKER-USER
             -I FORWARD 2 -j DOCKER-ISOLATION-STAGE-1
             -I FORWARD 3 -o docker0 -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT
             -I FORWARD 4 -o docker0 -j DOCKER
             -I FORWARD 5 -i docker0 ! -o docker0 -j ACCEPT
             -I FORWARD 6 -i docker0 -o docker0 -j ACCEPT
             -A DOCKER-USER -j RETURN
             -A DOCKER-ISOLATION-STAGE-1 -i docker0 ! -o docker0 -j DOCKER-ISOLATION-STAGE-2
             -A DOCKER-ISOLATION-STAGE-1 -j RETURN
             -A DOCKER-ISOLATION-STAGE-2 -o docker0 -j DROP
             -A DOCKER-ISOLATION-STAGE-2 -j RETURN",
        );
        self.nat(&format!(
            "-N DOCKER
             -A PREROUTING -m addrtype --dst-type LOCAL -j DOCKER
             -A OUTPUT ! -d {loopback} -m addrtype --dst-type LOCAL -j DOCKER
             -I POSTROUTING -s {subnet} ! -o docker0 -j MASQUERADE
             -A DOCKER -i docker0 -j RETURN"
        ));
        for protocol in ["tcp", "udp"] {
            let inbound = format!("-A DOCKER ! -i docker0 -p {protocol}");
            let accept = format!("{inbound} -d {container} --dport {SERVED_PORT} -j ACCEPT");
            self.add("filter", &accept);
            self.nat(&format!(
                "{inbound} --dport {DOCKER_PORT} -j DNAT --to {target}"
            ));
        }
    }

    fn kube_proxy(&mut self, family: Family, network: &Settings) {
        let pods = network.subnet.prefix(family);
        let pod = network.subnet.neighbour(family);
        let service = SERVICES.neighbour(family);
        self.add(
            "filter",
            "-N KUBE-FORWARD
             -I FORWARD -j KUBE-FORWARD
             -A KUBE-FORWARD -m conntrack --ctstate INVALID -j DROP
             -A KUBE-FORWARD -m mark --mark 0x4000/0x4000 -j ACCEPT
             -A KUBE-FORWARD -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT",
        );
        self.nat(&format!(
            "-N KUBE-SERVICES
             -N KUBE-SVC-WEB
             -N KUBE-MARK-MASQ
             -N KUBE-POSTROUTING
             -I PREROUTING -j KUBE-SERVICES
             -I OUTPUT -j KUBE-SERVICES
             -I POSTROUTING -j KUBE-POSTROUTING
             -A KUBE-SERVICES -d {service} -j KUBE-SVC-WEB
             -A KUBE-SVC-WEB ! -s {pods} -j KUBE-MARK-MASQ
             -A KUBE-SVC-WEB -s {pod} -j KUBE-MARK-MASQ
             -A KUBE-SVC-WEB -j DNAT --to {pod}
             -A KUBE-MARK-MASQ -j MARK --or-mark 0x4000
             -A KUBE-POSTROUTING -m mark ! --mark 0x4000/0x4000 -j RETURN
             -A KUBE-POSTROUTING -j MARK --xor-mark 0x4000
             -A KUBE-POSTROUTING -j MASQUERADE --random-fully"
        ));
    }

    fn netbird(&mut self) {
        self.add(
            "mangle",
            "-A PREROUTING -i vpn0 -m conntrack --ctstate NEW -j MARK --set-mark 0x1bd21",
        );
        self.add(
            "filter",
            "-I FORWARD -m mark --mark 0x1bd21 -j ACCEPT
             -I FORWARD -i vpn0 -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT
             -I FORWARD -o vpn0 -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT",
        );
        self.nat(
            "-N NETBIRD-RT-NAT
             -I POSTROUTING -j NETBIRD-RT-NAT
             -A NETBIRD-RT-NAT ! -o lo -m mark --mark 0x1bd21 -j MASQUERADE",
        );
    }

    fn tailscale(&mut self, family: Family) {
        let peers = VPN.prefix(family);
        let rules = format!(
            "-N ts-input
             -N ts-forward
             -I INPUT -j ts-input
             -I FORWARD -j ts-forward
             -A ts-input -i vpn0 -j ACCEPT
             -A ts-forward -i vpn0 -j MARK --set-xmark 0x40000/0xff0000
             -A ts-forward -m mark --mark 0x40000/0xff0000 -j ACCEPT
             -A ts-forward -s {peers} -o vpn0 -j DROP
             -A ts-forward -o vpn0 -j ACCEPT"
        );
        self.add("filter", &rules);
        self.nat(
            "-N ts-postrouting
             -I POSTROUTING -j ts-postrouting
             -A ts-postrouting -m mark --mark 0x40000/0xff0000 -j MASQUERADE",
        );
    }
}
