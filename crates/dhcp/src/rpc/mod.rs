//! The calls between the plugin and the daemon: Go's `net/rpc`, over a Unix socket.

pub mod gob;

use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::net::IpAddr;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use cni::{Args, AttachmentId, CniResult, Code, Config, IpConfig, Result, Target};
use ipnetwork::IpNetwork;
use kernel::Route;
use nix::poll::{PollFd, PollFlags, poll};

use self::gob::{Decoder, Encoder, Value};

const WELCOME: &str = "HTTP/1.0 200 Connected to Go RPC\n";
/// Go passes over it.
const OUR_HEADER: &str = "Server: Holdfast\n";

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Method {
    Allocate,
    Release,
    /// Only ours has it.
    HandBack,
}

impl Method {
    const ALL: [Self; 3] = [Self::Allocate, Self::Release, Self::HandBack];

    fn name(self) -> &'static str {
        match self {
            Self::Allocate => "DHCP.Allocate",
            Self::Release => "DHCP.Release",
            Self::HandBack => "DHCP.HandBack",
        }
    }
}

struct Connection {
    stream: BufReader<UnixStream>,
    decoder: Decoder,
    encoder: Encoder,
}

impl Connection {
    fn new(stream: UnixStream, patience: Duration) -> io::Result<Self> {
        stream.set_read_timeout(Some(patience))?;
        stream.set_write_timeout(Some(patience))?;
        Ok(Self {
            stream: BufReader::new(stream),
            decoder: Decoder::default(),
            encoder: Encoder::default(),
        })
    }

    /// The HTTP that comes before the calls.
    fn read_head(&mut self) -> io::Result<String> {
        let lines = self.stream.by_ref().take(4096).lines();
        let head = lines.take_while(|line| !line.as_ref().is_ok_and(String::is_empty));
        head.map(|line| Ok(line? + "\n")).collect()
    }

    fn send(&mut self, header: &Value, body: &Value) -> io::Result<()> {
        let mut bytes = Vec::new();
        self.encoder.write(header, &mut bytes);
        self.encoder.write(body, &mut bytes);
        self.stream.get_mut().write_all(&bytes)
    }

    /// A header and its body.
    fn receive(&mut self) -> io::Result<(Value, Value)> {
        Ok((
            self.decoder.read(&mut self.stream)?,
            self.decoder.read(&mut self.stream)?,
        ))
    }
}

/// The daemon, as its caller sees it.
pub(crate) struct Daemon {
    connection: Connection,
    pub is_ours: bool,
    patience: Duration,
}

impl Daemon {
    /// `None` if none listens there.
    pub fn at(socket: &Path, patience: Duration) -> Result<Option<Self>> {
        let connect = || {
            let mut connection = Connection::new(UnixStream::connect(socket)?, patience)?;
            connection
                .stream
                .get_mut()
                .write_all(b"CONNECT /_goRPC_ HTTP/1.0\n\n")?;
            match connection.read_head()?.strip_prefix(WELCOME) {
                Some(headers) => Ok(Self {
                    connection,
                    is_ours: headers.contains(OUR_HEADER),
                    patience,
                }),
                None => Err(io::Error::other("something else answers")),
            }
        };
        match connect() {
            Err(error)
                if matches!(
                    error.kind(),
                    ErrorKind::NotFound | ErrorKind::ConnectionRefused
                ) =>
            {
                Ok(None)
            }
            other => other.map(Some).map_err(|error| {
                Code::TRY_AGAIN.because(format_args!(
                    "cannot reach the DHCP daemon at {socket:?}: {error}"
                ))
            }),
        }
    }

    /// `input` is the plugin's.
    pub fn call(&mut self, method: Method, target: &Target, input: &str) -> Result<CniResult> {
        let text = |text: &str| Value::Text(text.into());
        let header = Value::of([
            ("ServiceMethod", text(method.name())),
            ("Seq", Value::Uint(1)),
        ]);
        let arguments = Value::of([
            ("ContainerID", text(&target.id.container)),
            ("Netns", text(&target.sandbox)),
            ("IfName", text(&target.id.ifname)),
            ("Args", text(&target.args.0)),
            ("StdinData", Value::Bytes(input.into())),
        ]);
        let answer = self
            .connection
            .send(&header, &arguments)
            .and_then(|()| self.connection.receive());
        let (header, body) = answer.map_err(|error| match error.kind() {
            ErrorKind::WouldBlock => Code::TRY_AGAIN.because(format_args!(
                "the DHCP daemon has had no answer in {} s: see to the DHCP server, and to the way there",
                self.patience.as_secs()
            )),
            _ => Code::TRY_AGAIN.because(format_args!("the DHCP daemon has broken off: {error}")),
        })?;
        match header.get("Error").text().as_str() {
            "" => read_result(&body).ok_or_else(|| {
                Code::UNDECODABLE.because("the DHCP daemon's result has a bad address")
            }),
            error => Err(Code::OTHER.because(error)),
        }
    }
}

/// The daemon's end of a connection.
pub(crate) struct Server(Connection);

pub(crate) struct Request {
    pub method: Option<Method>,
    header: Value,
    arguments: Value,
}

impl Request {
    pub fn call(&self) -> Result<(Config, Target)> {
        let text = |name| self.arguments.get(name).text();
        let config = Config::parse(self.arguments.get("StdinData").bytes())?;
        let id = AttachmentId::new(&config.network, &text("ContainerID"), &text("IfName"));
        let id = id.ok_or_else(|| {
            Code::INVALID_ENVIRONMENT
                .because("the call has no valid container ID and interface name")
        })?;
        Ok((
            config,
            Target {
                id,
                sandbox: text("Netns"),
                args: Args(text("Args")),
            },
        ))
    }
}

impl Server {
    pub fn greet(stream: UnixStream) -> io::Result<Self> {
        let mut connection = Connection::new(stream, deadline::for_programs())?;
        // Another daemon only connects, to see whether this one runs.
        if !connection.read_head()?.is_empty() {
            connection
                .stream
                .get_mut()
                .write_all(format!("{WELCOME}{OUR_HEADER}\n").as_bytes())?;
        }
        Ok(Self(connection))
    }

    /// `None` once the caller has hung up.
    pub fn next_request(&mut self) -> io::Result<Option<Request>> {
        if self.0.stream.fill_buf()?.is_empty() {
            return Ok(None);
        }
        let (header, arguments) = self.0.receive()?;
        let name = header.get("ServiceMethod").text();
        Ok(Some(Request {
            method: Method::ALL.into_iter().find(|one| one.name() == name),
            header,
            arguments,
        }))
    }

    /// Whether the caller is still there.
    pub fn is_awaited(&self) -> bool {
        // With no event asked for, only a hang-up is reported.
        poll(
            &mut [PollFd::new(
                self.0.stream.get_ref().as_fd(),
                PollFlags::empty(),
            )],
            0_u8,
        ) != Ok(1)
    }

    pub fn answer(
        &mut self,
        request: &Request,
        outcome: Result<Option<CniResult>>,
    ) -> io::Result<()> {
        let header = Value::of([
            (
                "ServiceMethod",
                Value::Text(request.header.get("ServiceMethod").text()),
            ),
            (
                "Seq",
                Value::Uint(request.header.get("Seq").int().cast_unsigned()),
            ),
            (
                "Error",
                Value::Text(
                    outcome
                        .as_ref()
                        .err()
                        .map(ToString::to_string)
                        .unwrap_or_default(),
                ),
            ),
        ]);
        let body = outcome
            .ok()
            .flatten()
            .map_or(Value::of([]), |result| write_result(&result));
        self.0.send(&header, &body)
    }
}

fn write_address(address: Option<IpAddr>) -> Value {
    Value::Bytes(address.map(kernel::octets).unwrap_or_default())
}

fn write_network(network: IpNetwork) -> Value {
    Value::of([
        ("IP", write_address(Some(network.ip()))),
        ("Mask", write_address(Some(network.mask()))),
    ])
}

fn write_result(result: &CniResult) -> Value {
    let ip = |ip: &IpConfig| {
        Value::of([
            ("Address", write_network(ip.address)),
            ("Gateway", write_address(ip.gateway)),
        ])
    };
    let route = |route: &Route| {
        Value::of([
            ("Dst", write_network(route.destination)),
            ("GW", write_address(route.gateway)),
            (
                "Priority",
                Value::Int(route.priority.unwrap_or_default().into()),
            ),
            ("Scope", Value::Int(route.scope.unwrap_or_default().into())),
        ])
    };
    Value::of([
        ("IPs", Value::List(result.ips.iter().map(ip).collect())),
        (
            "Routes",
            Value::List(result.routes.iter().map(route).collect()),
        ),
    ])
}

/// Go often has an IPv4 address in sixteen bytes.
fn read_address(value: &Value) -> Option<IpAddr> {
    kernel::address_from(value.bytes()).map(|address| address.to_canonical())
}

fn read_network(value: &Value) -> Option<IpNetwork> {
    let mask = value.get("Mask").bytes().last_chunk::<4>()?;
    IpNetwork::with_netmask(read_address(value.get("IP"))?, (*mask).into()).ok()
}

pub fn read_result(value: &Value) -> Option<CniResult> {
    let ip = |ip: &Value| {
        Some(IpConfig {
            address: read_network(ip.get("Address"))?,
            gateway: read_address(ip.get("Gateway")),
            interface: None,
        })
    };
    let route = |route: &Value| {
        let number = |name| Some(route.get(name).int()).filter(|&number| number != 0);
        Some(Route {
            priority: number("Priority").and_then(|one| one.try_into().ok()),
            scope: number("Scope").and_then(|one| one.try_into().ok()),
            ..Route::to(
                read_network(route.get("Dst"))?,
                read_address(route.get("GW")),
            )
        })
    };
    Some(CniResult {
        ips: value
            .get("IPs")
            .items()
            .iter()
            .map(ip)
            .collect::<Option<_>>()?,
        routes: value
            .get("Routes")
            .items()
            .iter()
            .map(route)
            .collect::<Option<_>>()?,
        ..CniResult::default()
    })
}
