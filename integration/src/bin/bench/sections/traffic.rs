//! What a container's packets cost: new TCP connections a second each way, and throughput.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use holdfast_integration::{HOST_V4, Node, OUTSIDE_V4, SERVED_PORT, Verb};
use socket2::{Domain, Socket, Type};

use crate::contender::Contender;
use crate::report::{Goal, Measured, Table};
use crate::samples::{Samples, figure, grouped};
use crate::stage::Stage;
use crate::{Run, runner};

const WORKS: [&str; 3] = ["Connections in", "Connections out", "Throughput"];
/// One sample of throughput sends this many blocks.
const BLOCKS: usize = 2000;
const BLOCK: usize = 128 << 10;

/// A host's last container, which publishes a port. It and the outside each have a bare listener.
struct Service {
    stage: Stage,
    container: Node,
    inside: TcpListener,
    outside: TcpListener,
    published: SocketAddr,
}

pub fn measure(run: &mut Run) -> Result<()> {
    let mut contenders = run.ours_and_references();
    contenders.truncate(2);
    let rounds = usize::from(run.share_of_rounds(4));
    let caption = format!("New connections a second, and Gbit/s in: median of {rounds}.");
    let mut table = Table::new(caption, &[&[""], &WORKS[..]].concat());
    for containers in [1, run.options.crowded_peers, run.options.containers] {
        let among = format!("among {}", grouped(containers));
        let services = contenders
            .iter()
            .map(|&one| Service::among(one, containers));
        let services = services.collect::<Result<Vec<_>>>()?;
        run.settle();
        let mut rates = vec![<[Samples; 3]>::default(); services.len()];
        for round in 0..rounds {
            for index in (0..services.len()).map(|turn| (round + turn) % services.len()) {
                let sample = services[index].sample(run.options.connections)?;
                for (rates, rate) in rates[index].iter_mut().zip(sample) {
                    rates.push(rate);
                }
            }
        }

        let medians = Vec::from_iter(rates.iter().map(|all| all.each_ref().map(Samples::median)));
        for (contender, medians) in contenders.iter().zip(&medians) {
            table.row(format!("{contender} {among}"), medians.map(figure));
        }
        if let [ours, theirs] = medians[..] {
            for ((work, ours), theirs) in WORKS.iter().zip(ours).zip(theirs) {
                let work = format!("{work} {among}: rate against {}", contenders[1]);
                let ratio = Measured::Ratio(ours / theirs);
                run.report.target(work, ratio, Goal::AtLeast(1.0));
            }
        }
    }
    run.report.table(table);
    Ok(())
}

impl Service {
    fn among(contender: Contender, containers: u16) -> Result<Self> {
        let mut stage = Stage::with_residents(contender, containers - 1)?;
        let mut guest = stage.guest();
        stage.run(Verb::Add, &mut guest, runner::plainly)?;
        stage.assert_effect(Verb::Add, &guest);
        let published = (HOST_V4, guest.ports.start).into();
        let (name, path) = (guest.attachment.id.clone(), guest.container.path());
        // That frees the port of the usual server, whose thread would set the pace.
        drop(guest);
        let container = stage.host.node_at(&name, path)?;
        let bind = || TcpListener::bind((Ipv4Addr::UNSPECIFIED, SERVED_PORT));
        Ok(Self {
            inside: container.enter(bind)?,
            outside: stage.host.outside().enter(bind)?,
            container,
            stage,
            published,
        })
    }

    /// In the order of [`WORKS`].
    fn sample(&self, connections: u16) -> io::Result<[f64; 3]> {
        let (outside, far) = (self.stage.host.outside(), (OUTSIDE_V4, SERVED_PORT).into());
        Ok([
            outside.enter(|| connection_rate(self.published, &self.inside, connections))?,
            (self.container).enter(|| connection_rate(far, &self.outside, connections))?,
            outside.enter(|| throughput(self.published, &self.inside))?,
        ])
    }
}

/// One thread connects, accepts and resets, so the time is the kernel's alone.
fn connection_rate(to: SocketAddr, listener: &TcpListener, connections: u16) -> io::Result<f64> {
    let start = Instant::now();
    for _ in 0..connections {
        let client = Socket::new(Domain::IPV4, Type::STREAM, None)?;
        client.set_linger(Some(Duration::ZERO))?;
        client.connect(&to.into())?;
        let accepted = listener.accept()?;
        drop(client);
        drop(accepted);
    }
    Ok(f64::from(connections) / start.elapsed().as_secs_f64())
}

/// Of one connection, in Gbit/s.
fn throughput(to: SocketAddr, listener: &TcpListener) -> io::Result<f64> {
    let mut client = TcpStream::connect(to)?;
    let (mut accepted, _) = listener.accept()?;
    let (sent, mut received) = (vec![0; BLOCK], vec![0; BLOCK]);
    let start = Instant::now();
    thread::scope(|scope| {
        let sender = scope.spawn(move || (0..BLOCKS).try_for_each(|_| client.write_all(&sent)));
        (0..BLOCKS).try_for_each(|_| accepted.read_exact(&mut received))?;
        sender.join().expect("the sender does not panic")
    })?;
    Ok((BLOCKS * BLOCK * 8) as f64 / 1e9 / start.elapsed().as_secs_f64())
}
