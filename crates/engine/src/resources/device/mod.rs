//! A device that the host lends to a container, and gets back.
//!
//! While it is lent, its alias is its name on the host, as under the reference plugins. It gets that before
//! it leaves and loses it last, so it can be found wherever a kill or the kernel has left it.

mod note;

use std::path::Path;

use cni::AttachmentId;
use kernel::{During, Link, LinkChange, Namespace};
use model::{Device, Evidence};

use self::note::{Note, Settings};
use super::Options;
use crate::attachment::Attachment;
use crate::attachment::tags::{self, DYING};
use crate::error::best_effort;
use crate::host::locks::{self, Shared};
use crate::host::notes;
use crate::{Error, Host, Result};

pub(super) fn lend(attachment: &Attachment, namespace: &Namespace, device: &Device) -> Result<()> {
    let Attachment {
        host, key, record, ..
    } = attachment;
    if let Device::InUserSpace(_) = device {
        return tags::tag_for_device(namespace, key, None);
    }
    // Its last container's namespace may be ending just now.
    let is_settled = || -> Result<bool> {
        let _lock = locks::lock(host, Shared::Devices)?;
        Ok(find_idle(host, device)?.is_some()
            || !Note::all(host)?.iter().any(|note| note.is_hardware))
    };
    deadline::poll(DYING, is_settled)?;
    let _lock = locks::lock(host, Shared::Devices)?;
    if let (Device::Named(name), None) = (device, find_idle(host, device)?) {
        recover_unnoted(host, name, &record.id)?;
    }
    let Some(link) = find_idle(host, device)? else {
        return Err(missing(host, device)?);
    };
    let note = Note {
        name: link.name.clone(),
        holder: record.id.clone(),
        is_hardware: link.kind.is_empty(),
        settings: Some(Settings::of(&link)),
    };
    note.write(host)?;
    host.socket.change(&link, LinkChange::Alias(&link.name))?;
    tags::tag_for_device(namespace, key, Some(&link.name))?;
    let moved = host.socket.move_link(&link, namespace, &record.id.ifname);
    moved.map_err(|error| Error::from(error).after_undoing(restore(host, &note).map(drop)))
}

/// For a device that is in the container already. The reference plugins may have lent it.
pub(super) fn claim(attachment: &Attachment, namespace: &Namespace, link: &Link) -> Result<()> {
    let Attachment {
        host, key, record, ..
    } = attachment;
    if Note::of(host, &link.alias)?.is_none_or(|note| note.holder != record.id) {
        best_effort(note_from_alias(link, &record.id).write(host));
    }
    tags::tag_for_device(namespace, key, Some(&link.alias))
}

fn note_from_alias(link: &Link, holder: &AttachmentId) -> Note {
    Note {
        name: link.alias.clone(),
        holder: holder.clone(),
        is_hardware: link.kind.is_empty(),
        settings: None,
    }
}

/// Leaves an attachment's device to the reference plugins.
pub fn forget(host: &Host, id: &AttachmentId) -> Result<()> {
    Note::held_by(host, id)?.map_or(Ok(()), |note| note.remove(host))
}

pub(crate) fn give_back(attachment: &Attachment, options: Options) -> Result<()> {
    let (host, id) = (attachment.host, &attachment.record.id);
    let mut note = Note::held_by(host, id)?;
    let lingering = match options.namespace {
        Some(_) => None,
        None => lingering_namespace(attachment, note.is_some())?,
    };
    if let Some(namespace) = options.namespace.or(lingering.as_ref()) {
        let socket = namespace.route_socket();
        let adopted = || options.adoption?.standalone.clone();
        if let Some(link) = attachment.standalone_link(namespace)?.or_else(adopted) {
            let name = &note.get_or_insert_with(|| note_from_alias(&link, id)).name;
            socket.change(&link, LinkChange::Down)?;
            // udev acts on the name under which a link arrives, so it gets its own beforehand if it can.
            socket
                .change(&link, LinkChange::Name(name))
                .or_done(&[libc::EEXIST])?;
            // Where another link has taken the name, it arrives under one of the kernel's choice.
            let name = if host.socket.link_named(name)?.is_some() {
                "dev%d"
            } else {
                name
            };
            socket.move_link(&link, &Namespace::current()?, name)?;
        }
        if let Some(bearer) = socket.link_known_as(&tags::inner_name(&attachment.key))? {
            tags::untag(socket, &bearer, id)?;
        }
    }
    let Some(note) = note else {
        return Ok(());
    };
    deadline::poll(DYING, || {
        let _lock = locks::lock(host, Shared::Devices)?;
        // Another container may have taken it since.
        if Note::of(host, &note.name)?.is_some_and(|now| now.holder != *id) {
            return Ok(true);
        }
        Ok::<_, Error>(
            restore(host, &note)?
                || !note.is_hardware
                || host.socket.link_named(&note.name)?.is_some(),
        )
    })?;
    forget(host, id)
}

/// The namespace that still has the attachment's tag, although no known path leads there. Only from inside
/// can a link be moved out.
fn lingering_namespace(attachment: &Attachment, has_note: bool) -> Result<Option<Namespace>> {
    let Attachment {
        host, key, record, ..
    } = attachment;
    let name = tags::inner_name(key);
    let candidates = match record.placement.origin.evidence(&host.here) {
        Evidence::TagIn(id) => vec![id],
        _ if has_note => host.socket.namespace_ids()?,
        _ => Vec::new(),
    };
    for id in candidates {
        let has_ended = || Ok::<_, Error>(host.socket.link_in(id, &name)?.is_none());
        if has_ended()? {
            continue;
        }
        let found = Namespace::find_held(|one| Ok(host.socket.id_of(one)? == Some(id)))?;
        if found.is_some() || deadline::poll(DYING, has_ended)? {
            return Ok(found);
        }
        return Err(Error::Refused(format!(
            "the device of {} is in a network namespace that is out of reach: end whatever keeps that open, and send DEL again",
            record.id
        )));
    }
    Ok(None)
}

/// Gives the device its name and settings back. Returns false if it is not on the host.
fn restore(host: &Host, note: &Note) -> Result<bool> {
    let (socket, name) = (&host.socket, &note.name);
    let is_it = |link: &Link| link.alias == *name;
    let link = match socket.link_named(name)?.filter(is_it) {
        None => socket.links()?.into_iter().find(is_it),
        named => named,
    };
    let Some(link) = link else {
        return Ok(false);
    };
    tags::untag(socket, &link, &note.holder)?;
    if link.name != *name {
        socket.change(&link, LinkChange::Down)?;
        // udev may have given it its usual name as an alternative one.
        tags::remove_names(socket, &link, |one| one == name)?;
        if socket
            .change(&link, LinkChange::Name(name))
            .unless(&[libc::EEXIST])?
            .is_none()
        {
            return Err(Error::Refused(format!(
                "the device {name} is back as {}, since another link has its name: rename that one",
                link.name
            )));
        }
    }
    for change in note
        .settings
        .iter()
        .flat_map(|settings| settings.changes(&link))
    {
        // A value that the driver will not take again must not keep the device from the next container.
        best_effort(socket.change(&link, change));
    }
    socket.change(
        &link,
        LinkChange::Alias(note.settings.as_ref().map_or("", |one| &one.alias)),
    )?;
    note.remove(host).map(|()| true)
}

/// The device, if it is on the host. Any that has come back without a DEL gets its name back first.
fn find_idle(host: &Host, device: &Device) -> Result<Option<Link>> {
    match find(host, device)? {
        Some(link) if link.alias.is_empty() || Note::of(host, &link.alias)?.is_none() => {
            Ok(Some(link))
        }
        _ => {
            for note in Note::all(host)? {
                best_effort(restore(host, &note));
            }
            find(host, device)
        }
    }
}

/// For a device that the reference plugins lent, and that the kernel has sent home: down, and under another name.
fn recover_unnoted(host: &Host, name: &str, id: &AttachmentId) -> Result<()> {
    let mut links = host.socket.links()?.into_iter();
    let returned = links.find(|link| link.alias == name && !link.up);
    returned.map_or(Ok(()), |link| {
        restore(host, &note_from_alias(&link, id)).map(drop)
    })
}

fn find(host: &Host, device: &Device) -> Result<Option<Link>> {
    let socket = &host.socket;
    Ok(match device {
        Device::Named(name) => socket.link_called(name)?,
        Device::Addressed(address) => socket
            .links()?
            .into_iter()
            .find(|link| link.hardware_address().as_ref() == Some(address)),
        Device::At(directory) => {
            first_link_at(directory)?.map_or(Ok(None), |name| socket.link_named(&name))?
        }
        Device::InUserSpace(_) => None,
    })
}

/// A virtio device has its links one level down.
fn first_link_at(directory: &Path) -> Result<Option<String>> {
    let mut names = notes::list(&directory.join("net"))?;
    for below in notes::list(directory)?
        .iter()
        .filter(|one| one.starts_with("virtio"))
    {
        names.extend(notes::list(&directory.join(below).join("net"))?);
    }
    Ok(names.into_iter().min())
}

fn missing(host: &Host, device: &Device) -> Result<Error> {
    Ok(Error::Refused(match Note::of(host, &device.to_string())? {
        Some(note) => format!(
            "the device {device} is missing from the host, which lent it to {}: stop that first",
            note.holder
        ),
        None => format!(
            "the device {device} is missing from the host: name another, or stop the container that has it"
        ),
    }))
}
