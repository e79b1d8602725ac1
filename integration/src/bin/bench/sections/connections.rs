//! New TCP connections a second through a published port.

use std::io;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::time::{Duration, Instant};

use anyhow::Result;
use holdfast_integration::{HOST_V4, SERVED_PORT, Verb};
use socket2::{Domain, Socket, Type};

use crate::contender::Contender::Holdfast;
use crate::report::{Goal, Measured, Table};
use crate::samples::{Samples, figure, grouped};
use crate::stage::Stage;
use crate::{Run, runner};

/// A host, and a published port on it with a bare listener behind.
struct Service {
    stage: Stage,
    listener: TcpListener,
    address: SocketAddr,
}

pub fn measure(run: &mut Run) -> Result<()> {
    let counts = [1, run.options.containers];
    let services = [Service::among(counts[0])?, Service::among(counts[1])?];
    run.settle();
    let mut rates = <[Samples; 2]>::default();
    for round in 0..usize::from(run.share_of_rounds(4)) {
        for index in [round % 2, (round + 1) % 2] {
            rates[index].push(services[index].rate(run.options.connections)?);
        }
    }

    let samples = rates[0].len();
    let caption = format!("New connections a second through Holdfast: median of {samples}.");
    let mut table = Table::new(caption, &["Published ports", "Rate"]);
    for (count, rate) in counts.into_iter().zip(&rates) {
        table.row(grouped(count), [figure(rate.median())]);
    }
    run.report.table(table);
    let many = grouped(counts[1]);
    let work = format!("New connections with {many} ports published: rate against one");
    let ratio = Measured::Ratio(rates[1].median() / rates[0].median());
    run.report.target(work, ratio, Goal::AtLeast(0.9));
    Ok(())
}

impl Service {
    /// The last of `containers`, each of which publishes one port.
    fn among(containers: u16) -> Result<Self> {
        let mut stage = Stage::with_residents(Holdfast, containers - 1)?;
        let mut guest = stage.guest();
        stage.run(Verb::Add, &mut guest, runner::plainly)?;
        stage.assert_effect(Verb::Add, &guest);
        let address = (HOST_V4, guest.ports.start).into();
        let (name, path) = (guest.attachment.id.clone(), guest.container.path());
        // That frees the port of the usual server, whose thread would set the pace.
        drop(guest);
        let container = stage.host.node_at(&name, path)?;
        let bind = || TcpListener::bind((Ipv4Addr::UNSPECIFIED, SERVED_PORT));
        Ok(Self {
            listener: container.enter(bind)?,
            stage,
            address,
        })
    }

    /// One thread connects, accepts and resets, so the time is the kernel's alone.
    fn rate(&self, connections: u16) -> io::Result<f64> {
        self.stage.host.outside().enter(|| {
            let start = Instant::now();
            for _ in 0..connections {
                let client = Socket::new(Domain::IPV4, Type::STREAM, None)?;
                client.set_linger(Some(Duration::ZERO))?;
                client.connect(&self.address.into())?;
                let accepted = self.listener.accept()?;
                drop(client);
                drop(accepted);
            }
            Ok(f64::from(connections) / start.elapsed().as_secs_f64())
        })
    }
}
