//! The journal of a DHCP lease. It is apart from its attachment's, whose lock ADD holds while the daemon works.

use std::net::{IpAddr, Ipv4Addr};

use ipnetwork::IpNetwork;
use journal::{Error, Journal, Result};
use kernel::Mac;

use crate::common::{AttachmentId, Invocation};
use crate::convert::Convert;
use crate::edits::LinkRoute;

const MEMBER: &str = "lease";

pub fn read_lease(journal: &Journal) -> Result<Option<model::DhcpLease>> {
    let lease = crate::take::<Option<Lease>>(&mut journal.members().clone(), MEMBER);
    lease
        .map(Convert::convert)
        .map_err(|error| Error::NewerFormat {
            path: journal.path().into(),
            why: error.to_string(),
        })
}

/// It then survives a power cut.
pub fn write_lease(journal: &mut Journal, lease: &model::DhcpLease) -> Result<()> {
    let written = serde_json::value::to_raw_value::<Lease>(&lease.clone().convert());
    let written =
        written.map_err(|error| Error::on("write the journal", journal.path())(error.into()))?;
    let mut members = journal.members().clone();
    members.insert(MEMBER.into(), written);
    journal.write(members)?;
    if journal.has_uncommitted() {
        journal.commit()
    } else {
        Ok(())
    }
}

disk_struct!(Lease = model::DhcpLease {
    id: AttachmentId,
    call: Invocation,
    client: Client,
    address: IpNetwork,
    gateway: Option<IpAddr>,
    routes: Vec<LinkRoute>,
    term: Option<Term>,
    is_lost: bool,
    problem: Option<String>,
    routes_in_use: Option<Vec<LinkRoute>>,
    is_handed_back: bool,
});

disk_struct!(Client = model::DhcpClient {
    boot_id: String,
    sandbox: String,
    cookie: Option<u64>,
    link: u32,
    mac: Mac,
});

disk_struct!(
    Term = model::Term {
        server: Ipv4Addr,
        next_hop: Mac,
        renews: u64,
        rebinds: u64,
        expires: u64,
        granted_unix_seconds: u64,
    }
);
