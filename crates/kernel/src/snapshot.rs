//! Asking about each link only once. The kernel searches all namespaces to describe a veth.

use crate::netlink::Request;
use crate::{During, Result, RouteSocket};

/// While it lives, its socket repeats the answers that it has had about single links. So change no
/// link meanwhile, and wait for none.
#[must_use]
pub struct Snapshot<'s>(&'s RouteSocket);

impl Drop for Snapshot<'_> {
    fn drop(&mut self) {
        self.0.seen.take();
    }
}

impl RouteSocket {
    pub fn snapshot(&self) -> Snapshot<'_> {
        self.seen.replace(Some(Vec::new()));
        Snapshot(self)
    }

    /// `None` if there is no such link.
    pub(crate) fn ask_about_link(&self, request: Request) -> Result<Option<Vec<u8>>> {
        let mut seen = self.seen.borrow_mut();
        if let Some((_, reply)) = seen.iter().flatten().find(|(asked, _)| *asked == request) {
            return Ok(reply.clone());
        }
        let reply = self.socket.get(&request).unless(&[libc::ENODEV])?;
        if let Some(seen) = &mut *seen {
            seen.push((request, reply.clone()));
        }
        Ok(reply)
    }
}
