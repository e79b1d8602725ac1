//! The host's own sysctls.

use kernel::Family;
use kernel::sysctl::Setting;

use crate::{Host, Result};

pub(super) fn turn_on_forwarding(host: &Host, family: Family) -> Result<()> {
    if family == Family::V6 {
        keep_advertised_routes(host)?;
    }
    Ok(Setting::forwarding(family).apply()?)
}

/// Turning IPv6 forwarding on takes the routes that were advertised from every link, and stops it
/// listening, unless it is told to go on.
fn keep_advertised_routes(host: &Host) -> Result<()> {
    for index in host.socket.links_with_advertised_routes()? {
        if let Some(link) = host
            .socket
            .link_at(index)?
            .filter(|link| link.accept_ra == 1)
        {
            Setting::accept_ra_while_forwarding(&link.name).apply()?;
        }
    }
    Ok(())
}
