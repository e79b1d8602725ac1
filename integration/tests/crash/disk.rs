//! A real filesystem under a host's `/var/lib`, whose power can be cut.

use std::fs::{self, File};
use std::io::Write;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use holdfast_integration::tools::{self, Tool};
use holdfast_integration::{Host, Missing, Node, SCRATCH, is_real_root, wait_until};
use nix::sys::stat::{major, minor};
use tempfile::NamedTempFile;

const MOUNT_POINT: &str = "/var/lib";
const LOOP_MAJOR: u64 = 7;
/// `EXT4_IOC_SHUTDOWN` and `XFS_IOC_GOINGDOWN`, which are the same request.
const SHUT_DOWN: libc::Ioctl = nix::request_code_read!(b'X', 125, size_of::<u32>());
/// Neither data nor the filesystem's own log is written out first.
const WITHOUT_FLUSHING: u32 = 2;

#[derive(Clone, Copy, Debug)]
pub enum Filesystem {
    Ext4,
    Xfs,
}

impl Filesystem {
    pub const ALL: [Self; 2] = [Self::Ext4, Self::Xfs];

    /// Whether this machine can make and mount one.
    pub fn probe(self) -> Result<(), Missing> {
        Disk::install(self, &mut Host::new()?).map(drop)
    }

    /// The tool, its command line, and the least size that it accepts.
    fn maker(self) -> Result<(Tool, &'static str, u64), Missing> {
        Ok(match self {
            Self::Ext4 => (tools::MKFS_EXT4.get()?, "mkfs.ext4 -q -b 4096", 16 << 20),
            Self::Xfs => (tools::MKFS_XFS.get()?, "mkfs.xfs -q", 300 << 20),
        })
    }
}

/// An image among the host's scratch files, so it goes when the host does.
pub struct Disk {
    image: PathBuf,
}

impl Disk {
    /// Reboots the host onto a new, empty filesystem.
    pub fn install(filesystem: Filesystem, host: &mut Host) -> Result<Self, Missing> {
        is_real_root()?;
        let (tool, mkfs, size) = filesystem.maker()?;
        host.add_tool(&tool);
        // The random name tells this image from those of other hosts.
        let image = host.enter(|| {
            NamedTempFile::with_prefix_in("disk-", SCRATCH)
                .unwrap()
                .keep()
        });
        let (file, image) = image.unwrap();
        file.set_len(size).unwrap();
        host.sh(&format!("exec {mkfs} {}", image.display()));

        let disk = Self { image };
        let mut mounted = Ok(());
        host.reboot_with(|node| mounted = disk.mount(node));
        mounted.map(|()| disk)
    }

    fn mount(&self, node: &Node) -> Result<(), Missing> {
        let image = self.image.display();
        let output = node.try_sh(&format!("exec mount -o loop {image} {MOUNT_POINT}"));
        let complaint = String::from_utf8_lossy(&output.stderr);
        let mounted = output.status.success().then_some(());
        mounted.ok_or_else(|| Missing::new("a loop mount", complaint.trim()))
    }

    /// Syncs an unrelated file. That commits the names of all files but not their contents,
    /// which is how a power cut comes to leave empty ones.
    pub fn commit_metadata(&self, host: &Host) {
        let synced = host.enter(|| {
            let mut file = File::create(format!("{MOUNT_POINT}/unrelated"))?;
            file.write_all(b"x")?;
            file.sync_all()
        });
        synced.unwrap();
    }

    /// Loses all that has not reached the device, and boots the host again.
    pub fn cut_power(&self, host: &mut Host) {
        let device = host.enter(|| self.shut_down());
        host.reboot_with(|node| {
            node.sh(&format!("exec umount --lazy {MOUNT_POINT}"));
            // Mounting it any sooner would bring back the stopped filesystem, cache and all.
            wait_until("the loop device to let go", || !self.is_behind(device));
            self.mount(node).unwrap();
        });
    }

    /// The request stops whichever filesystem the descriptor is on, even the machine's own.
    /// So that very descriptor is first shown to be on this image.
    #[allow(unsafe_code)]
    fn shut_down(&self) -> u64 {
        let root = File::open(MOUNT_POINT).unwrap();
        let device = root.metadata().unwrap().dev();
        assert!(self.is_behind(device), "{MOUNT_POINT} is not on our image");
        // SAFETY: the request reads one `u32` through the pointer, which outlives the call.
        let status = unsafe { libc::ioctl(root.as_raw_fd(), SHUT_DOWN, &WITHOUT_FLUSHING) };
        nix::errno::Errno::result(status).expect("shutting the filesystem down");
        device
    }

    fn is_behind(&self, device: u64) -> bool {
        let (major, minor) = (major(device), minor(device));
        let backing =
            fs::read_to_string(format!("/sys/dev/block/{major}:{minor}/loop/backing_file"));
        // The kernel gives the path as seen from another mount namespace, so only its end is ours.
        let is_ours =
            |path: String| PathBuf::from(path.trim()).file_name() == self.image.file_name();
        major == LOOP_MAJOR && backing.is_ok_and(is_ours)
    }
}
