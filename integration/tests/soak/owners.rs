//! Containers that have rearranged their networks, and stay through all that the others do. No healing may
//! pass a packet that they, their mesh or the operator have stopped, or stop one that passed.

use std::net::IpAddr;

use anyhow::{Result, ensure};
use holdfast_integration::{
    Attachment, Container, HOST_V4, HOST_V6, Host, Network, Protocol, SERVED_PORT, Workload,
};

use crate::firewall;
use crate::ports::Allowed;
use crate::probe::{self, Patience, Probe};

const GUESTS_PORT: u16 = 9001;
const MESHED_PORT: u16 = 9002;

pub struct Owners {
    vpn: Workload,
    ipv4_only: Workload,
    hypervisor: Workload,
    guest: Container,
    meshed: Workload,
}

impl Owners {
    pub fn start(host: &Host) -> Self {
        host.install_mesh_plugin();
        let network = Network::bridged("owned", &[firewall::RESTRICTED, "fd00:8::/64"]);
        let launch = |attachment| host.launch_cached(attachment);
        let (vpn, ipv4_only) = ["vpn", "ipv4-only"]
            .map(|id| launch(Attachment::nomad_on(&network, id)))
            .into();
        vpn.container
            .sh("ip -4 route flush default; ip -6 route flush default");
        ipv4_only
            .container
            .set_sysctl("ipv6/conf/eth0/disable_ipv6", "1");
        let hypervisor =
            launch(Attachment::nomad_on(&network, "hypervisor").port(GUESTS_PORT, SERVED_PORT));
        let meshed = Attachment::nomad_on(&network.in_mesh(), "meshed").with_sidecar();
        Self {
            vpn,
            ipv4_only,
            guest: host.guest_in(&hypervisor),
            hypervisor,
            meshed: launch(meshed.port(MESHED_PORT, SERVED_PORT)),
        }
    }

    fn all(&self) -> [&Workload; 4] {
        [&self.vpn, &self.ipv4_only, &self.hypervisor, &self.meshed]
    }

    /// Nomad's, which repairs. It may fail beside a reload, and the audit judges what it did.
    pub fn check(&self, host: &Host) {
        self.all()
            .iter()
            .for_each(|one| drop(host.check(&one.attachment)));
    }

    /// As dockerd does to a pause container. Nomad's CHECK then names the new namespace.
    pub fn restart_the_meshed(mut self, host: &Host) -> Result<Self> {
        self.meshed.container = self.meshed.container.replace();
        self.meshed.container.serve(SERVED_PORT);
        host.check_and_repair(&self.meshed.attachment)?;
        Ok(self)
    }

    /// This holds before any healing too.
    pub fn audit_what_is_stopped(&self, host: &Host) -> Result<()> {
        let nowhere = |from, to| Probe {
            from,
            source: None,
            to,
            allowed: Allowed::nowhere(),
            must_be_masqueraded: false,
        };
        let [outside, outside_v6] = [HOST_V4, HOST_V6].map(|like| host.outside_server(like));
        let stopped = [
            nowhere(&self.vpn.container, outside),
            nowhere(&self.vpn.container, outside_v6),
            nowhere(&self.ipv4_only.container, outside_v6),
            nowhere(&self.ipv4_only.container, firewall::FORBIDDEN.into()),
        ];
        probe::all(&stopped, Patience::Full)?;
        // The mesh redirects only IPv4.
        let answer = host.ask_briefly(Protocol::Tcp, (self.meshed.result().ipv4(), SERVED_PORT));
        ensure!(answer.is_err(), "the meshed task answers past its sidecar");
        Ok(())
    }

    pub fn audit_what_passes(&self, host: &Host, patience: Patience) -> Result<()> {
        let to = |address: IpAddr, port, server| Probe {
            from: host.outside(),
            source: None,
            to: (address, port).into(),
            allowed: Allowed::only(server),
            must_be_masqueraded: false,
        };
        let outbound = Probe {
            from: &self.ipv4_only.container,
            to: host.outside_server(HOST_V4),
            must_be_masqueraded: true,
            ..to(HOST_V4, 0, "outside")
        };
        probe::all(
            &[outbound, to(HOST_V4, GUESTS_PORT, self.guest.name())],
            patience,
        )?;
        to(HOST_V4, MESHED_PORT, "meshed").send(Protocol::Udp, patience)
    }

    pub fn stop(self, host: &Host) -> Result<()> {
        for workload in [self.vpn, self.ipv4_only, self.hypervisor, self.meshed] {
            host.del(&workload.attachment)?;
            host.sh(&format!("exec rm {}", workload.attachment.cache_path()));
            workload.container.destroy_without_waiting();
        }
        self.guest.destroy_without_waiting();
        Ok(())
    }
}
