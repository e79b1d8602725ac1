//! A container's addresses in a zone of firewalld's. That may take its time to answer, and no attachments
//! compete there, so it is asked with the host's rules unlocked.

use model::{Difference, Mode, Problem, Resource, Spec};
use netfilter::{Fault, Forwarding, Purpose, Source};

use crate::Result;

/// Returns those that were missing.
pub(crate) fn admit(spec: &Spec, purposes: &[Purpose], mode: Mode) -> Result<Vec<Difference>> {
    let forwarding = spec
        .forwarding
        .iter()
        .filter(|_| purposes.contains(&Purpose::Forward));
    let mut missing = Vec::new();
    for source in forwarding.flat_map(Source::all_of) {
        if source.exists()? {
            continue;
        }
        if mode != Mode::Check {
            source.add()?;
        }
        let Source { zone, address } = source;
        let problem = Problem::Rule(Fault::FirewalldSource { zone, address });
        missing.push(Difference::unnamed(
            Resource::Rules(Purpose::Forward),
            problem,
        ));
    }
    Ok(missing)
}

pub(crate) fn withdraw(forwarding: Option<&Forwarding>, purposes: &[Purpose]) -> Result<()> {
    let forwarding = forwarding
        .into_iter()
        .filter(|_| purposes.contains(&Purpose::Forward));
    for source in forwarding.flat_map(Source::all_of) {
        if source.exists()? {
            source.remove()?;
        }
    }
    Ok(())
}
