//! A made-up host, so that plans can be tested without a namespace.

use std::path::Path;

use cni::json::Field;
use cni::{Args, AttachmentId, CniResult, Config, Result, Target};
use ipnetwork::IpNetwork;
use kernel::sysctl::Reading;
use kernel::{Family, Link, Mac, Route, RoutingRule};
use model::{
    BackendKind, Definition, Edit, Facts, HostFacts, LinkId, LinkSetting, Need, Plugin, Side, Spec,
};
use netfilter::{Backend, Flavour, Purpose};
use serde_json::{Value, json};

pub const RANDOM_MAC: Mac = Mac([2, 0, 0, 0, 0, 1]);
pub const HOST_END_MAC: Mac = Mac([0xfe, 0, 0, 0, 0, 2]);

#[derive(Default)]
pub struct FakeHost {
    pub links: Vec<(LinkId, Link)>,
    pub addresses: Vec<IpNetwork>,
    pub routes: Vec<Route>,
    pub routing_rules: Vec<RoutingRule>,
    /// The text of any file.
    pub file: Option<String>,
    pub backup: Vec<LinkSetting>,
    pub has_firewalld: bool,
    pub admin_chain_accepts: bool,
}

impl HostFacts for FakeHost {
    fn link(&self, id: &LinkId) -> Result<Option<Link>> {
        let found = self.links.iter().find(|(known, _)| known == id);
        Ok(found.map(|(_, link)| link.clone()))
    }

    fn addresses(&self, _: &LinkId) -> Result<Vec<IpNetwork>> {
        Ok(self.addresses.clone())
    }

    fn routes(&self, _: &LinkId) -> Result<Vec<Route>> {
        Ok(self.routes.clone())
    }

    fn routing_rules(&self) -> Result<Vec<RoutingRule>> {
        Ok(self.routing_rules.clone())
    }

    fn links_in_container(&self) -> Result<Vec<Link>> {
        Ok(self.links.iter().map(|(_, link)| link.clone()).collect())
    }

    fn sysctl(&self, path: &str) -> Result<Reading> {
        Ok(if path.ends_with("unknown") {
            Reading::Absent
        } else {
            Reading::Value("0".into())
        })
    }

    fn file(&self, _: &Path) -> Result<Option<String>> {
        Ok(self.file.clone())
    }

    fn backup(&self, _: &Path) -> Result<Vec<LinkSetting>> {
        Ok(self.backup.clone())
    }

    /// The host's links are those whose names start with `up`.
    fn link_called(&self, side: Side, name: &str) -> Result<Option<Link>> {
        Ok((side == Side::Host && name.starts_with("up")).then(|| link(name)))
    }

    fn usual_parent(&self, side: Side) -> Result<Option<Link>> {
        self.link_called(side, "uplink")
    }

    fn ifb(&self) -> Result<(String, Mac)> {
        Ok(("bwp1".into(), HOST_END_MAC))
    }

    fn host_end(&self) -> Result<(String, Mac)> {
        Ok(("veth1".into(), HOST_END_MAC))
    }

    fn random_mac(&self) -> Mac {
        RANDOM_MAC
    }

    fn backend(&self, _: Purpose, configured: Option<BackendKind>) -> Result<Backend> {
        Ok(match configured {
            Some(BackendKind::Iptables) => Backend::Iptables(Flavour::Nft),
            _ => Backend::Nftables,
        })
    }

    fn require(&self, need: &Need) -> Result<()> {
        match need {
            Need::Firewalld if !self.has_firewalld => Err(cni::Code::OTHER.because("no firewalld")),
            _ => Ok(()),
        }
    }

    fn firewalld_answers(&self) -> Result<bool> {
        Ok(self.has_firewalld)
    }

    fn iptables_flavours(&self, _: &[Family]) -> Result<Vec<Flavour>> {
        Ok(vec![Flavour::Nft])
    }

    fn chain_accepts(&self, _: Flavour, _: &str, _: &str, _: IpNetwork) -> Result<bool> {
        Ok(self.admin_chain_accepts)
    }
}

/// One plugin with its keys, and all that its plan may depend on.
pub struct Scene {
    plugin: Box<dyn Plugin>,
    pub target: Target,
    pub host: FakeHost,
    pub previous: Option<CniResult>,
    pub granted: Option<CniResult>,
    pub recorded: Spec,
}

impl Scene {
    pub fn new(definition: &Definition, keys: Value) -> Self {
        Self::with_args(definition, keys, "")
    }

    pub fn with_args(definition: &Definition, keys: Value, args: &str) -> Self {
        Self {
            plugin: (definition.read)(&config(keys), Some(&Args(args.into()))).unwrap(),
            target: Target {
                id: AttachmentId::new("net", "web", "eth0").unwrap(),
                sandbox: "/ns".into(),
                args: Args::default(),
            },
            host: FakeHost::default(),
            previous: None,
            granted: None,
            recorded: Spec::default(),
        }
    }

    fn facts<'a>(&'a self, spec: &'a Spec) -> Facts<'a> {
        Facts {
            target: &self.target,
            previous: self.previous.as_ref(),
            granted: self.granted.as_ref(),
            former_mac: None,
            spec,
            host: &self.host,
        }
    }

    pub fn plan(&self) -> Result<Vec<Edit>> {
        self.plugin.plan(&self.facts(&self.recorded))
    }

    pub fn revise(&self) -> Option<Vec<Edit>> {
        self.plugin.revise(&self.facts(&self.recorded))
    }

    pub fn spec(&self) -> Spec {
        Spec::of(&self.plan().unwrap())
    }

    pub fn result(&self) -> CniResult {
        self.plugin.result(&self.facts(&self.spec())).unwrap()
    }
}

pub fn config(mut keys: Value) -> Config {
    cni::json::set(&mut keys, "cniVersion", json!("1.1.0"));
    cni::json::set(&mut keys, "name", json!("net"));
    Config::parse(keys.to_string().as_bytes()).unwrap()
}

/// Why a plugin does not take these keys.
pub fn refusal(definition: &Definition, keys: Value) -> String {
    let read = (definition.read)(&config(keys), Some(&Args::default()));
    read.err().unwrap().message
}

pub fn link(name: &str) -> Link {
    Link {
        name: name.into(),
        mac: RANDOM_MAC,
        mtu: 1500,
        ..Link::default()
    }
}

pub fn in_words(items: &[impl ToString]) -> Vec<String> {
    items.iter().map(ToString::to_string).collect()
}

pub fn result_of(document: &Value) -> CniResult {
    CniResult::read(&Field::root(document)).unwrap()
}

/// What `bridge` gives the plugins after it.
pub fn dual_stack() -> CniResult {
    result_of(&json!({
        "interfaces": [{"name": "cni0"}, {"name": "veth1"}, {"name": "eth0", "sandbox": "/ns"}],
        "ips": [
            {"address": "10.1.0.2/24", "gateway": "10.1.0.1", "interface": 2},
            {"address": "fd00::2/64", "gateway": "fd00::1", "interface": 2},
        ],
    }))
}
