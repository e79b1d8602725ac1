use cni::{Config, Result};
use netfilter::{ChainName, IngressPolicy};

pub struct Firewall {
    /// `None` leaves it to whether firewalld is running.
    pub use_firewalld: Option<bool>,
    pub zone: String,
    pub admin_chain: ChainName,
    pub policy: IngressPolicy,
    pub allows_published_ports: bool,
}

pub fn read(config: &Config) -> Result<Firewall> {
    // The reference has no nftables back end, and takes that word as it takes none.
    let backends = [
        ("iptables", Some(false)),
        ("firewalld", Some(true)),
        ("nftables", None),
    ];
    let policies = [
        ("open", IngressPolicy::Open),
        ("same-bridge", IngressPolicy::SameBridge),
        ("isolated", IngressPolicy::Isolated),
    ];
    let is_zone = |zone: &str| (!zone.contains(char::is_control)).then(|| zone.to_owned());
    let admin_chain = config
        .get("iptablesAdminChainName")
        .parsed(ChainName::RULE, ChainName::new)?;
    Ok(Firewall {
        use_firewalld: config.get("backend").choice(&backends)?.flatten(),
        zone: config
            .get("firewalldZone")
            .parsed("the name of a firewalld zone", is_zone)?
            .unwrap_or("trusted".into()),
        admin_chain: admin_chain.unwrap_or_else(ChainName::default_admin),
        policy: config
            .get("ingressPolicy")
            .choice(&policies)?
            .unwrap_or(IngressPolicy::Open),
        allows_published_ports: config.get("allowPublishedPorts").flag()?,
    })
}
