//! A VRF in the container, and the interface's membership of it.

use kernel::sysctl::Setting;
use kernel::{During, Family, Link, LinkChange};
use model::{Difference, LinkId, Vrf};

use super::{Site, link, ready, refusal};
use crate::attachment::Attachment;
use crate::{Error, Result};

pub(super) fn observe(site: &mut Site, attachment: &Attachment) -> Result<()> {
    let wanted = site
        .spec
        .policy_routing
        .as_ref()
        .and_then(|one| one.vrf.as_ref());
    let Some((wanted, socket)) = wanted.zip(site.socket_of(&LinkId::Container)) else {
        return link::observe_once(site, attachment, &LinkId::Container);
    };
    site.observed.vrf = socket.link_named(&wanted.name)?;
    link::observe(site, attachment, &LinkId::Container)
}

pub(super) fn join(site: &Site, wanted: &Vrf, difference: &Difference) -> Result<()> {
    let (socket, member) = site
        .reach(&LinkId::Container)
        .ok_or_else(|| refusal(difference))?;
    let own = site.observed.vrf.as_ref().map(|vrf| vrf.index);
    if let Some(index) = member.master.filter(|&index| Some(index) != own) {
        let master = socket.link_at(index)?.unwrap_or_default().name;
        return Err(Error::Refused(format!(
            "{difference}, and already has the master {master:?}"
        )));
    }
    socket
        .create_vrf(&wanted.name, wanted.table)
        .or_done(&[libc::EEXIST])?;
    let vrf = socket
        .link_named(&wanted.name)?
        .ok_or_else(|| refusal(difference))?;
    socket.change(&vrf, LinkChange::Up)?;
    change_master(site, member, LinkChange::Master(&vrf))?;
    ready::await_addresses(socket, member)
}

pub(super) fn leave(site: &mut Site, attachment: &Attachment, name: &str) -> Result<()> {
    let Some(socket) = site.socket_of(&LinkId::Container) else {
        return Ok(());
    };
    let Some(vrf) = socket.link_named(name)?.filter(|link| link.table.is_some()) else {
        return Ok(());
    };
    let is_a_member = |link: &Link| link.master == Some(vrf.index);
    if let Some((_, member)) = site
        .look_for(attachment, &LinkId::Container)?
        .filter(|(_, link)| is_a_member(link))
    {
        change_master(site, &member, LinkChange::NoMaster)?;
    }
    if !socket.links()?.iter().any(is_a_member) {
        socket.delete_link(&vrf)?;
    }
    Ok(())
}

/// The kernel takes the link down and up for that, which would cost it its IPv6 addresses.
fn change_master(site: &Site, member: &Link, change: LinkChange) -> Result<()> {
    let keep = Setting::of_link(Family::V6, &member.name, "keep_addr_on_down", true);
    link::configure(site, &LinkId::Container, &[keep])?;
    let socket = site.socket_of(&LinkId::Container);
    Ok(socket.map_or(Ok(()), |socket| socket.change(member, change))?)
}
