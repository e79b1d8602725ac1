//! Moving an attachment to the namespace in which its runtime says that it is.

use std::env;

use cni::Target;
use kernel::Namespace;
use model::{Evidence, Mandate, Mode, Origin, Part, Record, Standalone, Tag};

use crate::attachment::phase::Phase;
use crate::attachment::tags::{self, DYING};
use crate::attachment::{Attachment, ends, liveness, location, stranded};
use crate::error::despite_the_disk;
use crate::host::{clock, run_directory, state_directory};
use crate::resources::interface::{Interface, Wait};
use crate::resources::{Options, device};
use crate::transition::calls;
use crate::{Error, Result};

/// [`place`], for an ADD. In a new namespace, the rest of its chain will say how it is adjusted.
pub(crate) fn place_for_add(
    attachment: &mut Attachment,
    target: &Target,
    namespace: Option<&Namespace>,
) -> Result<()> {
    let before = attachment.record.placement.clone();
    namespace.map_or(Ok(()), |namespace| stranded::refuse(attachment, namespace))?;
    attachment.enter(Phase::Adding)?;
    place(attachment, target, namespace)?;
    state_directory::note(attachment.host);
    // The call around this one may be a repair from a pod.
    if !attachment.is_beneath_a_call() {
        run_directory::note(attachment.host)?;
        attachment.record.search_path = env::var("CNI_PATH").ok();
    }
    let now = &attachment.record.placement;
    let is_the_same = before.origin.is_on_same_host(&now.origin) && before.cookie == now.cookie;
    if is_the_same || namespace.is_none() {
        return Ok(());
    }
    calls::withdraw(attachment, |record| record.forget(&Part::ADJUSTMENTS))?;
    attachment.record.expect_again(|_, _| true);
    Ok(())
}

/// For a dead attachment that comes back. The rest of its list will say what it wants this time.
pub(crate) fn start_new_life(attachment: &mut Attachment, mode: Mode) -> Result<()> {
    calls::withdraw(attachment, Record::forget_uses_of_addresses)?;
    attachment.record.is_partial = false;
    if mode == Mode::Add {
        attachment.record.claimed = None;
    }
    Ok(())
}

/// Places the attachment, and writes what has been presumed of it, before a repair.
pub(crate) fn prepare_repair(
    attachment: &mut Attachment,
    target: &Target,
    namespace: Option<&Namespace>,
) -> Result<()> {
    if namespace.is_some() {
        place_for_repair(attachment, target, namespace)?;
    }
    // A failing disk is no reason to leave a container cut off. Its rules name their owner regardless.
    despite_the_disk(attachment.commit_changes())
}

/// [`place`], for a repair. In a new namespace, nothing of the list's work is left.
pub(crate) fn place_for_repair(
    attachment: &mut Attachment,
    target: &Target,
    namespace: Option<&Namespace>,
) -> Result<()> {
    let before = attachment.record.clone();
    let has_moved = !location::is_placed_in(attachment, &target.sandbox, namespace)?;
    place(attachment, target, namespace)?;
    let is_remade = before.makes_interface() || before.ran_a_chain();
    if let (Some(namespace), true) = (
        namespace,
        has_moved && is_remade && attachment.mandate != Mandate::Add,
    ) && !attachment.is_beneath_a_call()
        && attachment.link()?.is_none()
        && namespace
            .route_socket()
            .link_named(&before.id.ifname)?
            .is_none()
    {
        attachment.expect_rebuild();
    }
    Ok(())
}

/// Puts the attachment in the caller's namespace, unless it still lives in another.
fn place(
    attachment: &mut Attachment,
    target: &Target,
    namespace: Option<&Namespace>,
) -> Result<()> {
    let host = attachment.host;
    if let Some(namespace) = namespace {
        await_end_elsewhere(attachment, namespace)?;
    }
    let has_moved = !location::is_placed_in(attachment, &target.sandbox, namespace)?;
    let tag = match namespace {
        Some(namespace) if attachment.record.standalone().is_some() => {
            tags::expected_inside(host, namespace)?
        }
        _ => match present_tag(attachment)? {
            Tag::Nowhere if stays_dead(attachment, namespace)? => Tag::OnHost,
            tag => tag,
        },
    };
    let cookie = location::cookie_of(namespace)?;
    let foreign_veth = match namespace {
        Some(namespace) if tag == Tag::Nowhere && !attachment.record.makes_interface() => {
            ends::outer_end(host, namespace, &target.id.ifname)?.map(|link| link.index)
        }
        _ => None,
    };
    let is_beneath_a_call = attachment.is_beneath_a_call();

    let record = &mut attachment.record;
    let placement = &mut record.placement;
    let is_new_namespace =
        !placement.origin.is_on_same_host(&host.here) || placement.cookie != cookie;
    if is_new_namespace && namespace.is_some() && !is_beneath_a_call {
        record
            .chains
            .iter_mut()
            .for_each(model::Chain::invalidate_foreign);
    }
    if has_moved {
        placement.added = clock::now(host)?;
        placement.cookie = cookie;
        placement.sandbox.clone_from(&target.sandbox);
    }
    placement.origin = Origin {
        tag,
        ..host.here.clone()
    };
    placement.foreign_veth = foreign_veth;
    placement.note_workload(&target.args);
    record.dead_since = None;
    Ok(())
}

/// Whether it is dead, and has no interface in `namespace` either. To forget its tag would then make
/// it count as live until the host reboots.
fn stays_dead(attachment: &Attachment, namespace: Option<&Namespace>) -> Result<bool> {
    let (host, record) = (attachment.host, &attachment.record);
    let Some(namespace) = namespace.filter(|_| !record.is_empty()) else {
        return Ok(false);
    };
    let socket = namespace.route_socket();
    Ok(liveness::is_gone(host, &attachment.key, record)?
        && socket.link_named(&record.id.ifname)?.is_none())
}

/// Call before a foreign plugin may make the interface, which will at first have no tag.
pub(crate) fn expect_untagged_link(attachment: &mut Attachment) -> Result<()> {
    attachment.record.placement.origin.tag = present_tag(attachment)?;
    Ok(())
}

/// A recorded tag that is missing means that the container has died. So it is recorded only while it
/// is on a link, or for an interface of our own, which has no address until it can be proven ours.
fn present_tag(attachment: &Attachment) -> Result<Tag> {
    let (host, record) = (attachment.host, &attachment.record);
    if record.host_end().is_some() || attachment.link()?.is_some() {
        return Ok(Tag::OnHost);
    }
    Ok(match record.placement.origin.evidence(&host.here) {
        Evidence::TagIn(id) if record.standalone().is_some() => Tag::InNamespace(id),
        Evidence::Died if record.standalone().is_some() => Tag::OnHost,
        Evidence::TagIn(id) if !liveness::is_gone(host, &attachment.key, record)? => {
            Tag::InNamespace(id)
        }
        _ => Tag::Nowhere,
    })
}

fn await_end_elsewhere(attachment: &Attachment, namespace: &Namespace) -> Result<()> {
    let (host, record) = (attachment.host, &attachment.record);
    if !location::lives_outside(attachment, namespace)? {
        return Ok(());
    }
    // The runtime says where a container is. One that has only moved its own link has not left.
    let has_left = record.placement.cookie.is_none()
        || record.placement.cookie != location::cookie_of(Some(namespace))?;
    if has_left && liveness::is_forsaken(host, record)? {
        if let Some(Standalone::Device(_)) = record.standalone() {
            device::give_back(attachment, Options::new(Mode::Delete, None))?;
        } else if let Some(interface) = Interface::forsaken(attachment)? {
            interface.delete(attachment, Wait::UntilFreed)?;
        }
    }
    if deadline::poll(DYING, || {
        location::lives_outside(attachment, namespace).map(|lives| !lives)
    })? {
        return Ok(());
    }
    let (id, old) = (&attachment.record.id, &attachment.record.placement.sandbox);
    let link = attachment.link()?;
    let link = link.map_or(String::new(), |link| {
        format!(" through the link {:?}", link.name)
    });
    Err(Error::Refused(format!(
        "{id} is still attached to another network namespace (last at {old:?}){link}: send its \
         DEL, or end that namespace"
    )))
}
