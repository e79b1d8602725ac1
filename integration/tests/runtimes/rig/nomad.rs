//! A Nomad cluster: the server outside, where it survives reboots, and a client on the machine.

use std::io::{self, Write};
use std::net::{IpAddr, TcpStream};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use holdfast_integration::{
    HOST_V4, HostOptions, LOCALHOST, Missing, Network, OUTSIDE_V4, SCRATCH, tools,
};
use nix::sys::signal::Signal;
use serde::Deserialize;
use serde_json::{Value, json};

use super::job::{Driver, Job};
use super::machine::Machine;
use super::system::System;
use super::workload::{self, PAUSE_IMAGE, Task};
use super::{consul, docker, eventually};

const HTTP_PORT: u16 = 4646;
const AGENT: &str = "nomad";

/// What a cluster has besides today's Nomad.
#[derive(Clone, Copy, Default)]
pub struct Extras {
    /// Nomad 1.5.6 in its place.
    pub is_old: bool,
    pub has_consul: bool,
    pub has_acls: bool,
}

pub struct Cluster {
    pub server: System,
    extras: Extras,
    pub machine: Machine,
    network: Network,
    jobs: Vec<Job>,
    /// Where the outside finds the task, on a network that publishes no ports.
    pub direct_address: Option<IpAddr>,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Allocation {
    #[serde(rename = "ID")]
    pub id: String,
    client_status: String,
    desired_status: String,
    task_states: Value,
}

impl Allocation {
    fn is_wanted(&self) -> bool {
        self.desired_status == "run"
    }

    /// The tasks' history, such as `Started: Task started by client`.
    fn events(&self) -> Vec<String> {
        let tasks = self
            .task_states
            .as_object()
            .into_iter()
            .flat_map(|all| all.values());
        let events = tasks.filter_map(|task| task["Events"].as_array());
        let describe = |event: &Value| {
            let [kind, message] = ["Type", "DisplayMessage"].map(|key| event[key].as_str());
            format!("{}: {}", kind.unwrap_or("?"), message.unwrap_or("?"))
        };
        events.flatten().map(describe).collect()
    }
}

impl Cluster {
    /// A cluster that is ready for `jobs`, with Docker if one of them needs it.
    pub fn new(options: HostOptions, network: Network, jobs: &[Job]) -> Result<Self, Missing> {
        Self::with(Extras::default(), options, network, jobs)
    }

    pub fn with(
        extras: Extras,
        options: HostOptions,
        network: Network,
        jobs: &[Job],
    ) -> Result<Self, Missing> {
        let machine = Machine::new(options, &network)?;
        let nomad = if extras.is_old {
            tools::OLD_NOMAD
        } else {
            tools::NOMAD
        };
        machine.host.add_tool(&nomad.get()?);
        let cluster = Self {
            server: System::boot(machine.host.outside())?,
            extras,
            machine,
            network,
            jobs: jobs.to_vec(),
            direct_address: None,
        };
        cluster.write_settings(consul::ROOT_TOKEN);
        let server = format!("nomad agent -config {SCRATCH}/server.hcl");
        cluster.server.start(AGENT, &server);
        if cluster.has_docker() {
            docker::install(&cluster.machine)?;
            cluster.admit_published_ports();
        }
        if extras.has_consul {
            cluster.machine.host.install_mesh_plugin();
            consul::install(&cluster.machine, &cluster.server, extras.has_acls)?;
        }
        cluster.prepare_boot();
        // A client that comes any sooner backs off for up to half a minute.
        cluster.server.wait_for_log(AGENT, &["initialized keyring"]);
        cluster.start_agent();
        Ok(cluster)
    }

    fn has_docker(&self) -> bool {
        self.jobs.iter().any(|job| job.driver == Driver::Docker)
    }

    fn prepare_boot(&self) {
        if self.extras.has_consul {
            consul::start_client(&self.machine);
        }
        if self.extras.is_old {
            // It looks for the bridge module on disk.
            self.machine.system().sh(
                "cd /run/system; modules=lib/modules/$(uname -r); mkdir -p $modules lib.work
                 echo kernel/net/bridge/bridge.ko >$modules/modules.builtin
                 mount -t overlay -o lowerdir=/usr/lib,upperdir=lib,workdir=lib.work overlay /usr/lib",
            );
        }
    }

    /// Nothing in them may look for a cloud, an update, or a Consul but the machine's own. `token` is
    /// the client's for that.
    pub fn write_settings(&self, token: &str) {
        let Extras {
            has_consul,
            has_acls,
            ..
        } = self.extras;
        let agent = |role: &str, address, settings: String| {
            let token = if has_acls { token } else { "" };
            let consul = match has_consul && role == "client" {
                true => consul::nomad_settings(token),
                false => String::new(),
            };
            let text = format!(
                r#"
disable_update_check = true
consul {{
  auto_advertise   = false
  server_auto_join = false
  client_auto_join = false
  {consul}
}}
data_dir = "/var/lib/nomad-{role}"
advertise {{
  http = "{address}"
  rpc  = "{address}"
  serf = "{address}"
}}
{settings}"#
            );
            self.machine
                .host
                .write(format!("{SCRATCH}/{role}.hcl"), text);
        };
        let server = r#"
server {
  enabled          = true
  bootstrap_expect = 1
  heartbeat_grace  = "10m"
}"#;
        agent("server", OUTSIDE_V4, server.to_owned());

        let drivers = if self.has_docker() {
            "raw_exec,docker"
        } else {
            "raw_exec"
        };
        let unasked = if has_consul { "vault" } else { "consul,vault" };
        let client = format!(
            r#"
log_level = "trace"
client {{
  enabled           = true
  servers           = ["{OUTSIDE_V4}"]
  network_interface = "eth0"
  cpu_total_compute = 1000
  cni_path          = "/opt/cni/bin"
  options {{
    "fingerprint.denylist" = "env_aws,env_gce,env_azure,env_digitalocean,{unasked}"
    "driver.allowlist"     = "{drivers}"
  }}
}}
plugin "raw_exec" {{
  config {{ enabled = true }}
}}
plugin "docker" {{
  config {{
    infra_image = "{PAUSE_IMAGE}"
    gc {{ image = false }}
    volumes {{ enabled = true }}
  }}
}}"#,
        );
        agent("client", HOST_V4, client);
    }

    /// dockerd sets the FORWARD policy to DROP. Nomad opens the way to its built-in bridge;
    /// for any other network, that is the operator's job.
    fn admit_published_ports(&self) {
        self.machine
            .system()
            .sh("iptables -N CNI-ADMIN || iptables -S CNI-ADMIN
             iptables -A CNI-ADMIN -m conntrack --ctstate DNAT -j ACCEPT");
    }

    /// Leaves only what the operator's own rule set has, which drops forwarded traffic.
    pub fn reload_firewall(&self) {
        self.machine.host.flush_firewall();
        self.machine.host.drop_forwarding();
        self.admit_published_ports();
    }

    /// Starts the client, and waits until it has restored each allocation's network, by
    /// CHECK or ADD.
    pub fn start_agent(&self) {
        let system = self.machine.system();
        system.start(AGENT, &format!("nomad agent -config {SCRATCH}/client.hcl"));
        system.wait_for_log(AGENT, &["node registration complete"]);
        for job in &self.jobs {
            for allocation in self.allocations(job).iter().filter(|a| a.is_wanted()) {
                system.wait_for_log(AGENT, &["finished pre-run hooks", &allocation.id]);
            }
        }
        let log = system.log(AGENT);
        let complaints = [
            "network configuration check failed",
            "failed to configure network",
        ];
        for line in log.lines() {
            assert!(
                !complaints.iter().any(|words| line.contains(words)),
                "{line}"
            );
        }
    }

    pub fn stop_agent(&self, signal: Signal) {
        self.machine.system().stop(AGENT, signal);
    }

    pub fn restart_agent(&self) {
        self.stop_agent(Signal::SIGTERM);
        self.start_agent();
    }

    pub fn reboot(&mut self) {
        self.reboot_with(|_| ());
    }

    /// Calls `early` before any daemon starts.
    pub fn reboot_with(&mut self, early: impl FnOnce(&Machine)) {
        self.machine.reboot();
        early(&self.machine);
        if self.has_docker() {
            docker::start(&self.machine);
            self.admit_published_ports();
        }
        self.prepare_boot();
        self.start_agent();
    }

    /// Submits every job, and waits for its task.
    pub fn run_jobs(&self) -> Vec<Task> {
        self.submit_jobs();
        self.tasks()
    }

    pub fn submit_jobs(&self) {
        for job in &self.jobs {
            self.api("POST", "/v1/jobs", &job.specification(self.network.name()));
        }
    }

    /// Fails, with what has happened to it, unless each job's allocation runs.
    pub fn require_running(&self) -> Result<()> {
        for job in &self.jobs {
            let allocation = self.wanted_allocation(job)?;
            let status = &allocation.client_status;
            ensure!(
                status == "running",
                "{} {status}: {:#?}",
                job.name,
                allocation.events()
            );
        }
        Ok(())
    }

    /// Each job's task, once Nomad calls it running and its port answers.
    pub fn tasks(&self) -> Vec<Task> {
        let task = |job: &Job| {
            eventually(&format!("{} to answer", job.name), || {
                let allocation = self.wanted_allocation(job)?;
                let status = &allocation.client_status;
                ensure!(status == "running", "{status}: {:#?}", allocation.events());
                match self.direct_address {
                    Some(address) => workload::probe_directly(&self.machine.host, address),
                    None => workload::probe(&self.machine.host, job.port),
                }
            })
        };
        self.jobs.iter().map(task).collect()
    }

    /// Does `work` while each of the jobs' ports is asked again and again, and must lead to its task.
    pub fn while_tasks_answer(&self, tasks: &[Task], work: impl FnOnce() + Send) {
        thread::scope(|scope| {
            let work = scope.spawn(work);
            while !work.is_finished() {
                for (job, task) in self.jobs.iter().zip(tasks) {
                    assert_eq!(
                        workload::probe(&self.machine.host, job.port).unwrap(),
                        *task
                    );
                }
            }
        });
    }

    /// Waits until Nomad has started each task again, whether or not it has a network.
    pub fn wait_for_restarted_tasks(&self) {
        for job in &self.jobs {
            eventually(&format!("{} to restart", job.name), || {
                let events = self.wanted_allocation(job)?.events();
                let starts = events.iter().filter(|event| event.starts_with("Started"));
                ensure!(starts.count() > 1, "{events:#?}");
                Ok(())
            });
        }
    }

    /// Asks for every job to stop, and returns once the client has signalled each task.
    pub fn begin_stopping_jobs(&self) -> Vec<Allocation> {
        let wanted = |job| self.wanted_allocation(job).unwrap();
        let stopping: Vec<_> = self.jobs.iter().map(wanted).collect();
        for job in &self.jobs {
            self.api("DELETE", &format!("/v1/job/{}", job.name), &json!({}));
        }
        for (job, Allocation { id, .. }) in self.jobs.iter().zip(&stopping) {
            eventually(&format!("{} to be signalled", job.name), || {
                let allocation = self.allocations(job).into_iter().find(|a| a.id == *id);
                let events = allocation.context("no such allocation")?.events();
                let is_signalled = events.iter().any(|event| event.starts_with("Killing"));
                ensure!(is_signalled, "{events:#?}");
                Ok(())
            });
        }
        stopping
    }

    /// Stops every job, and waits until all the allocations that it ever had are complete.
    pub fn stop_jobs(&self) {
        self.begin_stopping_jobs();
        for job in &self.jobs {
            eventually(&format!("{} to stop", job.name), || {
                for allocation in self.allocations(job) {
                    let status = &allocation.client_status;
                    ensure!(status == "complete", "{status}: {:#?}", allocation.events());
                }
                Ok(())
            });
        }
    }

    fn wanted_allocation(&self, job: &Job) -> Result<Allocation> {
        let mut allocations = self.allocations(job).into_iter();
        allocations
            .find(Allocation::is_wanted)
            .context("not placed")
    }

    /// Every look at a job's allocations also asserts that none has failed.
    fn allocations(&self, job: &Job) -> Vec<Allocation> {
        let path = format!("/v1/job/{}/allocations?all=true", job.name);
        let listing = self.api("GET", &path, &json!({}));
        let allocations: Vec<Allocation> = serde_json::from_value(listing).unwrap();
        for allocation in &allocations {
            let status = allocation.client_status.as_str();
            let (name, events) = (job.name, allocation.events());
            assert!(
                !matches!(status, "failed" | "lost"),
                "{name} {status}: {events:#?}"
            );
        }
        allocations
    }

    /// The `nomad` command is too slow to start for polling.
    fn api(&self, method: &str, path: &str, body: &Value) -> Value {
        let body = body.to_string();
        let length = body.len();
        let response = self.machine.host.outside().enter(|| {
            let mut stream = TcpStream::connect((LOCALHOST, HTTP_PORT))?;
            stream.set_read_timeout(Some(Duration::from_secs(60)))?;
            let request =
                format!("{method} {path} HTTP/1.0\r\nContent-Length: {length}\r\n\r\n{body}");
            stream.write_all(request.as_bytes())?;
            io::read_to_string(stream)
        });
        let response = response.unwrap_or_else(|error| panic!("{method} {path}: {error}"));
        match response.split_once("\r\n\r\n") {
            Some((head, body)) if head.starts_with("HTTP/1.0 200") => {
                serde_json::from_str(body).unwrap()
            }
            _ => panic!("{method} {path}: {response}"),
        }
    }
}
