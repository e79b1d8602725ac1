//! STATUS. A runtime takes its node out of service when that fails, or stops sending DEL. So for a
//! runtime it judges only the list, and only for `doctor` the state of the host.

use cni::{Code, Config, Invocation, Verb};
use ipam::{LeaseDirectory, RangeSet};
use journal::Store;
use model::{Definition, Ipam, Part, Plugin};

use crate::host::store;
use crate::planning::needs;
use crate::resources::leases;
use crate::{Error, Host, Links, List, Result};

pub fn status(host: &Host, definition: &Definition, config: &Config) -> Result<()> {
    let read = |config: &Config| Ok(((definition.read)(config, None)?, (definition.hints)(config)));
    let overrides = &host.settings.overrides;
    let (plugin, hints) = if host.settings.is_diagnosing {
        overrides.read(definition.name, config, read)?
    } else {
        overrides.read_leniently(definition.name, config, read)?
    };
    if host.settings.is_diagnosing && definition.part != Part::Loopback {
        could_add(host, &*plugin, Links::of(&hints)).map_err(unavailable)?;
    }
    match plugin.ipam() {
        // `doctor` asks in the newest version whatever the list's is, and the delegate may be older.
        Ipam::External(ipam)
            if host.settings.is_diagnosing && !store::is_our_program(ipam).unwrap_or_default() =>
        {
            ipam.locate().map(drop).map_err(unavailable)
        }
        Ipam::External(ipam) => status_of(ipam),
        Ipam::None | Ipam::Leases(_) | Ipam::Fixed(_) => Ok(()),
    }
}

pub fn status_of_list(list: &List) -> Result<()> {
    list.plugins.iter().try_for_each(status_of)
}

fn status_of(plugin: &Invocation) -> Result<()> {
    plugin.locate().map_err(unavailable)?;
    Ok(plugin.call(Verb::Status, None, None, &[])?)
}

/// STATUS has one code for every reason.
fn unavailable(error: impl std::fmt::Display) -> Error {
    Code::UNAVAILABLE.because(error).into()
}

/// Fails unless a journal could be written.
pub fn can_record(host: &Host) -> Result<()> {
    Ok(Store::probe(host.store.root())?)
}

pub fn full_range(set: &RangeSet) -> Error {
    Error::Refused(format!(
        "no IP addresses available in range set {set}: live containers hold them all"
    ))
}

fn could_add(host: &Host, plugin: &dyn Plugin, links: Links) -> Result<()> {
    can_record(host)?;
    if let Ipam::Leases(request) = plugin.ipam() {
        Store::probe(&request.directory)?;
        request.dns()?;
        let directory = LeaseDirectory::new(&request.directory);
        for set in &request.sets {
            if !set.is_for_one_container() && !leases::has_room(host, &directory, set, links)? {
                return Err(full_range(set));
            }
        }
    }
    plugin
        .needs()
        .iter()
        .try_for_each(|need| needs::require(host, need))
}
