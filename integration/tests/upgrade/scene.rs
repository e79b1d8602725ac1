//! A host whose FORWARD policy is DROP, and whose containers the last release attached.

use holdfast_integration::*;

use crate::prober::{Probe, while_probing};

pub const JOB_PORT: u16 = 8080;
const WEB_PORT: u16 = 8081;
const HOST_IP_PORT: u16 = 8082;
const GATED_PORT: u16 = 8083;

pub struct Scene {
    open_connections: Vec<Connection>,
    /// On Nomad's list.
    pub job: Workload,
    /// Dual stack, with a port on every address and another on the host's own.
    pub web: Workload,
    /// Dual stack, with a port that is shut to `excluded`.
    gated: Workload,
    excluded: Neighbour,
    pub host: Host,
}

pub fn dual_stack() -> Network {
    Network::bridged("net", &["10.1.0.0/24", "fd00:1::/64"])
        .set("bridge", "hairpinMode", true)
        .with_checkpoint()
}

impl Scene {
    /// The last release has its NAT on `backend`.
    pub fn start(backend: Backend, flavour: Flavour) -> Result<Self, Missing> {
        let options = Host::options().backend(backend).flavour(flavour);
        let host = options.plugins(Plugins::None).start()?;
        host.install_last_release()?;
        if backend != Backend::Nftables {
            host.set_env("HOLDFAST_BACKEND", "iptables");
        }
        host.drop_forwarding();
        host.add_nomad_admin_rule();
        for program in ["iptables", "ip6tables"] {
            host.sh(&format!(
                "{program} -N CNI-ADMIN; {program} -A CNI-ADMIN -o net -j ACCEPT"
            ));
        }

        let excluded = host.neighbour("excluded", 1);
        let job = Attachment::nomad("job").port(JOB_PORT, SERVED_PORT);
        let web = Attachment::new(&dual_stack(), "web")
            .port(WEB_PORT, SERVED_PORT)
            .port_on(HOST_V4, HOST_IP_PORT, SERVED_PORT)
            .port_on(HOST_V6, HOST_IP_PORT, SERVED_PORT);
        let gated = Attachment::new(&host.excluding(&excluded, dual_stack()), "gated")
            .port(GATED_PORT, SERVED_PORT);
        let [job, web, gated] = [job, web, gated].map(|attachment| host.launch(attachment));

        if backend == Backend::Nftables {
            // It was that release's default, and the conditions above had to be in its words.
            host.unset_env("HOLDFAST_BACKEND");
        }

        let inbound = host.outside().connect(Protocol::Tcp, (HOST_V4, JOB_PORT));
        let outbound = web
            .container
            .connect(Protocol::Tcp, host.outside_server(HOST_V6));
        let scene = Self {
            open_connections: vec![inbound.unwrap(), outbound.unwrap()],
            job,
            web,
            gated,
            excluded,
            host,
        };
        scene.assert_traffic_flows();
        Ok(scene)
    }

    pub fn workloads(&self) -> [&Workload; 3] {
        [&self.job, &self.web, &self.gated]
    }

    /// Does `work`, and asserts that the containers' traffic is right throughout.
    pub fn without_a_gap<T>(&self, step: &str, work: impl FnOnce() -> T) -> T {
        println!("{step}");
        while_probing(&self.probes(), work)
    }

    pub fn assert_traffic_flows(&self) {
        self.probes().iter().for_each(Probe::assert_holds);
    }

    #[track_caller]
    pub fn assert_all_pass_check(&self) {
        for workload in self.workloads() {
            self.host.check_only(&workload.attachment).unwrap();
        }
    }

    /// Runs DEL for the scene's containers, and asserts that only its neighbours' links are left.
    #[track_caller]
    pub fn assert_del_leaves_nothing(&self) {
        for workload in self.workloads() {
            self.host.del(&workload.attachment).unwrap();
        }
        let mut left = self.host.leftovers();
        left.links.retain(|link| link.starts_with("veth"));
        assert!(left.is_empty(), "left behind: {left:#?}");
    }

    /// All of the host's rules as text, without their counters.
    pub fn rules(&self) -> String {
        self.host.sh("exec nft --stateless list ruleset") + &self.host.iptables_rules().join("\n")
    }

    fn probes(&self) -> Vec<Probe<'_>> {
        let (host, outside) = (&self.host, self.host.outside());
        let (job, web) = (&self.job.container, &self.web.container);
        let mut probes = vec![
            Probe::Reaches(outside, (HOST_V4, JOB_PORT).into(), "job"),
            Probe::Reaches(host, (LOCALHOST, JOB_PORT).into(), "job"),
            Probe::IsMasqueraded(job, host.outside_server(HOST_V4)),
        ];
        for address in [HOST_V4, HOST_V6] {
            probes.extend([
                Probe::Reaches(outside, (address, WEB_PORT).into(), "web"),
                Probe::Reaches(web, (address, WEB_PORT).into(), "web"),
                Probe::Reaches(outside, (address, HOST_IP_PORT).into(), "web"),
                Probe::Reaches(outside, (address, GATED_PORT).into(), "gated"),
                Probe::IsRefused(&self.excluded, (address, GATED_PORT).into()),
                Probe::IsMasqueraded(web, host.outside_server(address)),
            ]);
        }
        probes.extend(self.open_connections.iter().map(Probe::StaysOpen));
        probes
    }
}
