//! Reading many elements, from a kernel that drops the replies that a socket has no room for.

use std::collections::HashSet;

use holdfast_netfilter::*;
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
            let conflicts = rival.conflicts(&mut netfilter.plan().unwrap());
            let contested: HashSet<_> = conflicts.iter().map(|conflict| conflict.port).collect();
            assert_eq!(contested, holder.ports(), "in {room} bytes");
            holder.assert_holds(netfilter, &[], &format!("in {room} bytes"));
        }
    });
}
