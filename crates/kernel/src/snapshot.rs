//! Asking about each link only once. The kernel searches all namespaces to describe a veth.

use crate::netlink::Request;
use crate::{During, Link, Result, RouteSocket};

pub(crate) type Answers = Vec<(Request, Option<Link>)>;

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

    pub(crate) fn find(&self, request: Request) -> Result<Option<Link>> {
        let mut seen = self.seen.borrow_mut();
        if let Some((_, link)) = seen.iter().flatten().find(|(asked, _)| *asked == request) {
            return Ok(link.clone());
        }
        let reply = self.socket.get(&request).unless(&[libc::ENODEV])?;
        let link = reply.and_then(|payload| Link::read(&payload));
        if let Some(seen) = &mut *seen {
            seen.push((request, link.clone()));
        }
        Ok(link)
    }
}
