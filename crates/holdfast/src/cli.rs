//! The command line. Its comments are the help text and the man page.

use std::env;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;

use clap::{Args, Parser, Subcommand, value_parser};
use clap_complete::Shell;
use cni::{cache, conflist};

use crate::inventory::Standing;
use crate::log::Since;
use crate::name::Selector;
use crate::why::{Destination, Target};

/// See, diagnose and repair a host's container networking
///
/// Holdfast's CNI plugins keep a journal of each attachment: one container's interface on one
/// network. This command compares that journal with the kernel. Run it as root, in the network
/// namespace of the container runtime.
#[derive(Parser)]
#[command(
    name = "holdfast",
    version,
    after_help = "Examples:
  holdfast ls --port 8080    Who holds this port?
  holdfast why 8080          Why does it not answer?
  holdfast doctor            What is wrong, and what would mend it?
  holdfast repair            Put back whatever is missing

Environment:
  HOLDFAST_CONFIG       The settings file [default: /etc/holdfast/config.toml, or
                        else /var/etc/holdfast/config.toml]
  HOLDFAST_STATE_DIR    Where the journal is [default: /var/lib/cni/holdfast]
  HOLDFAST_HOST_PID     From a pod: a process of the host, in whose mounts to work
  DOCKER_HOST           Docker's socket [default: unix:///var/run/docker.sock]
  NO_COLOR              Turns colour off"
)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// List attachments, newest first
    #[command(after_help = "Examples:
  holdfast ls --port 8080
  holdfast ls --ip 172.26.64.7
  holdfast ls --state dead --json")]
    Ls(Ls),

    /// Show what a container should have, what it has, and its history
    #[command(after_help = "Examples:
  holdfast show 3f9c
  holdfast show kube-system/coredns-5d78c9869d-x7k2p
  holdfast show nomad/3f9c/eth0 --json")]
    Show(Show),

    /// Find what is wrong, and name the command that mends it
    ///
    /// Leaves nothing changed. Exits 1 if a running container's network is broken or an ADD could not
    /// succeed, and 0 if there are only warnings.
    #[command(after_help = "Examples:
  holdfast doctor
  holdfast doctor --config /etc/nomad.d/cni --cni-path /usr/libexec/cni")]
    Doctor(Doctor),

    /// Follow a connection there and back, and name the step that fails
    ///
    /// Has the kernel trace a probe that no application sees, and leaves nothing behind. Exits 0
    /// if the way is clear, and 1 if not.
    #[command(after_help = "Examples:
  holdfast why 8080
  holdfast why 192.0.2.1:53/udp --wait
  holdfast why 3f9c --outbound 192.0.2.9:5432")]
    Why(Why),

    /// Put back what running containers have lost
    ///
    /// Leaves working parts and open connections alone, and takes nothing from another running
    /// container. What a container has changed inside is undone only if it is named. Exits 1 if
    /// something could not be mended.
    #[command(after_help = "Examples:
  holdfast repair --dry-run
  holdfast repair 3f9c")]
    Repair(Repair),

    /// Release the addresses, rules and journals of dead attachments
    ///
    /// A container that comes back afterwards may get another address.
    #[command(after_help = "Examples:
  holdfast gc --dry-run
  holdfast gc --abandoned
  holdfast gc --force 3f9c")]
    Gc(Gc),

    /// Put the plugins in a runtime's directory, and keep the files that they replace
    ///
    /// Each file is replaced atomically, so containers may be running and starting. It changes files
    /// only, and can be run again.
    #[command(after_help = "Examples:
  holdfast install
  holdfast install --to /usr/libexec/cni")]
    Install(Install),

    /// Put back the files that install replaced, and hand running containers back to them
    ///
    /// Stop watch first. Changes nothing, and exits 1, if a running container would be left without
    /// one of its plugins.
    #[command(after_help = "Examples:
  holdfast uninstall
  holdfast uninstall --to /mnt/image/opt/cni/bin --files-only")]
    Uninstall(Uninstall),

    /// Give the reference plugins' running containers their journals
    ///
    /// Goes by the calls that runtimes cache. Traffic goes on, and no container is changed. Exits 1
    /// if a running container could not be adopted.
    #[command(after_help = "Examples:
  holdfast adopt --dry-run
  holdfast adopt")]
    Adopt(Handover),

    /// Leave running containers to the reference plugins
    ///
    /// Put the reference's files back first. This rewrites the containers' rules as the reference's,
    /// and removes Holdfast's tables, link tags and journals. Traffic goes on. Exits 1 if anything
    /// is left.
    #[command(after_help = "Examples:
  holdfast hand-back --dry-run
  holdfast hand-back")]
    HandBack(Handover),

    /// Print who got and lost what, and why
    #[command(after_help = "Examples:
  holdfast log 3f9c
  holdfast log web --since 2h
  holdfast log --follow --json")]
    Log(Log),

    /// Print the settings in force, and where each comes from
    ///
    /// Exits 1 if one of them would fail an ADD.
    #[command(after_help = "Examples:
  holdfast config
  HOLDFAST_CONFIG=draft.toml holdfast config")]
    Config(Config),

    /// Print metrics in Prometheus' text format
    #[command(after_help = "Examples:
  holdfast metrics > holdfast.new && mv holdfast.new holdfast.prom")]
    Metrics,

    /// Keep running, and repair attachments as they break
    ///
    /// Heals a firewall flush, and rebuilds a Nomad allocation's network when Docker restarts its
    /// pause container. The plugins do not need it, and it is safe to kill at any time.
    #[command(after_help = "Examples:
  systemctl enable --now holdfast-watch
  holdfast watch --metrics-listen 127.0.0.1:9810")]
    Watch(Watch),

    /// Print a shell's completion script
    #[command(after_help = "Examples:
  source <(holdfast completions bash)")]
    Completions {
        /// The shell that is to read it
        shell: Shell,
    },

    /// Print the man page
    #[command(after_help = "Examples:
  holdfast man | man -l -")]
    Man,
}

pub const CNI_PATH: &str = cni::USUAL_SEARCH_PATH;
const PLUGIN_DIRECTORY: &str = "/opt/cni/bin";
const ID: &str = "A container ID, the start of one, or a job or pod name; also NETWORK/ID or \
                  NETWORK/ID/INTERFACE";

#[derive(Args)]
pub struct Ls {
    /// Only those that publish this host port
    #[arg(long)]
    pub port: Option<u16>,
    /// Only those that have this address
    #[arg(long)]
    pub ip: Option<IpAddr>,
    /// Only those on this network
    #[arg(long)]
    pub network: Option<String>,
    /// Only those in this state
    #[arg(long)]
    pub state: Option<Standing>,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct Show {
    #[arg(help = ID)]
    pub id: Selector,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct Config {
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct Doctor {
    /// A network configuration to check, or a directory of them; may be repeated
    /// [default: /etc/cni/net.d and /opt/cni/config]
    #[arg(long, value_name = "PATH")]
    pub config: Vec<PathBuf>,
    /// Where the runtime looks for plugins
    #[arg(long, value_name = "DIRS", env = "CNI_PATH", default_value = CNI_PATH)]
    pub cni_path: String,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct Why {
    /// A host port, as in 8080, 53/udp or 192.0.2.1:443, or a container, job or pod
    pub target: Target,
    /// Trace the next real client instead of a probe [default: 60 seconds]
    #[arg(
        long,
        value_name = "SECONDS",
        num_args = 0..=1,
        require_equals = true,
        default_missing_value = "60",
        value_parser = value_parser!(u32).range(1..)
    )]
    pub wait: Option<u32>,
    /// Follow the container's way out to ADDRESS[:PORT][/udp], as far as the host's edge
    #[arg(long, value_name = "ADDRESS", conflicts_with = "wait")]
    pub outbound: Option<Destination>,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct Repair {
    #[arg(help = ID)]
    pub id: Option<Selector>,
    /// Show what would be mended, and change nothing
    #[arg(long)]
    pub dry_run: bool,
}

#[derive(Args)]
pub struct Gc {
    #[arg(help = ID)]
    pub id: Option<Selector>,
    /// Remove one container even if it is live, which cuts it off
    #[arg(long, requires = "id")]
    pub force: bool,
    /// Also release those whose namespace has no process and no socket
    #[arg(long, conflicts_with = "force")]
    pub abandoned: bool,
    /// Show what would be released, and change nothing
    #[arg(long)]
    pub dry_run: bool,
}

#[derive(Args)]
pub struct Install {
    /// Where the runtime looks for plugins
    #[arg(long, value_name = "DIR", default_value = PLUGIN_DIRECTORY)]
    pub to: PathBuf,
    /// Where this release's plugins are [default: beside this program]
    #[arg(long, value_name = "DIR")]
    pub from: Option<PathBuf>,
}

#[derive(Args)]
pub struct Uninstall {
    /// Where the plugins were installed to
    #[arg(long, value_name = "DIR", default_value = PLUGIN_DIRECTORY)]
    pub to: PathBuf,
    /// Change the files whatever containers need them, and hand none back
    #[arg(long)]
    pub files_only: bool,
}

#[derive(Args)]
pub struct Handover {
    #[command(flatten)]
    pub places: Places,
    /// Show what would be done, and change nothing
    #[arg(long)]
    pub dry_run: bool,
}

/// Where the runtime keeps things.
#[derive(Args, Clone)]
pub struct Places {
    /// Where the runtime looks for plugins
    #[arg(long, value_name = "DIRS", env = "CNI_PATH", default_value = CNI_PATH)]
    pub cni_path: String,
    /// Where the runtime caches its calls; may be repeated
    #[arg(long, value_name = "DIR", default_values = cache::USUAL_DIRECTORIES)]
    pub cache: Vec<PathBuf>,
    /// Where its lists are, for those that have plugins in NAME/*.conf; may be repeated
    #[arg(long, value_name = "DIR", default_values = conflist::USUAL_DIRECTORIES)]
    pub config: Vec<PathBuf>,
}

impl Places {
    pub fn usual() -> Self {
        Self {
            cni_path: env::var("CNI_PATH").unwrap_or(CNI_PATH.into()),
            cache: cache::USUAL_DIRECTORIES.map(PathBuf::from).into(),
            config: conflist::USUAL_DIRECTORIES.map(PathBuf::from).into(),
        }
    }
}

#[derive(Args)]
pub struct Log {
    #[arg(help = ID)]
    pub id: Option<Selector>,
    /// Only events since then: an age such as 15m or 2d, or a time in UTC such as 2026-12-25 or
    /// "2026-12-25 06:30"
    #[arg(long, value_name = "WHEN")]
    pub since: Option<Since>,
    /// Go on printing events as they happen
    #[arg(long, short)]
    pub follow: bool,
    /// Print one JSON object a line
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct Watch {
    /// How often to look for damage that the kernel does not announce
    #[arg(long, value_name = "SECONDS", default_value_t = 60, value_parser = value_parser!(u32).range(1..))]
    pub interval: u32,
    /// Keep the metrics in this file, for node_exporter's textfile collector
    #[arg(long, value_name = "PATH")]
    pub metrics_file: Option<PathBuf>,
    /// Serve the metrics at /metrics on this address, to anyone who can reach it
    #[arg(long, value_name = "ADDRESS:PORT")]
    pub metrics_listen: Option<SocketAddr>,
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    #[test]
    fn every_command_has_an_example() {
        Cli::command().debug_assert();
        for command in Cli::command().get_subcommands() {
            assert!(command.get_after_help().is_some(), "{command}");
        }
    }
}
