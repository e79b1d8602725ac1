//! Reading many elements, from a kernel that drops the replies that a socket has no room for.

use std::collections::HashSet;

use holdfast_netfilter::*;
use kernel::netlink::{Request, Writer};
use nix::sys::socket::{setsockopt, sockopt};

use crate::support::*;

#[test]
fn each_of_many_ports_gets_its_own_answer_however_small_the_socket() {
    isolated(|netfilter| {
        let ports = Vec::from_iter((1000..1300).map(wildcard));
        let held = Vec::from_iter(ports.iter().copied().filter(|port| port.port % 3 == 0));
        let holder = Attachment::new("net/holder/eth0", 2, Backend::Nftables, &held);
        let rival = Attachment::new("net/rival/eth0", 3, Backend::Nftables, &ports);
        change(netfilter, |plan| holder.want(plan, &[]));

        for room in [100_000, 13_000, 1] {
            setsockopt(netfilter.socket().unwrap(), sockopt::RcvBuf, &room).unwrap();
            let conflicts = rival.conflicts(&mut netfilter.plan());
            let contested: HashSet<_> = conflicts.iter().map(|conflict| conflict.port).collect();
            assert_eq!(contested, holder.ports(), "in {room} bytes");
            holder.assert_holds(netfilter, &[], &format!("in {room} bytes"));
        }
    });
}

/// A request of nftables, about the table of that name or about nothing.
fn request(message: i32, table: Option<&str>) -> Request {
    const NFTA_TABLE_NAME: u16 = 1;
    let mut body = Writer::after(&[libc::NFPROTO_IPV4 as u8, 0, 0, 0]);
    if let Some(name) = table {
        body.text(NFTA_TABLE_NAME, name);
    }
    Request::written((libc::NFNL_SUBSYS_NFTABLES << 8 | message) as u16, 0, body)
}

#[test]
fn a_refusal_among_many_lookups_is_no_absence_and_leaves_no_reply_for_the_next() {
    isolated(|netfilter| {
        let socket = netfilter.socket().unwrap();
        let ask = |requests: Vec<Request>| socket.get_each(requests.into_iter(), |_| Some(()));
        let found = || request(libc::NFT_MSG_GETGEN, None);
        let absent = || request(libc::NFT_MSG_GETTABLE, Some("absent"));
        let refused = request(libc::NFT_MSG_GETTABLE, None);

        let error = ask(vec![found(), refused, found()]).unwrap_err();
        assert!(error.is(&[libc::EINVAL]), "{error}");

        assert_eq!(ask(vec![absent(), found()]).unwrap(), [None, Some(())]);
    });
}
