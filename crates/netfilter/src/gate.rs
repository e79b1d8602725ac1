//! A table inside a container that stops every packet on one interface, while that is being rebuilt.
//!
//! It outlasts the process that made it, so a rebuild that is killed lets nothing through.

use cni::Key;
use kernel::During;
use kernel::netlink::Socket;

use crate::Result;
use crate::nft::{Batch, Client, Field, Hook, Match, Position, Rule, Table, Verdict};

/// From router solicitation to neighbour advertisement. Without them no IPv6 address would become usable.
const NEIGHBOUR_DISCOVERY: [u8; 4] = [133, 134, 135, 136];

fn table_of(key: &Key) -> Table {
    Table::Inet(format!("holdfast_gate_{key}").leak())
}

/// A socket in this thread's namespace, and whether the gate is there. `None` without nf_tables.
fn look(table: Table) -> Result<Option<(Socket, bool)>> {
    match Socket::netfilter().unless(&[libc::EPROTONOSUPPORT])? {
        Some(socket) if Client::is_served_by(&socket)? => {
            let exists = Client(Some(&socket)).has_table(table)?;
            Ok(Some((socket, exists)))
        }
        _ => Ok(None),
    }
}

/// Acts on the namespace that this thread is in. The link need not exist yet.
pub fn close(key: &Key, link: &str) -> Result<()> {
    let table = table_of(key);
    let Some((socket, false)) = look(table)? else {
        return Ok(());
    };
    let mut batch = Batch::default();
    batch.add_table(table);
    // Outside connection tracking, so that no flow begins without the NAT that a plugin has yet to add.
    let (first, last) = (libc::NF_IP_PRI_RAW, libc::NF_IP_PRI_SELINUX_LAST);
    for (chain, hook, side) in [
        (
            "inbound",
            Hook::filter(libc::NF_INET_PRE_ROUTING, first),
            Field::InputName,
        ),
        (
            "outbound",
            Hook::filter(libc::NF_INET_POST_ROUTING, last),
            Field::OutputName,
        ),
    ] {
        batch.add_chain(table, chain, Some(hook));
        let discovery = NEIGHBOUR_DISCOVERY.map(|kind| {
            Rule::new("neighbour discovery")
                .when(Match::equal(Field::Protocol, &[libc::IPPROTO_ICMPV6 as u8]))
                .when(Match::equal(
                    Field::Transport {
                        offset: 0,
                        length: 1,
                    },
                    &[kind],
                ))
                .verdict(Verdict::Accept)
        });
        let rest = Rule::new("until it is rebuilt").when(Match::equal(side, link.as_bytes()));
        for rule in discovery.into_iter().chain([rest.verdict(Verdict::Drop)]) {
            batch.add_rule(table, chain, &rule, Position::Last);
        }
    }
    batch.commit(&socket).map(drop)
}

pub fn open(key: &Key) -> Result<()> {
    let table = table_of(key);
    let Some((socket, true)) = look(table)? else {
        return Ok(());
    };
    let mut batch = Batch::default();
    batch.delete_table(table);
    batch.commit(&socket).map(drop)
}
