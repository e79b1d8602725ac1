//! Who is in a network namespace, and finding one that no known path leads to.

use std::cell::OnceCell;
use std::collections::HashSet;
use std::fs;
use std::path::PathBuf;

use crate::namespace::identity;
use crate::{During, Error, Link, Namespace, Result, machine};

/// The path of `file` in each process's directory.
fn of_processes(file: &str) -> Result<impl Iterator<Item = PathBuf>> {
    let entries = fs::read_dir("/proc").during(|| "list /proc".into())?;
    let is_a_process = |entry: &fs::DirEntry| {
        entry
            .file_name()
            .to_str()
            .is_some_and(|name| name.parse::<u32>().is_ok())
    };
    Ok((entries.flatten().filter(is_a_process)).map(move |entry| entry.path().join(file)))
}

fn of_mounts() -> Result<Vec<PathBuf>> {
    const PATH: &str = "/proc/thread-self/mounts";
    let table = fs::read(PATH).during(|| format!("read {PATH}"))?;
    let mount_point = |line: &str| Some(line.strip_prefix("nsfs ")?.split(' ').next()?.into());
    Ok(String::from_utf8_lossy(&table)
        .lines()
        .filter_map(mount_point)
        .collect())
}

fn first_among(
    paths: impl Iterator<Item = PathBuf>,
    is_it: impl Fn(&Namespace) -> Result<bool>,
) -> Result<Option<Namespace>> {
    let mut seen = HashSet::new();
    for path in
        paths.filter(|path| identity(fs::metadata(path)).is_some_and(|one| seen.insert(one)))
    {
        let opened = Namespace::open(&path).unless(&[libc::EACCES, libc::EPERM])?;
        if let Some(namespace) = opened.flatten()
            && is_it(&namespace)?
        {
            return Ok(Some(namespace));
        }
    }
    Ok(None)
}

type Identity = (u64, u64);

/// The namespaces that have a process. It reads every process, once, when it is first asked.
#[derive(Default)]
pub struct Occupants(OnceCell<Option<HashSet<Identity>>>);

/// Each namespace has its own such file. Unlike `ns/net`, it needs no right to trace the process.
fn current() -> Option<Identity> {
    identity(fs::metadata("/proc/thread-self/net/dev"))
}

/// `None` if no container's process is in sight, and some may be out of it, as from a pod.
fn inhabited() -> Result<Option<HashSet<Identity>>> {
    let found = of_processes("net/dev")?.filter_map(|path| identity(fs::metadata(path)));
    let (found, home) = (HashSet::from_iter(found), current());
    let sees_containers = found.iter().any(|&one| Some(one) != home);
    Ok((sees_containers || machine::sees_every_process()).then_some(found))
}

impl Namespace {
    /// Looks among those that are mounted or have a process in sight. This opens them all.
    pub fn find(is_it: impl Fn(&Self) -> Result<bool>) -> Result<Option<Self>> {
        first_among(
            of_mounts()?.into_iter().chain(of_processes("ns/net")?),
            is_it,
        )
    }

    /// Looks also among those that a process merely holds open. This reads every descriptor in sight.
    pub fn find_held(is_it: impl Fn(&Self) -> Result<bool>) -> Result<Option<Self>> {
        if let Some(found) = Self::find(&is_it)? {
            return Ok(Some(found));
        }
        // Processes and descriptors come and go, so an error means only that this is not the one.
        let descriptors = of_processes("fd")?
            .flat_map(fs::read_dir)
            .flatten()
            .flatten();
        // One that was opened through a mount which has since gone reads as `/`.
        let may_be_one = |path: &PathBuf| {
            fs::read_link(path).is_ok_and(|target| {
                target.as_os_str() == "/" || target.to_string_lossy().starts_with("net:")
            })
        };
        first_among(
            descriptors.map(|entry| entry.path()).filter(may_be_one),
            is_it,
        )
    }

    /// Looks among those that have a process.
    pub fn find_inhabited(is_it: impl Fn(&Self) -> Result<bool>) -> Result<Option<Self>> {
        first_among(of_processes("ns/net")?, is_it)
    }

    /// False only if it has none, and we would see one.
    pub fn may_have_process(&self, occupants: &Occupants) -> Result<bool> {
        let inhabited = match occupants.0.get() {
            Some(known) => known,
            None => {
                let found = inhabited()?;
                occupants.0.get_or_init(|| found)
            }
        };
        let own = self.enter(|| Ok::<_, Error>(current()))?;
        Ok(inhabited
            .as_ref()
            .is_none_or(|all| own.is_none_or(|own| all.contains(&own))))
    }

    /// One of the tables under its `/proc/net`. Empty if the kernel has no such table.
    fn table(&self, name: &str) -> Result<String> {
        let read = || {
            let text = fs::read_to_string(format!("/proc/thread-self/net/{name}"));
            Ok::<_, Error>(text.unless(&[libc::ENOENT])?.unwrap_or_default())
        };
        (self.enter(read)).during(|| format!("read a network namespace's {name}"))
    }

    /// Whether it has a TCP or UDP socket, whoever holds that.
    pub fn has_socket(&self) -> Result<bool> {
        let counts = self.table("sockstat")? + &self.table("sockstat6")?;
        Ok(counts.lines().any(|line| {
            let (protocol, counts) = line.split_once(": inuse ").unwrap_or_default();
            ["TCP", "UDP", "TCP6", "UDP6"].contains(&protocol) && !counts.starts_with('0')
        }))
    }

    /// Whether a program takes a link's frames for itself, as gVisor does.
    pub fn has_packet_socket_on(&self, link: &Link) -> Result<bool> {
        const LINK_COLUMN: usize = 4;
        let index = link.index.to_string();
        let is_on_it = |line: &str| line.split_whitespace().nth(LINK_COLUMN) == Some(&index);
        Ok(self.table("packet")?.lines().any(is_on_it))
    }
}
