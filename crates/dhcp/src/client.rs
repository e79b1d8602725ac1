//! The exchanges with a server, over one link.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr};
use std::time::{Duration, Instant};

use cni::{Code, Result};
use kernel::{Driver, Mac, PacketSocket, machine};
use model::{DhcpLease, Term};
use smoltcp::wire::{DHCP_CLIENT_PORT, DhcpMessageType as Kind};

use crate::packet::{Flaw, Message, Reply, code};
use crate::site::Site;
use crate::{Flags, Keys};

/// A link that has only just come up may lose the first message.
const FIRST_WAIT: Duration = Duration::from_millis(500);
/// How often a wait looks whether it is still wanted.
const GLANCE: Duration = Duration::from_millis(100);

pub(crate) enum Outcome {
    Granted(Box<Reply>, Term),
    /// A server has said no, for this reason.
    Refused(String),
    /// Nothing usable has come, for this reason.
    Unanswered(String),
}

/// Which address a client asks for.
#[derive(Clone, Copy)]
pub(crate) enum Wish {
    Any,
    Rather(IpAddr),
    Only(IpAddr),
}

pub(crate) struct Client<'a> {
    socket: PacketSocket,
    site: &'a Site,
    flags: &'a Flags,
    mac: Mac,
    options: BTreeMap<u8, Vec<u8>>,
    /// One serves all its messages, so that a late answer still counts.
    transaction: u32,
    end: Instant,
    is_wanted: &'a dyn Fn() -> bool,
    /// What was wrong with the last answer that was passed over.
    flaw: Option<String>,
}

impl<'a> Client<'a> {
    /// It gives up after `patience`, or once it is no longer wanted.
    pub fn open(
        lease: &DhcpLease,
        site: &'a Site,
        flags: &'a Flags,
        patience: Duration,
        is_wanted: &'a dyn Fn() -> bool,
    ) -> Result<Self> {
        Ok(Self {
            socket: site
                .namespace
                .enter(|| PacketSocket::for_udp_port(&site.link, DHCP_CLIENT_PORT))?,
            site,
            flags,
            mac: lease.client.mac,
            options: Keys::of(&lease.call)?.options_for(&lease.id),
            transaction: fastrand::u32(..),
            end: Instant::now() + patience,
            is_wanted,
            flaw: None,
        })
    }

    fn message(
        &self,
        kind: Kind,
        address: Option<IpAddr>,
        more: &[(u8, Option<IpAddr>)],
    ) -> Message {
        let mut options = self.options.clone();
        options.extend(
            more.iter()
                .filter_map(|&(code, address)| Some((code, kernel::octets(address?)))),
        );
        // A frame for another MAC would not reach it, nor one for an address that an ipvlan has yet to get.
        let link = &self.site.link;
        let is_hidden = link.mac != self.mac || Driver::Ipvlan.could_have_made(link);
        Message {
            kind,
            transaction: self.transaction,
            mac: self.mac,
            wants_broadcast: self.flags.broadcast || is_hidden,
            address: match address {
                Some(IpAddr::V4(address)) => address,
                _ => Ipv4Addr::UNSPECIFIED,
            },
            to: None,
            options,
        }
    }

    pub fn acquire(&mut self, wish: Wish) -> Result<Outcome> {
        let (former, only) = match wish {
            Wish::Any => (None, None),
            Wish::Rather(address) => (Some(address), None),
            Wish::Only(address) => (Some(address), Some(address)),
        };
        let discover = self.message(Kind::Discover, None, &[(code::REQUESTED_ADDRESS, former)]);
        let offer = self.ask(&discover, |reply| match (reply.kind()?, only) {
            (Kind::Offer, Some(only)) if reply.address != only => Ok(Verdict::UnlessBetter),
            (Kind::Offer, _) => Ok(Verdict::Take),
            _ => Ok(Verdict::PassOver),
        })?;
        let Some(offer) = offer else {
            return Ok(self.unanswered());
        };
        if let Some(only) = only.filter(|&only| offer.address != only) {
            return Ok(changed(&offer, only));
        }
        let chosen = [
            (code::REQUESTED_ADDRESS, Some(offer.address.into())),
            (code::SERVER, Some(offer.server().into())),
        ];
        let request = self.message(Kind::Request, None, &chosen);
        self.request(&request, offer.address.into(), |reply| {
            reply.network().map(drop)
        })
    }

    /// Asks the server of `term`, or with `None` any.
    pub fn renew(&mut self, address: IpAddr, term: Option<Term>) -> Result<Outcome> {
        let message = Message {
            to: term,
            ..self.message(Kind::Request, Some(address), &[])
        };
        self.request(&message, address, |_| Ok(()))
    }

    /// No server answers this.
    pub fn release(&self, address: IpAddr, term: Option<Term>) -> Result<()> {
        let server = (code::SERVER, term.map(|term| term.server.into()));
        let mut message = Message {
            to: term,
            ..self.message(Kind::Release, Some(address), &[server])
        };
        message
            .options
            .retain(|code, _| [code::CLIENT_ID, code::SERVER].contains(code));
        self.send(&message)
    }

    fn request(
        &mut self,
        message: &Message,
        address: IpAddr,
        check: fn(&Reply) -> std::result::Result<(), Flaw>,
    ) -> Result<Outcome> {
        let asked = machine::uptime()?;
        let reply = self.ask(message, |reply| match reply.kind()? {
            Kind::Ack => check(reply).and(reply.term(asked)).map(|_| Verdict::Take),
            // Another server may have the lease.
            Kind::Nak => Ok(Verdict::UnlessBetter),
            _ => Ok(Verdict::PassOver),
        })?;
        let Some(reply) = reply else {
            return Ok(self.unanswered());
        };
        Ok(match (reply.kind(), reply.term(asked)) {
            (Ok(Kind::Ack), Ok(term)) if reply.address == address => {
                Outcome::Granted(reply.into(), term)
            }
            (Ok(Kind::Ack), _) => changed(&reply, address),
            _ => Outcome::Refused(format!(
                "the DHCP server {} refuses {address} ({:?})",
                reply.server(),
                reply.message()
            )),
        })
    }

    fn unanswered(&mut self) -> Outcome {
        Outcome::Unanswered(self.flaw.take().unwrap_or("no DHCP server answers".into()))
    }

    fn send(&self, message: &Message) -> Result<()> {
        let frame = message.frame(self.site.link.mac);
        let too_long = || {
            Code::INVALID_CONFIG.because("ipam.provide has more than a packet holds: shorten it")
        };
        Ok(self.socket.send(&frame.ok_or_else(too_long)?)?)
    }

    /// Sends a message, ever less often, until it has an answer.
    fn ask(
        &mut self,
        message: &Message,
        judge: impl Fn(&Reply) -> std::result::Result<Verdict, Flaw>,
    ) -> Result<Option<Reply>> {
        let (mut wait, mut fallback) = (FIRST_WAIT, None);
        while fallback.is_none() && Instant::now() < self.end {
            self.send(message)?;
            let resend = self.end.min(Instant::now() + wait);
            while let Some(left) = resend.checked_duration_since(Instant::now()) {
                if !(self.is_wanted)() || !self.site.is_still_there() {
                    return Ok(None);
                }
                let reply = self
                    .socket
                    .receive(left.min(GLANCE))?
                    .and_then(|frame| Reply::read(&frame));
                let Some(reply) = reply.filter(|reply| reply.transaction == self.transaction)
                else {
                    continue;
                };
                match judge(&reply) {
                    Ok(Verdict::Take) => return Ok(Some(reply)),
                    Ok(Verdict::UnlessBetter) => fallback = Some(reply),
                    Ok(Verdict::PassOver) => {}
                    Err(flaw) => {
                        self.flaw = Some(format!(
                            "the answer of the DHCP server {} {flaw}",
                            reply.sender
                        ))
                    }
                }
            }
            wait = (wait * 2)
                .min(self.flags.timeout)
                .min(self.flags.resend_max)
                .max(FIRST_WAIT);
        }
        Ok(fallback)
    }
}

enum Verdict {
    Take,
    /// It is taken if nothing else comes before the message is due again.
    UnlessBetter,
    PassOver,
}

fn changed(reply: &Reply, former: IpAddr) -> Outcome {
    Outcome::Refused(format!(
        "the DHCP server {} offers {} in place of {former}",
        reply.server(),
        reply.address
    ))
}
