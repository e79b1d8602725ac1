//! Leases an address from a DHCP server, through a daemon that renews it. `crates/dhcp` does both.

use std::cmp::Reverse;
use std::path::PathBuf;

use cni::{Answer, Args, CniResult, Config, Invocation, Result, Target, Verbs, cache, conflist};
use dhcp::{Keys, Leases, plugin};
use engine::Host;
use engine::attachment::journals;
use engine::host::notes;
use model::{Definition, Hints, Ipam, Part};

use crate::checkpoint::{self, Checkpoint};
use crate::host_local::IpamOnly;
use crate::program::{self, host};

pub const DEFINITION: Definition = Definition {
    name: dhcp::PLUGIN,
    part: Part::Leases,
    read: |config, args| {
        Keys::read(config, args.unwrap_or(&Args::default()))?;
        Ok(Box::new(IpamOnly(Ipam::None)))
    },
    hints: Hints::of,
};

pub const KEYS: &[&str] = &[
    "daemonSocketPath",
    "priority",
    "provide.fromArg",
    "provide.option",
    "provide.value",
    "request.option",
    "request.skipDefault",
];

pub struct Program;

/// Calls `work` with the journals, and with the settings file's keys.
fn on_host<T>(
    host: &Host,
    config: &Config,
    work: impl FnOnce(&Leases, &Config) -> Result<T>,
) -> Result<T> {
    let overridden = host.settings.overrides.apply(dhcp::PLUGIN, config);
    work(
        &Leases::below(host.state_directory()),
        overridden.as_ref().unwrap_or(config),
    )
}

impl Verbs for Program {
    fn name(&self) -> &str {
        dhcp::PLUGIN
    }

    fn add(&self, config: &Config, target: &Target, answer: Answer) -> Result<()> {
        program::add(target, |host| {
            engine::refuse_bad_settings(host, target)?;
            answer(&on_host(host, config, |leases, config| {
                plugin::allocate(leases, config, target)
            })?)
        })
    }

    fn check(&self, config: &Config, target: &Target) -> Result<()> {
        on_host(&host()?, config, |leases, config| {
            plugin::check(leases, config, target)
        })
    }

    fn del(&self, config: &Config, target: &Target) -> Result<()> {
        on_host(&host()?, config, |leases, config| {
            plugin::release(leases, config, target)
        })
    }

    fn gc(&self, config: &Config) -> Result<()> {
        let valid = config.valid_attachments()?;
        on_host(&host()?, config, |leases, config| {
            plugin::collect_garbage(leases, config, valid.as_deref())
        })
    }

    fn status(&self, config: &Config) -> Result<()> {
        let host = &host()?;
        engine::status(host, &DEFINITION, config)?;
        on_host(host, config, |_, config| {
            match host.settings.is_diagnosing {
                true => plugin::require_daemon(config),
                false => Ok(()),
            }
        })
    }
}

/// The daemon takes over the containers that our journals or the runtimes' caches say were given a lease.
pub fn look_at_host() -> Result<dhcp::daemon::Host> {
    let (host, mut calls) = (host()?, Vec::new());
    for record in journals::records(&host)?
        .iter()
        .filter(|one| one.placement.origin.is_on_same_host(&host.here))
    {
        let spec = record.spec();
        if let Some((call, granted)) = spec
            .external_ipam
            .filter(|one| one.plugin == dhcp::PLUGIN)
            .zip(spec.granted)
        {
            let target = Target {
                id: record.id.clone(),
                sandbox: record.placement.sandbox.clone(),
                args: Args(call.args.clone()),
            };
            calls.push((call, target, granted));
        }
    }
    calls.extend(cached_calls()?);
    Ok(dhcp::daemon::Host {
        state_directory: host.state_directory().into(),
        calls,
    })
}

fn cached_calls() -> Result<Vec<(Invocation, Target, CniResult)>> {
    let (lists, mut cached) = (conflist::USUAL_DIRECTORIES.map(PathBuf::from), Vec::new());
    for directory in cache::USUAL_DIRECTORIES.map(PathBuf::from) {
        let read = |name: &String| {
            cache::read(&directory.join(name), &lists)
                .map_err(cni::warn)
                .ok()?
        };
        cached.extend(notes::list(&directory)?.iter().filter_map(read));
    }
    cached.sort_by_key(|call| Reverse(call.written));
    let uses_dhcp = |plugin: &Invocation| {
        plugin
            .config()
            .is_ok_and(|config| config.get("ipam").get("type").text() == Ok(Some(dhcp::PLUGIN)))
    };
    let inside =
        |plugin: Invocation| match plugin.config().and_then(|config| Checkpoint::read(&config)) {
            Ok(wrapper) if plugin.plugin == checkpoint::DEFINITION.name => wrapper.plugins,
            _ => vec![plugin],
        };
    let leased = |call: cache::CachedCall| {
        let plugin = call.plugins.into_iter().flat_map(inside).find(uses_dhcp)?;
        Some((
            Invocation {
                args: call.target.args.0.clone(),
                ..plugin
            },
            call.target,
            call.result,
        ))
    };
    Ok(cached.into_iter().filter_map(leased).collect())
}
