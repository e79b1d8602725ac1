//! Publishes a container's ports on the host.

mod config;

use std::process::ExitCode;

use attachment::{Clues, Host, Part};
use cni::{CniResult, Code, Config, Plugin, Result, Target};
use netfilter::{Backend, Nat};

use crate::config::Settings;

struct Portmap;

impl Plugin for Portmap {
    const NAME: &str = "portmap";

    fn add(config: &Config, target: &Target) -> Result<CniResult> {
        let (settings, previous) = (Settings::read(config)?, config.require_previous()?);
        let (host, configured) = (Host::open()?, settings.backend);
        let backend = || host.backend_for(Nat::Ports, configured);
        let wanted = settings.publish(&previous, &target.id.ifname, backend)?;
        host.add_ports(target, wanted.as_ref())?;
        Ok(previous)
    }

    fn check(config: &Config, target: &Target) -> Result<()> {
        let (settings, previous) = (Settings::read(config)?, config.require_previous()?);
        let (host, configured) = (Host::open()?, settings.backend);
        // The record, or else the host's rules, say where the ports are.
        let given = settings.publish(&previous, &target.id.ifname, || Ok(Backend::Nftables))?;
        Ok(host.check_ports(target, given.as_ref(), configured)?)
    }

    fn del(config: &Config, target: &Target) -> Result<()> {
        Ok(Host::open()?.delete(target, Part::Ports, Clues::from(config))?)
    }

    fn gc(config: &Config) -> Result<()> {
        let valid = config.valid_attachments()?;
        Ok(Host::open()?.collect_garbage(&config.network, valid.as_deref(), &Clues::default())?)
    }

    fn status(config: &Config) -> Result<()> {
        let settings = Settings::read(config)?;
        if attachment::settings::is_diagnosing() {
            let host = Host::open()?;
            host.usual_backend(settings.backend)
                .map_err(|error| Code::UNAVAILABLE.because(error))?;
            host.ready_for_add(None, false)?;
        }
        Ok(())
    }
}

fn main() -> ExitCode {
    cni::serve::<Portmap>()
}
