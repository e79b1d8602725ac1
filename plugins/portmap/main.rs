//! Publishes a container's ports on the host.

mod config;

use std::process::ExitCode;

use attachment::{Clues, Host, Part};
use cni::{Code, Config, Outcome, Plugin, Result, Target};

use crate::config::Settings;

struct Portmap;

impl Plugin for Portmap {
    const NAME: &str = "portmap";

    fn add(config: &Config, target: &Target) -> Result<Outcome> {
        let (settings, previous) = (Settings::read(config)?, config.require_previous()?);
        let host = Host::open()?;
        host.add_ports(
            target,
            settings
                .publish(&host, &previous, &target.id.ifname)?
                .as_ref(),
        )?;
        Ok(previous)
    }

    fn check(config: &Config, target: &Target) -> Result<()> {
        let (settings, previous) = (Settings::read(config)?, config.require_previous()?);
        let host = Host::open()?;
        Ok(host.check_ports(
            target,
            settings
                .publish(&host, &previous, &target.id.ifname)?
                .as_ref(),
        )?)
    }

    fn del(config: &Config, target: &Target) -> Result<()> {
        Ok(Host::open()?.delete(target, Part::Ports, Clues::from(config))?)
    }

    fn gc(config: &Config) -> Result<()> {
        let valid = config.valid_attachments()?;
        Ok(Host::open()?.collect_garbage(&config.network, valid.as_deref(), &Clues::default())?)
    }

    fn status(config: &Config) -> Result<()> {
        let (settings, host) = (Settings::read(config)?, Host::open()?);
        host.backend(settings.backend)
            .map_err(|error| Code::UNAVAILABLE.because(error))?;
        Ok(host.status(None, false)?)
    }
}

fn main() -> ExitCode {
    cni::serve::<Portmap>()
}
