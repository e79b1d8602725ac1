//! One contender's host, and the containers that come and go on it.

use std::io::ErrorKind;
use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::Result;
use holdfast_integration::daemons::Daemon;
use holdfast_integration::dhcp::Dnsmasq;
use holdfast_integration::{
    Attachment, Call, CniError, Container, HOST_V4, Host, Protocol, SERVED_PORT, Verb, wait_until,
};

use crate::contender::Contender;
use crate::list::List;
use crate::netavark;
use crate::runner::{self, Runner};

/// A guest's port is this plus its number.
const FIRST_PORT: u16 = 1024;

/// The time of each process of a chain, from its start to its exit.
pub type Laps = Vec<(String, Duration)>;

pub struct Stage {
    pub contender: Contender,
    list: List,
    pub host: Host,
    /// The name and port of each container that stays.
    pub residents: Vec<(String, u16)>,
    guests: u16,
    _dhcp: Option<Dhcp>,
}

pub type Dhcp = (Dnsmasq, Daemon);

/// Starts a server on the outside, and the host's daemon.
pub fn start_dhcp(host: &Host) -> Result<Dhcp> {
    let server = Dnsmasq::start(host, &["--dhcp-range=192.0.2.10,192.0.2.250,1h"])?;
    Ok((server, host.start_dhcp_daemon(&[])))
}

pub struct Guest {
    pub number: u16,
    pub ports: Range<u16>,
    pub attachment: Attachment,
    pub container: Container,
}

impl Stage {
    /// A host with one container, so that no sample makes or removes the bridge and shared rules.
    pub fn new(contender: Contender) -> Result<Self> {
        Self::with_residents(contender, 1)
    }

    pub fn with_residents(contender: Contender, count: u16) -> Result<Self> {
        Self::on(List::Nomad, contender, count)
    }

    pub fn on(list: List, contender: Contender, residents: u16) -> Result<Self> {
        let host = contender.host()?;
        // A closed UDP port must be refused every time.
        host.set_sysctl("ipv4/icmp_ratemask", "0");
        host.equip(&list.network(contender));
        let mut stage = Self {
            _dhcp: (list == List::Dhcp)
                .then(|| start_dhcp(&host))
                .transpose()?,
            contender,
            list,
            host,
            residents: Vec::new(),
            guests: 0,
        };
        for _ in 0..residents {
            // Only its mount is kept. Descriptors held here would slow the start of every process.
            let mut guest = stage.guest();
            stage.run(Verb::Add, &mut guest, runner::plainly)?;
            if contender != Contender::Netavark {
                stage.host.cache(&guest.attachment);
            }
            let resident = (guest.attachment.id, guest.ports.start);
            stage.residents.push(resident);
        }
        Ok(stage)
    }

    /// A new container that serves, wants a port of its own, and is not yet attached.
    pub fn guest(&mut self) -> Guest {
        let port = FIRST_PORT + self.guests;
        self.guest_with(port..port + 1)
    }

    pub fn guest_with(&mut self, ports: Range<u16>) -> Guest {
        let number = self.guests;
        self.guests += 1;
        let id = format!("guest{number}");
        let container = self.host.container(&id);
        container.serve(SERVED_PORT);
        let bare = Attachment::nomad_on(&self.list.network(self.contender), &id);
        let attachment = ports.clone().fold(bare, |a, p| a.port(p, SERVED_PORT));
        Guest {
            number,
            ports,
            attachment,
            container,
        }
    }

    pub fn run(&self, verb: Verb, guest: &mut Guest, mut run: impl Runner) -> Result<(), CniError> {
        if self.contender == Contender::Netavark {
            return netavark::run(&self.host, verb, guest, run);
        }
        let launch = |call: &Call| run(call, call.command());
        match verb {
            Verb::Add => self.host.add_with(&mut guest.attachment, launch).map(drop),
            Verb::Check => self.host.check_with(&guest.attachment, launch),
            Verb::Del => self.host.del_with(&guest.attachment, launch),
            _ => panic!("{} names no container", verb.name()),
        }
    }

    /// Times a verb, and then checks its effect.
    pub fn time(&self, verb: Verb, guest: &mut Guest) -> Result<Laps, CniError> {
        let mut laps = Laps::new();
        self.run(verb, guest, |call: &Call, command| {
            let start = Instant::now();
            let output = runner::plainly(call, command);
            let lap = start.elapsed();
            laps.push((call.plugin.clone(), lap));
            output
        })?;
        self.assert_effect(verb, guest);
        Ok(laps)
    }

    /// Asserts that the guest's first and last ports are closed after DEL, and open otherwise.
    /// A list without ports must give it an address that its neighbour reaches, and take its link again.
    pub fn assert_effect(&self, verb: Verb, guest: &Guest) {
        let neighbour = match self.list {
            List::Bridge => Some(&*self.host),
            List::Macvlan | List::HostDevice | List::Dhcp => Some(self.host.outside()),
            // No program has opened it, so it carries nothing.
            List::Tap => {
                return assert_eq!(guest.container.link("eth0").is_some(), verb != Verb::Del);
            }
            _ => None,
        };
        match (neighbour, verb) {
            (None, _) => {}
            (Some(_), Verb::Del) => return assert_eq!(guest.container.link("eth0"), None),
            (Some(neighbour), _) => {
                let address = guest.attachment.added().addresses()[0];
                neighbour.assert_reaches((address, SERVED_PORT), &guest.attachment.id);
                return;
            }
        }
        let mut ends = vec![guest.ports.start, guest.ports.end - 1];
        ends.dedup();
        for port in ends {
            match verb {
                Verb::Del => self.assert_closed(port),
                _ => self.assert_open(port, &guest.attachment.id),
            }
        }
    }

    pub fn assert_open(&self, port: u16, server: &str) {
        self.host.outside().assert_reaches((HOST_V4, port), server);
    }

    /// Silence would not do: a rule that was left behind leads to silence too.
    pub fn assert_closed(&self, port: u16) {
        for protocol in Protocol::BOTH {
            let what = format!("the host of {} to refuse port {port}", self.contender);
            wait_until(&what, || {
                let answer = self.host.outside().ask_briefly(protocol, (HOST_V4, port));
                answer.is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused)
            });
        }
    }
}
