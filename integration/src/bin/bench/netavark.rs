//! netavark, called as Podman calls it.

use std::net::Ipv4Addr;

use anyhow::{Context, Result};
use holdfast_integration::{CniError, Host, SERVED_PORT, Verb, tools};
use serde_json::{Value, json};

use crate::runner::Runner;
use crate::stage::Guest;

const NAME: &str = "netavark";
const CONFIG_DIR: &str = "/var/lib/netavark";
const GATEWAY: Ipv4Addr = Ipv4Addr::new(10, 88, 0, 1);

pub fn install(host: &Host) -> Result<()> {
    let tool = tools::NETAVARK.get()?;
    let directory = tool.program(NAME).parent();
    host.install_plugins(directory.context("netavark's directory")?, &[NAME]);
    Ok(())
}

/// Runs `setup` for ADD, and `teardown` for DEL.
pub fn run(host: &Host, verb: Verb, guest: &Guest, mut run: impl Runner) -> Result<(), CniError> {
    let action = match verb {
        Verb::Add => "setup",
        Verb::Del => "teardown",
        _ => panic!("netavark has no {}", verb.name()),
    };
    let call = host.plain_call(NAME, verb, &input(guest));
    let output = host.enter(|| {
        let mut command = call.command();
        command.args(["--config", CONFIG_DIR, "--firewall-driver", "nftables"]);
        command.args(["--rootless", "false", action, &guest.attachment.netns]);
        run(&call, command)
    });
    call.interpret(&output).map(drop)
}

fn input(guest: &Guest) -> Value {
    let address = Ipv4Addr::from_bits(GATEWAY.to_bits() + 1 + u32::from(guest.number));
    let mappings = guest.ports.clone().flat_map(|port| {
        ["tcp", "udp"].map(|protocol| {
            json!({
                "host_ip": "",
                "host_port": port,
                "container_port": SERVED_PORT,
                "protocol": protocol,
                "range": 1,
            })
        })
    });
    json!({
        "container_id": guest.attachment.id,
        "container_name": guest.attachment.id,
        "port_mappings": mappings.collect::<Vec<_>>(),
        "networks": {"bench": {"interface_name": "eth0", "static_ips": [address]}},
        "network_info": {"bench": {
            "name": "bench",
            "id": "be".repeat(32),
            "driver": "bridge",
            "network_interface": "bench0",
            "dns_enabled": false,
            "internal": false,
            "ipv6_enabled": false,
            "subnets": [{"subnet": "10.88.0.0/16", "gateway": GATEWAY}],
        }},
    })
}
