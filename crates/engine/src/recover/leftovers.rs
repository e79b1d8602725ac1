//! Finding every attachment that has left a trace: a journal, a lease, a rule or a tagged link.

use std::collections::BTreeMap;
use std::path::PathBuf;

use cni::{AttachmentId, Key};
use ipam::LeaseDirectory;
use model::{Liveness, Origin};

use crate::attachment::{journals, liveness, tags};
use crate::host::store;
use crate::resources::leases;
use crate::{Host, Links, Result};

#[derive(Clone, Debug)]
pub struct Leftover {
    pub key: Key,
    /// Unknown if only rules, a link or a ruined journal are left.
    pub id: Option<AttachmentId>,
    pub liveness: Liveness,
    pub lease_directory: Option<PathBuf>,
}

/// Those of one network or of all, from the journals, the rules and `lease_directories`.
pub fn leftovers(
    host: &Host,
    network: Option<&str>,
    lease_directories: &BTreeMap<PathBuf, Links>,
) -> Result<Vec<Leftover>> {
    let mut found = BTreeMap::new();
    let records = match network {
        Some(network) => store::records_of(host, network)?,
        None => journals::records(host)?,
    };
    for record in records {
        let key = record.id.key();
        let liveness = liveness::of_record(host, &key, &record)?;
        found.insert(
            key.clone(),
            Leftover {
                key,
                id: Some(record.id),
                liveness,
                lease_directory: None,
            },
        );
    }
    for (path, &links) in lease_directories {
        let directory = LeaseDirectory::new(path);
        for lease in directory.leases()? {
            let Some(id) = lease.holder.clone() else {
                continue;
            };
            let key = id.key();
            if !found.contains_key(&key) && is_unrecorded(host, &key) {
                let (liveness, _) = leases::holder_of(host, &directory, &lease, links)?;
                found.insert(
                    key.clone(),
                    Leftover {
                        key: key.clone(),
                        id: Some(id),
                        liveness,
                        lease_directory: None,
                    },
                );
            }
            found
                .entry(key)
                .and_modify(|one| one.lease_directory = Some(path.clone()));
        }
    }
    for (key, origin) in nameless(host, network)? {
        if !found.contains_key(&key) && is_unrecorded(host, &key) {
            let liveness = liveness::of_unrecorded(host, &key, origin.as_ref())?;
            found.insert(
                key.clone(),
                Leftover {
                    key,
                    id: None,
                    liveness,
                    lease_directory: None,
                },
            );
        }
    }
    Ok(found.into_values().collect())
}

/// A journal that we may not read keeps all that is its attachment's.
fn is_unrecorded(host: &Host, key: &Key) -> bool {
    matches!(journals::open(host, key), Ok((_, None)))
}

/// The keys on rules, and then those on links or of journals, with what is known of their origins.
fn nameless(host: &Host, network: Option<&str>) -> Result<Vec<(Key, Option<Origin>)>> {
    let mut markers = host.netfilter()?.plan().owner_markers()?;
    markers.retain(|marker| network.is_none_or(|network| marker.is_on(network)));
    let mut keys = Vec::from_iter(
        markers
            .into_iter()
            .map(|one| (one.key, Origin::parse(&one.origin))),
    );
    if let Some(network) = network {
        // A running container may have lost all else.
        let mut links = host.socket.links()?;
        links.retain(|link| !tags::addresses_on(link, network).is_empty());
        keys.extend(links.iter().filter_map(tags::key_on).map(|key| (key, None)));
    } else {
        // With no lease, rule or link beside it, a ruined journal stands for nothing.
        keys.extend(
            store::keys(host)?
                .into_iter()
                .map(|key| (key, Some(Origin::default()))),
        );
    }
    Ok(keys)
}
