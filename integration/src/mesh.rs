//! A stand-in for `consul-cni`, which no package has.

use serde_json::json;

use crate::{Attachment, CNI_PATH, Host, Network, SCRATCH};

pub const MESH_PLUGIN: &str = "consul-cni";
/// Where the redirect leads, unless the runtime names another port.
pub const SIDECAR_PORT: u16 = 20000;

impl Network {
    pub fn in_mesh(self) -> Self {
        self.then(json!({"type": MESH_PLUGIN}))
    }
}

impl Attachment {
    /// With the argument that Nomad sends for a `transparent_proxy`.
    pub fn with_sidecar(self) -> Self {
        let config = json!({"ProxyInboundPort": SIDECAR_PORT});
        self.arg(&format!(
            "IgnoreUnknown=true;CONSUL_IPTABLES_CONFIG={config}"
        ))
    }
}

impl Host {
    /// Its ADD redirects all inbound TCP to the sidecar, inside the namespace, and fails if it has done so
    /// before. Its CHECK and DEL do nothing. The script in [`Host::mesh_hook`] runs first.
    pub fn install_mesh_plugin(&self) {
        let hook = Self::mesh_hook();
        let script = format!(
            r#"set -e
[ "$CNI_COMMAND" ] || {{ echo 'CNI {MESH_PLUGIN} plugin 1.4.2' >&2; exit; }}
[ "$CNI_COMMAND" = ADD ] || {{ cat >/dev/null; exit; }}
[ ! -e {hook} ] || . {hook}
port=${{CNI_ARGS##*'"ProxyInboundPort":'}}
nat() {{ nsenter --net="$CNI_NETNS" iptables -t nat "$@" >&2; }}
nat -N CONSUL_PROXY_INBOUND
nat -A CONSUL_PROXY_INBOUND -p tcp -j REDIRECT --to-port "${{port%%[!0-9]*}}"
nat -A PREROUTING -p tcp -j CONSUL_PROXY_INBOUND
# That passes prevResult on.
exec {CNI_PATH}/loopback"#
        );
        self.install_script(MESH_PLUGIN, &script);
    }

    pub fn mesh_hook() -> String {
        format!("{SCRATCH}/mesh-hook")
    }
}
