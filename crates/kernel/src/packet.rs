//! Frames to and from one link, whatever addresses, routes and rules it has.

use std::io::Read;
use std::time::Duration;

use socket2::{Domain, SockFilter, Socket, Type};

use crate::{During, Link, Result, sys};

pub struct PacketSocket(Socket);

impl PacketSocket {
    /// In the namespace that this thread is in. It receives the IPv4 datagrams for one UDP port, also where
    /// the link is a bridge's port.
    pub fn for_udp_port(link: &Link, port: u16) -> Result<Self> {
        let open = || {
            // With no protocol it gets nothing until it is bound, and so nothing that the filter would stop.
            let socket = Socket::new(Domain::PACKET, Type::RAW, None)?;
            socket.attach_filter(&udp_filter(port))?;
            sys::bind_to_link(&socket, link.index)?;
            Ok::<_, crate::Error>(Self(socket))
        };
        open().during(|| format!("open a packet socket on {:?}", link.name))
    }

    /// A link with no carrier drops the frame, as the wire might.
    pub fn send(&self, frame: &[u8]) -> Result<()> {
        self.0
            .send(frame)
            .or_done(&[libc::ENOBUFS])
            .during(|| "send a frame".into())
    }

    /// `None` if none comes in that time.
    pub fn receive(&self, wait: Duration) -> Result<Option<Vec<u8>>> {
        let mut frame = vec![0; usize::from(u16::MAX)];
        // Zero would mean for ever.
        let timed = self
            .0
            .set_read_timeout(Some(wait.max(Duration::from_millis(1))));
        let length = timed
            .and_then(|()| (&self.0).read(&mut frame))
            .unless(&[libc::EAGAIN, libc::EINTR]);
        let length = length.during(|| "receive a frame".into())?;
        frame.truncate(length.unwrap_or_default());
        Ok(length.map(|_| frame))
    }
}

fn udp_filter(port: u16) -> [SockFilter; 9] {
    use libc::{
        BPF_ABS, BPF_B, BPF_H, BPF_IND, BPF_JEQ, BPF_JMP, BPF_LD, BPF_LDX, BPF_MSH, BPF_RET,
    };
    const IP_HEADER: u32 = 14;
    let step = |code: u32, value| SockFilter::new(code as u16, 0, 0, value);
    let skip_unless = |value, steps| SockFilter::new((BPF_JMP | BPF_JEQ) as u16, 0, steps, value);
    [
        step(BPF_LD | BPF_H | BPF_ABS, IP_HEADER - 2),
        skip_unless(libc::ETH_P_IP as u32, 6),
        step(BPF_LD | BPF_B | BPF_ABS, IP_HEADER + 9),
        skip_unless(libc::IPPROTO_UDP as u32, 4),
        // The IP header's length, and then the destination port behind it.
        step(BPF_LDX | BPF_B | BPF_MSH, IP_HEADER),
        step(BPF_LD | BPF_H | BPF_IND, IP_HEADER + 2),
        skip_unless(port.into(), 1),
        step(BPF_RET, u32::MAX),
        step(BPF_RET, 0),
    ]
}
