//! What a DEL or a reclaim is to remove, and where that is.

use std::net::IpAddr;
use std::path::{Path, PathBuf};

use cni::CniResult;
use kernel::{Driver, Namespace};
use model::{Edit, LinkId, Part, Standalone};

use crate::Result;
use crate::attachment::finder::Adoption;
use crate::attachment::{Attachment, liveness};
use crate::error::despite_the_disk;
use crate::resources::interface::Wait;
use crate::resources::leases;

/// [`recover`](crate::recover) adds what a call says of an attachment that its record does not.
#[derive(Default)]
pub(crate) struct Remains {
    pub parts: Vec<Part>,
    /// What it is taken to have besides its record.
    pub presumed: Vec<Edit>,
    /// Further addresses that its rules may lead to.
    pub addresses: Vec<IpAddr>,
    pub lease_directories: Vec<PathBuf>,
    pub links: Adoption,
    /// Of its interface, if that is no veth.
    pub driver: Option<Driver>,
    /// `None` if it has gone, and all in it with it, or if nothing is to be done there.
    pub namespace: Option<Namespace>,
    /// Its path.
    pub sandbox: String,
    /// The result of its list.
    pub previous: Option<CniResult>,
    pub wait: Wait,
}

impl Remains {
    /// What the record has of `parts`, and any leases in `directory`. `sandbox` may lead nowhere.
    pub fn of(
        attachment: &Attachment,
        parts: &[Part],
        sandbox: &str,
        directory: Option<&Path>,
    ) -> Result<Self> {
        let record = &attachment.record;
        let mut remains = Self {
            parts: parts.into(),
            sandbox: sandbox.into(),
            driver: record.standalone().map(Standalone::driver),
            ..Self::default()
        };
        if parts.contains(&Part::Leases) {
            let recorded = record.leases().map(|leases| &*leases.directory);
            remains
                .lease_directories
                .extend(directory.map(PathBuf::from));
            if let Some(directory) = recorded.or(directory).filter(|_| !record.makes_interface()) {
                remains.addresses = despite_the_disk(leases::leased_in(attachment, directory))?;
            }
        }
        let is_inside = |edit: &Edit| {
            edit.part().is_an_adjustment()
                || matches!(
                    edit,
                    Edit::ExternalIpam(_) | Edit::Make(LinkId::Container, _)
                )
        };
        if record.edits_for(parts).any(is_inside) {
            remains.open_namespace(attachment)?;
        }
        Ok(remains)
    }

    pub fn open_namespace(&mut self, attachment: &Attachment) -> Result<()> {
        if self.namespace.is_none()
            && let Some((path, namespace)) =
                liveness::namespace_to_leave(attachment.host, &attachment.record, &self.sandbox)?
        {
            self.sandbox = path.into();
            self.namespace = Some(namespace);
        }
        Ok(())
    }
}
