//! Sources in a firewalld zone, over D-Bus.

use std::env;
use std::io::{self, BufRead, BufReader, Write};
use std::net::IpAddr;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use ipnetwork::IpNetwork;
use rustbus::RpcConn;
use rustbus::connection::Timeout;
use rustbus::connection::ll_conn::force_finish_on_error;
use rustbus::message_builder::{MarshalledMessage, MessageBuilder, MessageType};

use crate::{Error, Forwarding, Result};

const FIREWALLD: &str = "org.fedoraproject.FirewallD1";
const BUS: &str = "org.freedesktop.DBus";

fn bus_socket() -> PathBuf {
    let address = env::var("DBUS_SYSTEM_BUS_ADDRESS").unwrap_or_default();
    let path = address.split([';', ',']).next().unwrap_or_default();
    let path = path.strip_prefix("unix:path=").unwrap_or(path);
    if path.starts_with('/') {
        path
    } else {
        "/run/dbus/system_bus_socket"
    }
    .into()
}

/// Tries the bus's handshake, since the library waits for ever if the bus hangs up in it.
/// Returns false if nobody listens.
fn is_willing(socket: &Path) -> io::Result<bool> {
    let bus = match UnixStream::connect(socket) {
        Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => return Ok(false),
        other => other?,
    };
    let user = nix_for_rustbus::unistd::getuid().to_string();
    let user: String = user.bytes().map(|digit| format!("{digit:02x}")).collect();
    let mut answers = BufReader::new(&bus);
    for (request, consent) in [
        (format!("\0AUTH EXTERNAL {user}\r\n"), "OK"),
        ("NEGOTIATE_UNIX_FD\r\n".into(), "AGREE_UNIX_FD"),
    ] {
        let mut answer = String::new();
        (&bus).write_all(request.as_bytes())?;
        answers.read_line(&mut answer)?;
        if !answer.starts_with(consent) {
            let refusal = format!(
                "the system bus turned us away, with {:?}",
                answer.trim_end()
            );
            return Err(io::Error::other(refusal));
        }
    }
    Ok(true)
}

/// Makes one call on a connection of its own. `None` if there is no bus.
fn call(
    action: String,
    mut message: MarshalledMessage,
    arguments: &[&str],
) -> Result<Option<MarshalledMessage>> {
    let socket = bus_socket();
    if !socket.exists() {
        return Ok(None);
    }
    let arguments: Vec<String> = arguments.iter().map(|&argument| argument.into()).collect();
    // The library's own timeouts do not cover logging in.
    let exchange = deadline::within(deadline::for_programs(), move || {
        let failed = |error: &dyn std::fmt::Debug| io::Error::other(format!("D-Bus: {error:?}"));
        arguments
            .iter()
            .try_for_each(|argument| message.body.push_param(argument.as_str()))
            .map_err(|error| failed(&error))?;
        if !is_willing(&socket)? {
            return Ok(None);
        }
        let address = nix_for_rustbus::sys::socket::UnixAddr::new(&socket)?;
        let mut bus =
            RpcConn::connect_to_path(address, Timeout::Infinite).map_err(|error| failed(&error))?;
        let sent = bus
            .send_message(&mut message)
            .and_then(|sending| sending.write_all().map_err(force_finish_on_error));
        let reply = sent
            .and_then(|serial| bus.wait_response(serial, Timeout::Infinite))
            .map_err(|error| failed(&error))?;
        match reply.typ {
            MessageType::Error => Err(io::Error::other(
                reply
                    .body
                    .parser()
                    .get::<&str>()
                    .unwrap_or("refused")
                    .to_owned(),
            )),
            _ => Ok(Some(reply)),
        }
    });
    exchange.map_err(|cause| Error::Firewalld { action, cause })
}

fn is_yes(reply: Option<MarshalledMessage>) -> bool {
    reply.is_some_and(|reply| reply.body.parser().get::<bool>().is_ok_and(|answer| answer))
}

/// For choosing a back end. A bus that turns us away means no firewalld, as to the reference.
pub fn answers() -> Result<bool> {
    match is_running() {
        Err(error) if !error.timed_out() => Ok(false),
        answer => answer,
    }
}

fn is_running() -> Result<bool> {
    let message = MessageBuilder::new()
        .call("NameHasOwner")
        .with_interface(BUS)
        .on("/org/freedesktop/DBus")
        .at(BUS)
        .build();
    call("find a sign of life".into(), message, &[FIREWALLD]).map(is_yes)
}

/// An address as a source of a zone.
pub struct Source {
    pub zone: String,
    pub address: IpAddr,
}

impl Source {
    /// None unless `forwarding` is by a zone.
    pub fn all_of(forwarding: &Forwarding) -> impl Iterator<Item = Self> {
        forwarding.zone.iter().flat_map(|zone| {
            let source = |&address| Self {
                zone: zone.clone(),
                address,
            };
            forwarding.addresses.iter().map(source)
        })
    }

    fn call(&self, method: &str, verb: &str) -> Result<Option<MarshalledMessage>> {
        let message = MessageBuilder::new()
            .call(method)
            .with_interface(format!("{FIREWALLD}.zone"));
        let message = message
            .on("/org/fedoraproject/FirewallD1")
            .at(FIREWALLD)
            .build();
        let (zone, source) = (&self.zone, IpNetwork::from(self.address).to_string());
        call(
            format!("{verb} the source {source} of the zone {zone:?}"),
            message,
            &[zone, &source],
        )
    }

    pub fn exists(&self) -> Result<bool> {
        if !is_running()? {
            return Ok(false);
        }
        match self.call("querySource", "look up") {
            Err(Error::Firewalld { cause, .. })
                if cause.to_string().starts_with("INVALID_ZONE") =>
            {
                Ok(false)
            }
            reply => reply.map(is_yes),
        }
    }

    pub fn add(&self) -> Result<()> {
        // A call to a stopped firewalld could start it, and its rules with it.
        if !is_running()? {
            let cause = io::Error::other(
                "it is not running: start it, or set the firewall's backend to iptables",
            );
            return Err(Error::Firewalld {
                action: format!("admit {}", self.address),
                cause,
            });
        }
        self.call("addSource", "add").map(drop)
    }

    pub fn remove(&self) -> Result<()> {
        self.call("removeSource", "remove").map(drop)
    }
}
