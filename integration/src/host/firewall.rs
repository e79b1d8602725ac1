//! What operators and other software do to a host's firewall.

use super::{Flavour, Host};

impl Host {
    /// Removes every rule, chain and table, as a firewall reload does. Policies return to ACCEPT.
    pub fn flush_firewall(&self) {
        self.sh("exec nft flush ruleset");
        for (program, tables) in self.legacy_tables() {
            for table in tables {
                self.sh(&format!("{program} -t {table} -F; {program} -t {table} -X"));
                if table == "filter" {
                    self.sh(&format!("exec {program} -P FORWARD ACCEPT"));
                }
            }
        }
    }

    /// Sets the FORWARD policy to DROP for both families, as dockerd does.
    pub fn drop_forwarding(&self) {
        self.sh("iptables -P FORWARD DROP; ip6tables -P FORWARD DROP");
    }

    /// Adds the rule by which Nomad lets new connections into its bridge, as it does before ADD.
    pub fn add_nomad_admin_rule(&self) {
        self.sh("rule='NOMAD-ADMIN -o nomad -d 172.26.64.0/20 -j ACCEPT'
             iptables -S NOMAD-ADMIN || iptables -N NOMAD-ADMIN
             iptables -C $rule || iptables -A $rule");
    }

    /// Fills the `nat` table with rules for services, as kube-proxy does.
    pub fn add_foreign_nat_rules(&self, count: u16) {
        let mut rules = "*nat\n:KUBE-SERVICES -\n-A PREROUTING -j KUBE-SERVICES\n".to_owned();
        for port in 1..=count {
            rules += &format!("-A KUBE-SERVICES -d 10.96.0.1 -p tcp --dport {port} -j RETURN\n");
            // In a user namespace, a socket's buffer cannot grow to hold a larger batch.
            if port % 250 == 0 {
                rules += "COMMIT\n*nat\n";
            }
        }
        self.write("/run/rules", rules + "COMMIT\n");
        self.sh("exec iptables-restore --noflush /run/rules");
    }

    /// Every iptables chain and rule, of both flavours and families, without counters. Each
    /// line starts with the program and the table: `ip6tables-nft nat -A POSTROUTING ...`.
    pub fn iptables_rules(&self) -> Vec<String> {
        let tables = self.nftables_tables();
        let has_tables = |family: &&str| tables.iter().any(|(one, _)| one == family);
        let nft = ["ip", "ip6"]
            .into_iter()
            .filter(has_tables)
            .map(|family| format!("{family}tables-nft"));
        let legacy = self.legacy_tables().map(|(program, _)| program);
        let mut rules = Vec::new();
        for program in nft.chain(legacy) {
            let mut table = "";
            for line in self.run_tool(&format!("{program}-save")).lines() {
                if let Some(name) = line.strip_prefix('*') {
                    table = name;
                } else if line.starts_with('-') {
                    rules.push(format!("{program} {table} {line}"));
                } else if line.starts_with(':') {
                    let chain = line.rsplit_once(' ').map_or(line, |(chain, _)| chain);
                    rules.push(format!("{program} {table} {chain}"));
                }
            }
        }
        rules
    }

    /// Each legacy program that has tables here. Naming any other table would create it.
    fn legacy_tables(&self) -> impl Iterator<Item = (String, Vec<String>)> {
        ["ip", "ip6"].into_iter().filter_map(|family| {
            let path = format!("/proc/thread-self/net/{family}_tables_names");
            let names = self.enter(|| std::fs::read_to_string(path)).ok()?;
            let tables: Vec<_> = names.lines().map(String::from).collect();
            let program = format!("{family}tables-{}", Flavour::Legacy.name());
            (!tables.is_empty()).then_some((program, tables))
        })
    }
}
