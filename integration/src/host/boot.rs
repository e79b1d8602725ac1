//! Starting and rebooting a host.

use std::fs::{self, File};
use std::io;
use std::net::IpAddr;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::sync::Once;

use nix::mount::{MntFlags, MsFlags, mount, umount2};
use tempfile::TempDir;

use super::programs::Programs;
use super::{HOST_V4, HOST_V6, Host, HostOptions, OUTSIDE_V4, OUTSIDE_V6, SCRATCH, VarLib};
use crate::namespace::{Namespaces, bind, mount_tmpfs};
use crate::{Missing, Node, tools};

const BOOT_ID: &str = "/proc/sys/kernel/random/boot_id";

/// One end of the link between the host and the outside.
struct End {
    mac: &'static str,
    link_local: &'static str,
    v4: IpAddr,
    v6: IpAddr,
}

const HOST: End = End {
    mac: "02:00:00:00:00:01",
    link_local: "fe80::1",
    v4: HOST_V4,
    v6: HOST_V6,
};

const OUTSIDE: End = End {
    mac: "02:00:00:00:00:02",
    link_local: "fe80::2",
    v4: OUTSIDE_V4,
    v6: OUTSIDE_V6,
};

impl Host {
    pub(super) fn start(options: HostOptions) -> Result<Self, Missing> {
        let programs = Programs::find(&options)?;
        let disk = matches!(options.var_lib, VarLib::Disk).then(|| {
            let target = tools::workspace().join("target");
            TempDir::with_prefix_in("host-", target).expect("a directory under target")
        });
        let backing = match &options.var_lib {
            VarLib::Directory(dir) => Some(dir.as_path()),
            _ => disk.as_ref().map(TempDir::path),
        };
        let namespaces = lasting_mounts(backing)
            .map_err(|error| Missing::new("root or unprivileged user namespaces", error))?;
        let outside = Node::new("outside", namespaces, Default::default());
        reset_inherited_sysctls(&outside);
        programs.install(&outside, &options);
        Ok(Self {
            node: boot(&outside),
            outside,
            options,
            outside_serves: Once::new(),
            _disk: disk,
        })
    }

    /// Drops every link, rule, container and file in `/run`, and changes the boot ID.
    /// `/var/lib`, [`SCRATCH`] and the outside survive.
    pub fn reboot(&mut self) {
        self.reboot_with(|_| ());
    }

    /// Reboots, and calls `while_off` in between. What that mounts or unmounts on the node
    /// that it is given, such as a disk image on `/var/lib`, holds for later boots.
    pub fn reboot_with(&mut self, while_off: impl FnOnce(&Node)) {
        self.outside.sh("exec ip link delete eth0");
        // Containers that the test still holds would keep the old boot's mounts busy.
        self.enter(|| while umount2("/var/lib", MntFlags::MNT_DETACH).is_ok() {});
        while_off(&self.outside);
        self.node = boot(&self.outside);
    }

    pub fn boot_id(&self) -> String {
        self.read(BOOT_ID).trim().to_owned()
    }
}

fn lasting_mounts(var_lib: Option<&Path>) -> io::Result<Namespaces> {
    let namespaces = Namespaces::create()?;
    namespaces.enter(|| {
        match var_lib {
            Some(dir) => bind(dir, "/var/lib")?,
            None => mount_tmpfs("/var/lib")?,
        }
        mount_tmpfs("/run")?;
        fs::create_dir(SCRATCH)
    })?;
    Ok(namespaces)
}

fn boot(outside: &Node) -> Node {
    let namespaces = outside.enter(Namespaces::create).expect("new namespaces");
    namespaces.enter(boot_mounts).expect("mounts for a boot");
    let host = Node::new("host", namespaces, outside.environment.clone());
    reset_inherited_sysctls(&host);
    connect(&host, outside);
    host
}

fn boot_mounts() -> io::Result<()> {
    let scratch = File::open(SCRATCH)?;
    mount_tmpfs("/run")?;
    fs::create_dir(SCRATCH)?;
    bind(format!("/proc/self/fd/{}", scratch.as_raw_fd()), SCRATCH)?;

    fs::write("/run/boot_id", fs::read("/proc/sys/kernel/random/uuid")?)?;
    bind("/run/boot_id", BOOT_ID)?;

    // Only the links are replaced, since runtimes need the cgroups under /sys. The kernel
    // refuses a user namespace a new sysfs if parts of the old one are masked.
    fs::create_dir("/run/sysfs")?;
    let sysfs = Some("sysfs");
    if mount(sysfs, "/run/sysfs", sysfs, MsFlags::empty(), None::<&str>).is_ok() {
        for dir in ["class/net", "devices/virtual/net"] {
            bind(format!("/run/sysfs/{dir}"), format!("/sys/{dir}"))?;
        }
        umount2("/run/sysfs", MntFlags::MNT_DETACH)?;
    }
    Ok(())
}

/// A new namespace copies the real machine's IPv4 settings.
pub(super) fn reset_inherited_sysctls(node: &Node) {
    node.enter(|| {
        for scope in ["all", "default"] {
            for name in ["forwarding", "route_localnet", "rp_filter"] {
                let path = format!("/proc/sys/net/ipv4/conf/{scope}/{name}");
                fs::write(path, "0").expect("resetting a sysctl");
            }
        }
    });
}

fn connect(host: &Node, outside: &Node) {
    // The kernel may put off a carrier change by a second when both ends have one index.
    let pair = format!(
        "link add eth0 index 2 address {} type veth peer name eth0 index 99 address {} netns {}
         link set eth0 addrgenmode none
         link set eth0 up",
        HOST.mac,
        OUTSIDE.mac,
        outside.network_path().display(),
    );
    ip_batch(host, &pair);
    let configuration = OUTSIDE.configuration(&HOST);
    ip_batch(
        outside,
        &format!("link set eth0 addrgenmode none\n{configuration}"),
    );
    ip_batch(host, &HOST.configuration(&OUTSIDE));
}

pub(super) fn ip_batch(node: &Node, commands: &str) {
    node.sh(&format!("exec ip -batch - <<END\n{commands}\nEND"));
}

impl End {
    /// Nothing is left to be discovered, so that the first packet of a test is never late.
    fn configuration(&self, peer: &End) -> String {
        let Self {
            link_local, v4, v6, ..
        } = self;
        let Self {
            mac,
            v4: peer_v4,
            v6: peer_v6,
            ..
        } = peer;
        format!(
            "link set lo up
             link set eth0 up
             link show eth0
             address add {v4}/24 dev eth0
             address add {v6}/64 dev eth0 nodad
             address add {link_local}/64 dev eth0 nodad
             neighbour add {peer_v4} lladdr {mac} dev eth0
             neighbour add {peer_v6} lladdr {mac} dev eth0
             route add default via {peer_v4}
             route add default via {peer_v6}"
        )
    }
}
