//! The ifb link through which a container's packets are sent, to limit their rate.

use cni::{AttachmentId, digest};
use kernel::{Link, Mac};

use crate::attachment::tags;
use crate::{Host, Result};

/// The MACs of ours begin so. The rest says whose each is.
const MAC_PREFIX: [u8; 3] = [0xfe, 0x68, 0x66];

/// The reference's name, which all of a container's interfaces on one network would share, and then
/// one that is this attachment's alone.
fn names(id: &AttachmentId) -> [String; 2] {
    let shared = format!("{}{}", id.network, id.container);
    [shared, id.key().to_string()].map(|text| format!("bwp{}", digest(text, 12)))
}

fn mac_of(id: &AttachmentId) -> Mac {
    let ([a, b, c], Mac([.., d, e, f])) = (MAC_PREFIX, tags::host_mac(&id.key()));
    Mac([a, b, c, d, e, f])
}

/// The attachment's own, whether we or the reference plugins made it.
pub(crate) fn find(host: &Host, id: &AttachmentId) -> Result<Option<Link>> {
    let is_ours = |link: &Link| {
        link.is_ifb() && (link.mac == mac_of(id) || !link.mac.0.starts_with(&MAC_PREFIX))
    };
    for name in names(id) {
        if let Some(link) = host.socket.link_named(&name)?.filter(is_ours) {
            return Ok(Some(link));
        }
    }
    Ok(None)
}

/// The name and the MAC that it has, or can have.
pub(crate) fn choose(host: &Host, id: &AttachmentId) -> Result<(String, Mac)> {
    if let Some(link) = find(host, id)? {
        return Ok((link.name, link.mac));
    }
    let [usual, own] = names(id);
    let is_taken = host.socket.link_named(&usual)?.is_some();
    Ok((if is_taken { own } else { usual }, mac_of(id)))
}
