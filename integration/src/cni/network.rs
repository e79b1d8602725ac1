//! Network configuration lists.

use std::fs;

use serde_json::{Value, json};

use crate::OUTSIDE_V4;
use crate::tools::workspace;

/// A configuration list, as its JSON.
#[derive(Clone, Debug, PartialEq)]
pub struct Network(pub Value);

impl Network {
    pub fn new(name: &str, version: &str, plugins: impl IntoIterator<Item = Value>) -> Self {
        let plugins: Vec<_> = plugins.into_iter().collect();
        Self(json!({"cniVersion": version, "name": name, "plugins": plugins}))
    }

    /// The list that Nomad has built in for `mode = "bridge"`.
    pub fn nomad() -> Self {
        let plugins = [
            json!({"type": "loopback"}),
            json!({
                "type": "bridge",
                "bridge": "nomad",
                "ipMasq": true,
                "isGateway": true,
                "forceAddress": true,
                "hairpinMode": false,
                "ipam": {
                    "type": "host-local",
                    "ranges": [[{"subnet": "172.26.64.0/20"}]],
                    "routes": [{"dst": "0.0.0.0/0"}],
                    "dataDir": "/var/run/cni",
                },
            }),
            json!({"type": "firewall", "backend": "iptables", "iptablesAdminChainName": "NOMAD-ADMIN"}),
            json!({"type": "portmap", "capabilities": {"portMappings": true}, "snat": true}),
        ];
        Self::new("nomad", "0.4.0", plugins)
    }

    /// loopback, bridge, firewall and portmap at version 1.1.0, with an address from each
    /// subnet, masquerade and leases on disk. The bridge has the network's name.
    pub fn bridged(name: &str, subnets: &[&str]) -> Self {
        let ranges: Vec<_> = subnets.iter().map(|s| json!([{"subnet": s}])).collect();
        let plugins = [
            json!({"type": "loopback"}),
            json!({
                "type": "bridge",
                "bridge": name,
                "isDefaultGateway": true,
                "ipMasq": true,
                "ipam": {"type": "host-local", "ranges": ranges},
            }),
            json!({"type": "firewall", "backend": "iptables"}),
            json!({"type": "portmap", "capabilities": {"portMappings": true}}),
        ];
        Self::new(name, "1.1.0", plugins)
    }

    /// loopback, ptp and portmap, with an address from each of `ranges`, and masquerade.
    pub fn routed(name: &str, ranges: &[Value]) -> Self {
        let plugins = [
            json!({"type": "loopback"}),
            json!({"type": "ptp", "ipMasq": true, "ipam": with_default_routes(ranges)}),
            json!({"type": "portmap", "capabilities": {"portMappings": true}}),
        ];
        Self::new(name, "1.0.0", plugins)
    }

    /// A macvlan or an ipvlan on the host's `eth0`, with `room` IPv4 addresses from 192.0.2.100 on.
    /// The outside is its gateway.
    pub fn stacked(name: &str, kind: &str, room: u8) -> Self {
        let range = json!([{
            "subnet": "192.0.2.0/24",
            "rangeStart": "192.0.2.100",
            "rangeEnd": format!("192.0.2.{}", 99 + room),
            "gateway": OUTSIDE_V4,
        }]);
        let plugin = json!({"type": kind, "master": "eth0", "ipam": with_default_routes(&[range])});
        Self::new(name, "1.0.0", [json!({"type": "loopback"}), plugin])
    }

    /// Appends `tuning`, with two sysctls and two settings.
    pub fn tuned(self) -> Self {
        let sysctls = json!({"net.core.somaxconn": "77", "net.ipv4.conf.IFNAME.arp_ignore": "1"});
        self.then(json!({"type": "tuning", "sysctl": sysctls, "mtu": 1400, "allmulti": true}))
    }

    /// Appends `bandwidth`, with a limit each way.
    pub fn shaped(self) -> Self {
        self.then(json!({
            "type": "bandwidth",
            "ingressRate": 80_000_000,
            "ingressBurst": 8_000_000,
            "egressRate": 40_000_000,
            "egressBurst": 4_000_000,
        }))
    }

    /// Appends `sbr`. The container then has routes only for sockets that are bound to its addresses.
    pub fn routed_by_source(self) -> Self {
        self.then(json!({"type": "sbr"}))
    }

    /// The file `conflist/<name>.conflist`.
    pub fn example(name: &str) -> Self {
        let path = workspace().join(format!("conflist/{name}.conflist"));
        let text = fs::read(&path).unwrap_or_else(|e| panic!("{}: {e}", path.display()));
        Self(serde_json::from_slice(&text).expect("an example is JSON"))
    }

    pub fn name(&self) -> &str {
        self.0["name"].as_str().unwrap_or_default()
    }

    pub fn version(&self) -> &str {
        self.0["cniVersion"].as_str().unwrap_or("0.1.0")
    }

    pub fn plugins(&self) -> &[Value] {
        self.0["plugins"].as_array().expect("a list of plugins")
    }

    pub fn at_version(mut self, version: &str) -> Self {
        self.0["cniVersion"] = version.into();
        self
    }

    /// Sets a key of the plugin of type `kind`. Dots in `key` lead into objects: `ipam.dataDir`.
    pub fn set(mut self, kind: &str, key: &str, value: impl Into<Value>) -> Self {
        let plugin = self.plugins_mut().iter_mut().find(|p| p["type"] == kind);
        let plugin = plugin.unwrap_or_else(|| panic!("no {kind} in the list"));
        *key.split('.').fold(plugin, |object, key| &mut object[key]) = value.into();
        self
    }

    /// Appends a plugin.
    pub fn then(mut self, plugin: Value) -> Self {
        self.plugins_mut().push(plugin);
        self
    }

    /// Leaves out the plugin of type `kind`.
    pub fn without(mut self, kind: &str) -> Self {
        self.plugins_mut().retain(|plugin| plugin["type"] != kind);
        self
    }

    /// Appends `checkpoint`.
    pub fn with_checkpoint(self) -> Self {
        self.then(json!({"type": "checkpoint"}))
    }

    /// Moves the whole chain inside one `checkpoint`, which takes all of its capabilities.
    pub fn inside_checkpoint(mut self) -> Self {
        let plugins = std::mem::take(self.plugins_mut());
        let declared = plugins.iter().filter_map(|p| p["capabilities"].as_object());
        let capabilities: Value = declared.flat_map(Clone::clone).collect();
        self.then(json!({"type": "checkpoint", "capabilities": capabilities, "plugins": plugins}))
    }

    fn plugins_mut(&mut self) -> &mut Vec<Value> {
        self.0["plugins"].as_array_mut().expect("a list of plugins")
    }

    /// A plugin's entry with the list's name and version, as it is sent.
    pub(super) fn config_of(&self, plugin: &Value) -> Value {
        let mut config = plugin.clone();
        for key in ["name", "cniVersion"] {
            if let Some(value) = self.0.get(key) {
                config[key] = value.clone();
            }
        }
        config
    }
}

fn with_default_routes(ranges: &[Value]) -> Value {
    let default = |set: &Value| {
        let is_ipv6 = set[0]["subnet"]
            .as_str()
            .is_some_and(|one| one.contains(':'));
        json!({"dst": if is_ipv6 { "::/0" } else { "0.0.0.0/0" }})
    };
    let routes = Vec::from_iter(ranges.iter().map(default));
    json!({"type": "host-local", "ranges": ranges, "routes": routes})
}
