//! Giving a link its lease, for an ADD, a CHECK or a repair.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use cni::{CniResult, Code, Invocation, Result, Target};
use kernel::{LinkChange, Route, machine};
use model::{DhcpLease, DhcpState};

use crate::Keys;
use crate::client::{Client, Outcome, Wish};
use crate::keeper::Keeper;
use crate::site::Site;

/// How long a server has to object to a lease that has yet to expire.
const CONFIRMATION: Duration = Duration::from_secs(2);

/// A lease that no server has confirmed, on the IPv4 address that `result` gives the interface.
fn presumed(
    call: &Invocation,
    target: &Target,
    site: &Site,
    result: &CniResult,
) -> Result<(DhcpLease, bool)> {
    let ip = result
        .ips_of(&target.id.ifname)
        .find(|ip| ip.address.is_ipv4());
    let lease = DhcpLease {
        id: target.id.clone(),
        call: call.clone(),
        client: site.client(&target.sandbox)?,
        address: ip.map_or(kernel::Family::V4.everything(), |ip| ip.address),
        gateway: ip.and_then(|ip| ip.gateway),
        routes: result
            .routes
            .iter()
            .copied()
            .filter(|route| route.destination.is_ipv4())
            .collect(),
        term: None,
        is_lost: false,
        problem: None,
        routes_in_use: None,
        is_handed_back: false,
    };
    Ok((lease, ip.is_some()))
}

/// The reference's daemon takes a link down when its lease expires.
fn is_in_use(site: &Site, lease: &DhcpLease) -> Result<bool> {
    Ok(site.link.up
        && site
            .addresses()?
            .iter()
            .any(|one| one.network == lease.address))
}

impl Keeper {
    /// Renews the lease of a container that another daemon has served, if `result` is about the link that it has now.
    pub fn take_over(
        self: &Arc<Self>,
        call: &Invocation,
        target: &Target,
        result: &CniResult,
    ) -> Result<()> {
        let ifname = &target.id.ifname;
        let Some(site) = Site::named(&self.prefix, &target.sandbox, ifname)? else {
            return Ok(());
        };
        let (lease, _) = presumed(call, target, &site, result)?;
        let mac = result.inside(ifname).and_then(cni::Interface::ethernet);
        let is_kept = |other: &DhcpLease| {
            let (theirs, ours) = (&other.client, &lease.client);
            (&theirs.boot_id, theirs.cookie, &theirs.sandbox, theirs.link)
                == (&ours.boot_id, ours.cookie, &ours.sandbox, ours.link)
        };
        if mac.is_none_or(|mac| mac == site.link.mac)
            && is_in_use(&site, &lease)?
            && !self.any(is_kept)
        {
            cni::warn(format_args!(
                "taking over {} for {}",
                lease.address, lease.id
            ));
            self.keep(lease)?;
        }
        Ok(())
    }

    /// A `prevResult` that has the interface names the only address that will do: the runtime knows no other.
    pub fn allocate(
        self: &Arc<Self>,
        call: &Invocation,
        target: &Target,
        previous: Option<&CniResult>,
        is_wanted: &dyn Fn() -> bool,
    ) -> Result<CniResult> {
        let (ifname, known) = (&target.id.ifname, self.lease(&target.id.key()));
        let named = Site::named(&self.prefix, &target.sandbox, ifname)?;
        let own = known
            .as_ref()
            .map(|lease| Site::of(&self.prefix, lease))
            .transpose()?
            .flatten();
        // Its own link counts under any name, unless the container is now in another namespace.
        let own = own.filter(|own| {
            own.namespace
                .is_at(&self.prefix.join(target.sandbox.trim_start_matches('/')))
        });
        let is_on_own_link = own.is_some();
        let site = own.or(named).ok_or_else(|| {
            Code::OTHER.because(format_args!("the DHCP daemon finds no interface {ifname} in {:?}: if it runs in a container, check its -hostprefix", target.sandbox))
        })?;

        let previous = previous.filter(|previous| previous.inside(ifname).is_some());
        let (mut lease, is_named) = presumed(
            call,
            target,
            &site,
            previous.unwrap_or(&CniResult::default()),
        )?;
        let known = known.filter(|known| !is_named || known.address.ip() == lease.address.ip());
        let wish = match &known {
            _ if is_named => Wish::Only(lease.address.ip()),
            Some(known) => Wish::Rather(known.address.ip()),
            None => former_address(call, &site)?.map_or(Wish::Any, Wish::Rather),
        };
        let now = machine::uptime()?;
        let holds = known.as_ref().is_some_and(|known| {
            known.client.boot_id == lease.client.boot_id && known.state(now) != DhcpState::Lost
        });
        match known {
            Some(known) if is_on_own_link => {
                lease = DhcpLease {
                    call: call.clone(),
                    ..known
                }
            }
            Some(known) if is_named || holds => {
                lease.client.mac = if is_named {
                    known.client.mac
                } else {
                    lease.client.mac
                };
                lease = DhcpLease {
                    call: lease.call,
                    client: lease.client,
                    routes_in_use: None,
                    ..known
                };
            }
            _ => {}
        }
        let is_settled = if is_on_own_link {
            holds
        } else {
            is_named && is_in_use(&site, &lease)?
        };
        if !is_settled && !holds && call.config()?.get(cni::HURRIED).is_set() {
            let id = lease.id.clone();
            if !is_on_own_link {
                self.ask_in_background(lease, &site)?;
            }
            return Err(Code::TRY_AGAIN.because(format_args!(
                "{id} has no lease yet: the DHCP daemon keeps asking"
            )));
        }
        if !is_settled {
            let patience = match (holds, is_on_own_link) {
                (true, _) => CONFIRMATION,
                // Its own thread has been asking all along.
                (false, true) => self.flags.timeout,
                (false, false) => self.flags.resend_timeout,
            };
            self.acquire(&mut lease, &site, wish, patience, holds, is_wanted)?;
        }
        let result = lease.result();
        self.keep(lease).map(|()| result)
    }

    /// The lease's thread asks for it, as it does for any that has been lost.
    fn ask_in_background(self: &Arc<Self>, lease: DhcpLease, site: &Site) -> Result<()> {
        site.withdraw(&lease)?;
        site.namespace
            .route_socket()
            .change(&site.link, LinkChange::Up)?;
        self.keep(DhcpLease {
            is_lost: true,
            ..lease
        })
    }

    fn acquire(
        &self,
        lease: &mut DhcpLease,
        site: &Site,
        wish: Wish,
        patience: Duration,
        holds: bool,
        is_wanted: &dyn Fn() -> bool,
    ) -> Result<()> {
        let socket = site.namespace.route_socket();
        socket.change(&site.link, LinkChange::Up)?;
        let why =
            match Client::open(lease, site, &self.flags, patience, is_wanted)?.acquire(wish)? {
                Outcome::Granted(reply, term) => {
                    let address = reply.network().map_err(|flaw| Code::OTHER.because(flaw))?;
                    if address == lease.address {
                        site.reinstate(lease)?;
                    }
                    let priority = Keys::of(&lease.call)?.priority;
                    lease.address = address;
                    lease.gateway = reply.gateway().map(Into::into);
                    lease.routes = reply
                        .routes()
                        .into_iter()
                        .map(|route| Route { priority, ..route })
                        .collect();
                    lease.note_grant(term);
                    return site.maintain(lease);
                }
                Outcome::Unanswered(_) if holds => return Ok(()),
                Outcome::Unanswered(why) | Outcome::Refused(why) => why,
            };
        if !site.link.up {
            socket.change(&site.link, LinkChange::Down)?;
        }
        let remedy = match wish {
            Wish::Only(_) => "see to the server, or have the container attached anew",
            Wish::Any | Wish::Rather(_) => "see to the server, and to the way there",
        };
        Err(Code::OTHER.because(format_args!(
            "{} has no lease, since {why}: {remedy}",
            lease.id
        )))
    }
}

/// The one that the interface plugin asks for, or that the link has.
fn former_address(call: &Invocation, site: &Site) -> Result<Option<IpAddr>> {
    let asked = call.config()?.get("args").get("cni").get("ips").texts()?;
    let asked = asked
        .iter()
        .filter_map(|text| cni::json::parse_address(text.split('/').next()?));
    let present = site.addresses()?.into_iter().map(|one| one.network.ip());
    Ok(asked.chain(present).find(IpAddr::is_ipv4))
}
