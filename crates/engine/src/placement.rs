//! Which namespace an attachment is in.

use std::env;

use cni::Target;
use kernel::Namespace;
use model::{Evidence, Origin, Part, Rebuild, Tag};

use crate::attachment::{Attachment, Mandate};
use crate::liveness::{self, DYING};
use crate::{
    Error, Result, clock, rebuild, run_directory, state_directory, stranded, tags, teardown,
};

fn cookie_of(namespace: Option<&Namespace>) -> Result<Option<u64>> {
    namespace.map_or(Ok(None), |namespace| {
        Ok(namespace.route_socket().cookie()?)
    })
}

/// Whether the record already places the attachment in this namespace, under this path.
pub(crate) fn is_placed_in(
    attachment: &Attachment,
    sandbox: &str,
    namespace: Option<&Namespace>,
) -> Result<bool> {
    let placement = &attachment.record.placement;
    Ok(placement.origin.is_on_same_host(&attachment.host.here)
        && placement.sandbox == sandbox
        && placement.cookie == cookie_of(namespace)?)
}

/// [`place`], for an ADD. In a new namespace, the rest of its chain will say how it is adjusted.
pub(crate) fn place_for_add(
    attachment: &mut Attachment,
    target: &Target,
    namespace: Option<&Namespace>,
) -> Result<()> {
    let before = attachment.record.placement.clone();
    namespace.map_or(Ok(()), |namespace| stranded::refuse(attachment, namespace))?;
    rebuild::call_off(attachment)?;
    place(attachment, target, namespace)?;
    run_directory::note(attachment)?;
    state_directory::note(attachment.host);
    if !attachment.is_beneath_a_call() {
        attachment.record.search_path = env::var("CNI_PATH").ok();
    }
    let now = &attachment.record.placement;
    let is_the_same = before.origin.is_on_same_host(&now.origin) && before.cookie == now.cookie;
    let mut stale = Vec::from(Part::ADJUSTMENTS);
    stale.retain(|&part| attachment.record.has(part));
    if is_the_same || namespace.is_none() {
        return Ok(());
    }
    teardown::forget_adjustments(attachment, &stale)
}

/// [`place`], for a repair. In a new namespace, nothing of the list's work is left.
pub(crate) fn place_for_repair(
    attachment: &mut Attachment,
    target: &Target,
    namespace: Option<&Namespace>,
) -> Result<()> {
    let before = attachment.record.clone();
    let has_moved = !is_placed_in(attachment, &target.sandbox, namespace)?;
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
        attachment.record.rebuild = Some(Rebuild::default());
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
    let has_moved = !is_placed_in(attachment, &target.sandbox, namespace)?;
    let tag = match namespace {
        Some(namespace) if attachment.record.stacked().is_some() => {
            tags::expected_inside(host, namespace)?
        }
        _ => match present_tag(attachment)? {
            Tag::Nowhere if stays_dead(attachment, namespace)? => Tag::OnHost,
            tag => tag,
        },
    };
    let cookie = cookie_of(namespace)?;
    let foreign_veth = match namespace {
        Some(namespace) if tag == Tag::Nowhere && !attachment.record.makes_interface() => {
            liveness::outer_end(host, namespace, &target.id.ifname)?.map(|link| link.index)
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
        Evidence::TagIn(id) if record.stacked().is_some() => Tag::InNamespace(id),
        Evidence::Died if record.stacked().is_some() => Tag::OnHost,
        Evidence::TagIn(id) if !liveness::is_gone(host, &attachment.key, record)? => {
            Tag::InNamespace(id)
        }
        _ => Tag::Nowhere,
    })
}

fn await_end_elsewhere(attachment: &Attachment, namespace: &Namespace) -> Result<()> {
    let (host, record) = (attachment.host, &attachment.record);
    if !lives_outside(attachment, namespace)? {
        return Ok(());
    }
    // The runtime says where a container is. One that has only moved its own link has not left.
    let has_left =
        record.placement.cookie.is_none() || record.placement.cookie != cookie_of(Some(namespace))?;
    if has_left && liveness::is_forsaken(host, record)? {
        teardown::remove_link(attachment)?;
    }
    if deadline::poll(DYING, || {
        lives_outside(attachment, namespace).map(|lives| !lives)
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

fn lives_outside(attachment: &Attachment, namespace: &Namespace) -> Result<bool> {
    let (host, record) = (attachment.host, &attachment.record);
    if let Some(link) = attachment.link()? {
        return Ok(!liveness::leads_into(host, &link, namespace)?);
    }
    match record.placement.origin.evidence(&host.here) {
        Evidence::Died => Ok(false),
        Evidence::TagIn(id) => Ok(host.socket.id_of(namespace)? != Some(id)
            && !liveness::is_gone(host, &attachment.key, record)?),
        Evidence::None if record.placement.cookie == cookie_of(Some(namespace))? => Ok(false),
        // Without a tag, the best evidence is the old namespace itself.
        Evidence::None => match liveness::namespace_of(host, record)? {
            Some(old) => has_an_address_in(attachment, &old),
            None => Ok(false),
        },
    }
}

/// Whether the interface of the attachment's name in `namespace` has any recorded address.
pub(crate) fn has_an_address_in(attachment: &Attachment, namespace: &Namespace) -> Result<bool> {
    let present = liveness::addresses_inside(namespace, &attachment.record.id.ifname)?;
    Ok(attachment
        .record
        .addresses()
        .iter()
        .any(|one| present.contains(one)))
}

/// Fails if the container has an interface by our name. For when we have none in it.
pub(crate) fn refuse_foreign_interface(
    attachment: &Attachment,
    namespace: &Namespace,
) -> Result<()> {
    let id = &attachment.record.id;
    match namespace.route_socket().link_named(&id.ifname)? {
        None => Ok(()),
        Some(_) => Err(Error::Refused(format!(
            "the container's interface {:?} already exists and does not belong to {id}: remove it, \
             or use another CNI_IFNAME",
            id.ifname
        ))),
    }
}
