//! The plugin's side of each verb.

use std::path::{self, Path};
use std::time::Duration;

use cni::{Args, AttachmentId, CniResult, Code, Config, Result, Target};
use model::DhcpState;

use crate::rpc::{Daemon, Method};
use crate::site::Site;
use crate::{Keys, Leases, keeper, survey};

/// A little less than an interface plugin of ours gives this one, so that this one says what went wrong.
pub(crate) fn patience() -> Duration {
    deadline::for_programs() * 9 / 10
}

/// Fails unless something would renew a lease.
pub fn require_daemon(config: &Config) -> Result<()> {
    daemon_of(config).map(drop)
}

fn daemon_of(config: &Config) -> Result<Daemon> {
    let socket = Keys::socket(config);
    Daemon::at(&socket, patience())?.ok_or_else(|| {
        Code::TRY_AGAIN.because(format_args!(
            "no DHCP daemon listens at {socket:?}, so nothing would renew the lease: run `systemctl enable --now holdfast-dhcp`, or `dhcp daemon`"
        ))
    })
}

/// While the daemon is away, a lease that has yet to expire passes: failing would cost its container its network.
pub fn check(journals: &Leases, config: &Config, target: &Target) -> Result<()> {
    let now = kernel::machine::uptime()?;
    match (require_daemon(config), journals.read(&target.id.key())?) {
        (Err(absence), Some(lease))
            if lease.state(now) != DhcpState::Lost
                && Site::of(Path::new("/"), &lease)?.is_some() =>
        {
            cni::warn(absence);
            Ok(())
        }
        _ => allocate(journals, config, target).map(drop),
    }
}

pub fn allocate(journals: &Leases, config: &Config, target: &Target) -> Result<CniResult> {
    Keys::read(config, &target.args)?;
    let (mut daemon, input) = (daemon_of(config)?, config.document.to_string());
    // The daemon has another working directory.
    let sandbox = path::absolute(&target.sandbox)
        .map_or(target.sandbox.clone(), |path| path.display().to_string());
    let target = &Target {
        sandbox,
        ..target.clone()
    };
    if daemon.is_ours {
        return daemon.call(Method::Allocate, target, &input);
    }
    // The reference's daemon would answer from a lease on the container's last link, or hang on it.
    if let Some(site) = Site::named(Path::new("/"), &target.sandbox, &target.id.ifname)?
        && site.addresses()?.is_empty()
        && site.link.master.is_none()
    {
        daemon.call(Method::Release, target, &input)?;
    }
    let result = daemon.call(Method::Allocate, target, &input)?;
    survey::leave_to_reference(journals, &target.id.key()).map(|()| result)
}

/// With no daemon running, it gives the address back itself.
pub fn release(journals: &Leases, config: &Config, target: &Target) -> Result<()> {
    if let Some(mut daemon) = Daemon::at(&Keys::socket(config), patience())? {
        daemon.call(Method::Release, target, &config.document.to_string())?;
    }
    let key = target.id.key();
    if let Some(lease) = journals.read(&key).map_err(cni::warn).unwrap_or_default() {
        keeper::release(journals, &key, Some(lease), Path::new("/"));
    }
    Ok(())
}

/// The runtime's list is its word. Without one, only the leases of links that have gone are released.
pub fn collect_garbage(
    journals: &Leases,
    config: &Config,
    valid: Option<&[AttachmentId]>,
) -> Result<()> {
    for lease in journals
        .all()?
        .iter()
        .filter(|lease| lease.id.network == config.network)
    {
        let is_garbage = match valid {
            Some(valid) => !valid.contains(&lease.id),
            None => Site::of(Path::new("/"), lease)?.is_none(),
        };
        if is_garbage {
            release(
                journals,
                config,
                &Target {
                    id: lease.id.clone(),
                    sandbox: String::new(),
                    args: Args::default(),
                },
            )?;
        }
    }
    Ok(())
}
