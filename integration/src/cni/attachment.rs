//! What a runtime knows of one container on one network.

use serde_json::{Map, Value, json};

use super::{CniResult, Network, Verb};

/// Plain data, so it outlives a reboot as a runtime's own records do.
#[derive(Clone, Debug)]
pub struct Attachment {
    pub network: Network,
    pub id: String,
    pub ifname: String,
    pub netns: String,
    /// `CNI_ARGS`.
    pub args: String,
    /// Each goes into the `runtimeConfig` of the plugins that declare it.
    pub capabilities: Map<String, Value>,
    /// The result of the last ADD that succeeded: the `prevResult` of CHECK and DEL.
    pub result: Option<CniResult>,
    from_nomad: bool,
}

impl Attachment {
    /// `eth0` in the namespace that `Host::container(id)` makes.
    pub fn new(network: &Network, id: &str) -> Self {
        Self {
            network: network.clone(),
            id: id.to_owned(),
            ifname: "eth0".to_owned(),
            netns: format!("/var/run/netns/{id}"),
            args: String::new(),
            capabilities: Map::new(),
            result: None,
            from_nomad: false,
        }
    }

    /// An allocation on Nomad's built-in network.
    pub fn nomad(id: &str) -> Self {
        Self::nomad_on(&Network::nomad(), id)
    }

    /// An allocation in Nomad's `cni/<name>` mode. As from Nomad, mappings have Go's
    /// field names, and `CNI_ARGS` names the job on every verb but DEL.
    pub fn nomad_on(network: &Network, id: &str) -> Self {
        Self {
            args: format!(
                "NOMAD_NAMESPACE=default;NOMAD_JOB_ID=web;NOMAD_GROUP_NAME=g;\
                 NOMAD_ALLOC_ID={id};IgnoreUnknown=true;NOMAD_REGION=global"
            ),
            from_nomad: true,
            ..Self::new(network, id)
        }
    }

    /// Publishes a port on TCP and UDP.
    pub fn port(self, host_port: u16, container_port: u16) -> Self {
        self.port_on("", host_port, container_port)
    }

    /// Publishes a port on TCP and UDP, on one address of the host.
    pub fn port_on(self, host_ip: impl ToString, host_port: u16, container_port: u16) -> Self {
        let host_ip = host_ip.to_string();
        self.mapping("tcp", &host_ip, host_port, container_port)
            .mapping("udp", &host_ip, host_port, container_port)
    }

    /// Adds one mapping. An empty `host_ip` means every address.
    pub fn mapping(mut self, protocol: &str, host_ip: &str, from: u16, to: u16) -> Self {
        let mapping = if self.from_nomad {
            json!({"HostPort": from, "ContainerPort": to, "Protocol": protocol, "HostIP": host_ip})
        } else if host_ip.is_empty() {
            json!({"hostPort": from, "containerPort": to, "protocol": protocol})
        } else {
            json!({"hostPort": from, "containerPort": to, "protocol": protocol, "hostIP": host_ip})
        };
        let mappings = self.capabilities.entry("portMappings").or_insert(json!([]));
        mappings.as_array_mut().expect("a list").push(mapping);
        self
    }

    pub fn capability(mut self, name: &str, value: Value) -> Self {
        self.capabilities.insert(name.to_owned(), value);
        self
    }

    /// Appends `KEY=value` pairs to `CNI_ARGS`.
    pub fn arg(mut self, pairs: &str) -> Self {
        if !self.args.is_empty() {
            self.args.push(';');
        }
        self.args.push_str(pairs);
        self
    }

    /// As a kubelet's pod. A scheduler's newer container takes a port from its older one.
    pub fn scheduled(self) -> Self {
        let pod = format!("IgnoreUnknown=1;K8S_POD_UID={}", self.id);
        self.arg(&pod)
    }

    pub fn ifname(mut self, ifname: &str) -> Self {
        ifname.clone_into(&mut self.ifname);
        self
    }

    /// The same attachment, said to be in another namespace.
    pub fn in_netns(&self, path: &str) -> Self {
        Self {
            netns: path.to_owned(),
            ..self.clone()
        }
    }

    pub fn without_netns(&self) -> Self {
        self.in_netns("")
    }

    pub fn without_prev_result(&self) -> Self {
        Self {
            result: None,
            ..self.clone()
        }
    }

    pub fn without_runtime_config(&self) -> Self {
        Self {
            capabilities: Map::new(),
            ..self.clone()
        }
    }

    /// Only the identity: no namespace, `prevResult`, `runtimeConfig` or `CNI_ARGS`.
    pub fn bare(&self) -> Self {
        Self::new(&self.network, &self.id)
            .ifname(&self.ifname)
            .without_netns()
    }

    /// The result of the last ADD, which must have succeeded.
    #[track_caller]
    pub fn added(&self) -> &CniResult {
        self.result.as_ref().expect("no ADD has succeeded")
    }

    pub(super) fn args_for(&self, verb: Verb) -> &str {
        match verb {
            Verb::Del if self.from_nomad => "",
            _ => &self.args,
        }
    }

    pub(super) fn config_of(&self, plugin: &Value, previous: Option<&CniResult>) -> Value {
        let mut config = self.network.config_of(plugin);
        for (name, value) in &self.capabilities {
            if plugin["capabilities"][name] == true {
                config["runtimeConfig"][name] = value.clone();
            }
        }
        if let Some(previous) = previous {
            config["prevResult"] = previous.as_libcni_forwards_it();
        }
        config
    }
}
