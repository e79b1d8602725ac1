//! Connects a container to a bridge with a veth pair, and gives it addresses.

mod config;

use std::process::ExitCode;

use attachment::{Host, Part, settings};
use cni::{CniResult, Config, Plugin, Result, Target, Verb};

struct Bridge;

impl Plugin for Bridge {
    const NAME: &str = "bridge";

    fn add(config: &Config, target: &Target) -> Result<CniResult> {
        let request = config::read(config, Some(&target.args))?;
        Ok(Host::open()?.add_interface(target, &request)?)
    }

    fn check(config: &Config, target: &Target) -> Result<()> {
        let (request, previous) = (
            config::read(config, Some(&target.args))?,
            config.previous()?,
        );
        Ok(Host::open()?.check_interface(target, &request, previous.as_ref())?)
    }

    fn del(config: &Config, target: &Target) -> Result<()> {
        Ok(Host::open()?.delete(target, Part::Interface, config::clues(config))?)
    }

    fn gc(config: &Config) -> Result<()> {
        let (valid, clues) = (config.valid_attachments()?, config::clues(config));
        let collected = Host::open()?.collect_garbage(&config.network, valid.as_deref(), &clues);
        let delegated = clues
            .ipam
            .map_or(Ok(()), |ipam| ipam.call(Verb::Gc, None, None));
        collected.map_err(Into::into).and(delegated)
    }

    fn status(config: &Config) -> Result<()> {
        let request = config::read(config, None)?;
        if settings::is_diagnosing() {
            Host::open()?.ready_for_bridge(&request)?;
        }
        Ok(request.delegate_status()?)
    }
}

fn main() -> ExitCode {
    cni::serve::<Bridge>()
}
