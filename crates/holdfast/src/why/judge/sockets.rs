//! Who listens, in the container and on the host.

use std::net::SocketAddr;

use kernel::{Listener, Process};

use crate::why::report::{Failure, Judgement, Kind, Stage};
use crate::why::ways::Way;

/// Runtimes bind a published port themselves, only to keep others from it. nerdctl has `sleep` hold it.
const PLACEHOLDERS: [&str; 6] = ["conmon", "containerd", "crio", "kubelet", "podman", "sleep"];

pub fn in_words(listener: &Listener, holder: Option<&Process>) -> String {
    let who = holder.map_or("a socket".into(), |one| {
        format!("{} (pid {})", one.name, one.id)
    });
    format!("{who} on the host listens on {}", listener.address)
}

/// The container's socket that gets packets for `address`.
pub fn listener_at<'a>(
    way: &Way,
    all: &'a [Listener],
    address: SocketAddr,
) -> Judgement<&'a Listener> {
    let (port, protocol) = (address.port(), way.protocol());
    let on_port: Vec<_> = all
        .iter()
        .filter(|one| one.address.port() == port)
        .collect();
    if let Some(listener) = on_port.iter().find(|one| one.serves(address.ip())) {
        return Ok(listener);
    }
    let wildcard = SocketAddr::new(way.family().everything().ip(), port);
    let rebind = format!("have the application listen on {wildcard}");
    if let Some(first) = on_port.first()
        && on_port.iter().all(|one| one.address.ip().is_loopback())
    {
        let cause = format!(
            "the container listens only on {}, which nothing outside it can reach",
            first.address
        );
        return Err(Failure::new(Stage::Listener, Kind::LoopbackOnly, cause).fix(rebind + "."));
    }
    let mut others: Vec<_> = all.iter().map(|one| one.address).collect();
    others.sort_by_key(|other| (other.port() != port, *other));
    others.dedup();
    let fix = match others.is_empty() {
        true => format!("see whether the application has started: it has no {protocol} port open."),
        false => rebind + ", or publish the port that it does use.",
    };
    let cause = format!("nothing in the container listens on {address}/{protocol}");
    Err(Failure::new(Stage::Listener, Kind::NotListening, cause)
        .details(others.iter().map(|other| format!("it listens on {other}")))
        .fix(fix))
}

/// Whether the port takes clients away from a process on the host.
pub fn hides_nothing(way: &Way, on_host: &[(Listener, Option<Process>)]) -> Judgement {
    let is_hidden = |listener: &Listener| {
        let own = listener.address.ip();
        // Nothing redirects [::1].
        let is_covered = way.asked.is_unspecified()
            && way.family().has(own)
            && !(own.is_ipv6() && own.is_loopback());
        is_covered || listener.serves(way.asked)
    };
    let hidden = on_host.iter().find(|(listener, holder)| {
        is_hidden(listener)
            && holder
                .as_ref()
                .is_none_or(|one| !PLACEHOLDERS.contains(&&*one.name))
    });
    let Some((listener, holder)) = hidden else {
        return Ok(());
    };
    let who = in_words(listener, holder.as_ref());
    let cause = format!("{who}, and its clients get the container instead");
    Err(Failure::new(Stage::Port, Kind::HiddenProcess, cause)
        .fix("move one of the two to another port, or publish this one on a single hostIP."))
}
