//! Lets a container's traffic through the host's forwarding rules.

mod config;

use std::process::ExitCode;

use attachment::{Clues, Host, Part, settings};
use cni::{CniResult, Config, Plugin, Result, Target};

struct Firewall;

impl Plugin for Firewall {
    const NAME: &str = "firewall";

    fn add(config: &Config, target: &Target) -> Result<CniResult> {
        let (request, previous) = (config::read(config)?, config.require_previous()?);
        Host::open()?.add_forwarding(target, &request, &previous)?;
        Ok(previous)
    }

    fn check(config: &Config, target: &Target) -> Result<()> {
        let (request, previous) = (config::read(config)?, config.require_previous()?);
        Ok(Host::open()?.check_forwarding(target, &request, &previous)?)
    }

    fn del(config: &Config, target: &Target) -> Result<()> {
        let mut clues = Clues::from(config);
        clues.zone = config::read(config)
            .ok()
            .filter(|request| request.use_firewalld != Some(false))
            .map(|request| request.zone);
        Ok(Host::open()?.delete(target, Part::Forwarding, clues)?)
    }

    fn gc(config: &Config) -> Result<()> {
        let valid = config.valid_attachments()?;
        Ok(Host::open()?.collect_garbage(&config.network, valid.as_deref(), &Clues::default())?)
    }

    fn status(config: &Config) -> Result<()> {
        let request = config::read(config)?;
        if settings::is_diagnosing() {
            Host::open()?.ready_for_firewall(&request)?;
        }
        Ok(())
    }
}

fn main() -> ExitCode {
    cni::serve::<Firewall>()
}
