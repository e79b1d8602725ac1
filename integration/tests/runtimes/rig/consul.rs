//! Consul: a server outside, where it survives reboots, and a client on the machine.

use holdfast_integration::{HOST_V4, Missing, OUTSIDE_V4, SCRATCH, tools};
use serde_json::{Value, json};

use super::machine::Machine;
use super::system::System;
use super::{eventually, relay};

/// May do anything. The sidecars have it, since today's Nomad can get none of this Consul for them.
pub const ROOT_TOKEN: &str = "00000000-0000-4000-8000-000000000001";

/// What tasks mount to run a sidecar.
pub fn program() -> String {
    format!("{SCRATCH}/consul")
}

/// Starts the server. Nothing in these settings looks for an update, a cloud or another resolver.
pub fn install(machine: &Machine, server: &System, has_acls: bool) -> Result<(), Missing> {
    let (host, tool) = (&machine.host, tools::CONSUL.get()?);
    host.add_tool(&tool);
    host.sh(&format!(
        "ln -s '{}' {}",
        tool.program("consul").display(),
        program()
    ));
    for (role, address) in [("server", OUTSIDE_V4), ("client", HOST_V4)] {
        let mut settings = json!({
            "node_name": role,
            "data_dir": format!("/var/lib/consul-{role}"),
            "bind_addr": address,
            "client_addr": "0.0.0.0",
            "disable_update_check": true,
            "disable_anonymous_signature": true,
            "recursors": [],
            "connect": {"enabled": true},
            "ports": {"grpc": 8502},
            "performance": {"raft_multiplier": 1},
            "primary_datacenter": "dc1",
            "acl": {"enabled": has_acls, "default_policy": "deny", "tokens": {"master": ROOT_TOKEN, "agent": ROOT_TOKEN}},
        });
        if role == "server" {
            settings["server"] = true.into();
            settings["bootstrap"] = true.into();
        } else {
            settings["retry_join"] = json!([OUTSIDE_V4]);
            settings["retry_interval"] = "1s".into();
        }
        host.write(
            format!("{SCRATCH}/consul-{role}.json"),
            settings.to_string(),
        );
    }
    server.start(
        "consul",
        &format!("consul agent -config-file {SCRATCH}/consul-server.json"),
    );
    eventually("Consul's server", || {
        server.try_sh(&command("intention create -replace -allow dashboard api"))
    });
    if has_acls {
        let rules = ["service", "node", "agent"]
            .map(|kind| format!("{kind}_prefix \"\" {{ policy = \"read\" }}"));
        server.sh(&command(&format!(
            "acl policy create -name look -rules '{}'",
            rules.join("\n")
        )));
        server.sh(&command(
            "acl token update -id 00000000-0000-0000-0000-000000000002 -policy-name look",
        ));
    }
    Ok(())
}

pub fn start_client(machine: &Machine) {
    let system = machine.system();
    system.start(
        "consul",
        &format!("consul agent -config-file {SCRATCH}/consul-client.json"),
    );
    system.wait_for_log("consul", &["Synced node info"]);
    relay::start(&machine.host);
}

pub fn command(arguments: &str) -> String {
    format!("CONSUL_HTTP_TOKEN={ROOT_TOKEN} consul {arguments}")
}

/// A new token for Nomad's agent: its accessor and its secret.
pub fn new_token(server: &System) -> [String; 2] {
    let printed = server.sh(&command("acl token create -policy-name global-management"));
    ["AccessorID:", "SecretID:"].map(|key| {
        let line = printed.lines().find_map(|line| line.strip_prefix(key));
        line.unwrap().trim().to_owned()
    })
}

/// The block of Nomad's client.
pub fn nomad_settings(token: &str) -> String {
    format!(
        "address = \"127.0.0.1:{}\"\ntoken = \"{token}\"",
        relay::PORT
    )
}

/// Makes a group a service of the mesh. Its sidecar is Consul's own proxy, since no package has Envoy.
pub fn connect(
    group: &mut Value,
    service: &str,
    port: u16,
    upstream: Option<(&str, u16)>,
    is_transparent: bool,
) {
    let proxy = match is_transparent {
        true => json!({"TransparentProxy": {"NoDNS": true}}),
        false => json!({}),
    };
    group["Services"] = json!([{
        "Name": service,
        "PortLabel": port.to_string(),
        "Connect": {"SidecarService": {"Proxy": proxy}},
    }]);
    // Without a constraint of the job's own, Nomad adds one for Consul 1.8.
    group["Constraints"] =
        json!([{"LTarget": "${attr.consul.version}", "Operand": "semver", "RTarget": ">= 1.7.0"}]);
    let upstream = upstream.map(|(name, port)| format!("-upstream {name}:{port}"));
    let arguments = format!(
        "connect proxy -service {service} -service-addr 127.0.0.1:{port} -listen 0.0.0.0:${{NOMAD_PORT_connect_proxy_{service}}} {}",
        upstream.unwrap_or_default()
    );
    let mut sidecar = group["Tasks"][0].clone();
    sidecar["Name"] = format!("connect-proxy-{service}").into();
    sidecar["Kind"] = format!("connect-proxy:{service}").into();
    sidecar["Env"] =
        json!({"CONSUL_HTTP_ADDR": format!("{HOST_V4}:8500"), "CONSUL_HTTP_TOKEN": ROOT_TOKEN});
    sidecar["Resources"]["MemoryMB"] = 256.into();
    sidecar["KillSignal"] = "SIGINT".into();
    let config = &mut sidecar["Config"];
    config["command"] = "/consul".into();
    config["args"] = arguments.split_whitespace().collect();
    config["volumes"] = json!([
        format!("{}:/consul:ro", program()),
        "/lib:/lib:ro",
        "/lib64:/lib64:ro"
    ]);
    group["Tasks"].as_array_mut().unwrap().push(sidecar);
}
