//! The addresses that workloads with `stickyBy` have given up, and would like again.
//!
//! Each workload has a file that lists its addresses, and each address one that says whose it was
//! and when. They are not synced: losing one costs only the preference.

use std::fs;
use std::net::IpAddr;
use std::path::PathBuf;

use model::{Leases, Stamp};

use crate::host::{clock, notes};
use crate::{Host, Result};

const OF_ADDRESS: &str = "address-";
const OF_WORKLOAD: &str = "workload-";

pub struct Preferences<'h> {
    host: &'h Host,
    directory: PathBuf,
}

impl<'h> Preferences<'h> {
    pub fn of(host: &'h Host, network: &str) -> Self {
        let directory = host.store.root().join("preferences").join(network);
        Self { host, directory }
    }

    /// Every network that has any.
    pub fn networks(host: &Host) -> Result<Vec<String>> {
        notes::list(&Preferences::of(host, "").directory)
    }

    /// Call before the leases are freed.
    pub fn remember(&self, leases: &Leases) -> Result<()> {
        let Some(sticky) = &leases.sticky else {
            return Ok(());
        };
        notes::make_directory(&self.directory)?;
        let note = notes::seal(&format!(
            "{sticky} {}",
            clock::to_words(clock::now(self.host)?)
        ));
        let mut list = String::new();
        for address in &leases.addresses {
            self.write(&format!("{OF_ADDRESS}{address}"), &note)?;
            list += &notes::seal(&address.to_string());
        }
        self.write(&format!("{OF_WORKLOAD}{sticky}"), &list)
    }

    /// A sweep would take a file that is half written for one that has expired.
    fn write(&self, name: &str, text: &str) -> Result<()> {
        let (draft, path) = (
            self.directory.join(format!("draft-{name}")),
            self.directory.join(name),
        );
        notes::write(&draft, text)?;
        Ok(fs::rename(draft, &path).map_err(journal::Error::on("write", &path))?)
    }

    /// The addresses that this workload was the last to give up.
    pub fn addresses_of(&self, sticky: &str) -> Result<Vec<IpAddr>> {
        let list = notes::read(&self.directory.join(format!("{OF_WORKLOAD}{sticky}")))?;
        let mut addresses = Vec::new();
        for address in notes::unseal(&list).filter_map(|line| line.parse().ok()) {
            if self
                .last_user(address)?
                .is_some_and(|(user, _)| user == sticky)
            {
                addresses.push(address);
            }
        }
        Ok(addresses)
    }

    /// The workload that gave an address up in the last week, and when.
    pub fn last_user(&self, address: IpAddr) -> Result<Option<(String, Stamp)>> {
        let note = notes::read(&self.directory.join(format!("{OF_ADDRESS}{address}")))?;
        let parse = |line: &str| {
            let (sticky, since) = line.split_once(' ')?;
            Some((sticky.to_owned(), clock::from_words(since)?))
        };
        match notes::unseal(&note).find_map(parse) {
            Some((sticky, since)) if clock::now(self.host)?.since(since) < Stamp::MEMORY => {
                Ok(Some((sticky, since)))
            }
            _ => Ok(None),
        }
    }

    pub fn forget_expired(&self) -> Result<()> {
        for name in notes::list(&self.directory)? {
            let address = name
                .strip_prefix(OF_ADDRESS)
                .and_then(|text| text.parse().ok());
            let is_kept = match (address, name.strip_prefix(OF_WORKLOAD)) {
                (Some(address), _) => self.last_user(address)?.is_some(),
                (None, Some(sticky)) => !self.addresses_of(sticky)?.is_empty(),
                (None, None) => true,
            };
            if !is_kept {
                notes::remove(&self.directory.join(name))?;
            }
        }
        Ok(())
    }
}
