//! Leases addresses from ranges, for interface plugins other than our `bridge`.

use std::process::ExitCode;

use attachment::{Clues, Host, Part, settings};
use cni::{CniResult, Config, Plugin, Result, Target};
use ipam::Request;

struct HostLocal;

impl Plugin for HostLocal {
    const NAME: &str = "host-local";

    fn add(config: &Config, target: &Target) -> Result<CniResult> {
        let request = Request::read(config, &target.args)?;
        Ok(Host::open()?.add_leases(target, &request)?)
    }

    fn check(config: &Config, target: &Target) -> Result<()> {
        let (request, previous) = (Request::read(config, &target.args)?, config.previous()?);
        Ok(Host::open()?.check_leases(target, &request, previous.as_ref())?)
    }

    fn del(config: &Config, target: &Target) -> Result<()> {
        Ok(Host::open()?.delete(target, Part::Leases, clues(config))?)
    }

    fn gc(config: &Config) -> Result<()> {
        let valid = config.valid_attachments()?;
        Ok(Host::open()?.collect_garbage(&config.network, valid.as_deref(), &clues(config))?)
    }

    fn status(config: &Config) -> Result<()> {
        let request = Request::read_settings(config)?;
        if settings::is_diagnosing() {
            Host::open()?.ready_for_add(Some(&request), false)?;
        }
        Ok(())
    }
}

fn clues(config: &Config) -> Clues {
    let mut clues = Clues::from(config);
    clues.lease_directory = ipam::lease_directory(config).ok();
    clues
}

fn main() -> ExitCode {
    cni::serve::<HostLocal>()
}
