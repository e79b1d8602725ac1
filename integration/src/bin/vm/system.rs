//! The guest's kernel, files and programs. The guest can neither fetch nor build any.

use std::env;
use std::ffi::OsString;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::Result;
use holdfast_integration::product;
use holdfast_integration::tools::{self, CrossToolchain, Package};

use crate::Kernel;

const ARM64_ROOT: Package = Package::debian_arm64(&[
    "linux-image-arm64",
    "busybox-static",
    "conntrack",
    "containernetworking-plugins",
    "coreutils",
    "dash",
    "grep",
    "iproute2",
    "iptables",
    "kmod",
    "mount",
    "netbase",
    "nftables",
    "procps",
    "sed",
    "strace",
    "util-linux",
]);

pub struct System {
    pub kernel: Kernel,
    /// The directory of this machine that is the guest's root.
    pub root: PathBuf,
    /// Directories outside that root, which the guest has at the same paths as this machine.
    pub shared: Vec<PathBuf>,
    /// A static one, as this machine finds it.
    pub busybox: PathBuf,
    pub ip: PathBuf,
    pub modprobe: Modprobe,
    pub environment: Vec<(&'static str, OsString)>,
}

/// How the guest loads its kernel's modules.
pub struct Modprobe {
    pub program: PathBuf,
    pub environment: Vec<(&'static str, OsString)>,
    /// Holds `lib/modules`.
    pub root: PathBuf,
}

impl System {
    /// This machine's own files and programs.
    pub fn native(scratch: &Path) -> Result<Self> {
        for package in [tools::IPTABLES, tools::NFT, tools::CONNTRACK] {
            package.get()?;
        }
        tools::last_release()?;
        let kernel = Kernel::amd64()?;
        let kmod = &kernel.kmod;
        let modprobe = Modprobe {
            program: scratch.join("modprobe"),
            environment: kmod.env().map(|(key, dirs)| (key, dirs.clone())).collect(),
            root: kernel.root.clone(),
        };
        // kmod acts on the name by which it is called.
        symlink(kmod.program("kmod"), &modprobe.program)?;
        Ok(Self {
            kernel,
            root: "/".into(),
            shared: Vec::new(),
            busybox: tools::BUSYBOX.get()?.program("busybox").into(),
            ip: tools::IPROUTE2.get()?.program("ip").into(),
            modprobe,
            environment: vec![
                ("PATH", env::join_paths(tools::search_path())?),
                ("HOLDFAST_BIN", product::directory().into()),
                ("HOLDFAST_REFERENCE", tools::reference_plugins()?.into()),
                ("HOLDFAST_TOOLS", tools::directory().into()),
            ],
        })
    }

    /// Debian's arm64 packages, with the checkout and a product that was built for them.
    pub fn arm64() -> Result<Self> {
        let product = match env::var_os("HOLDFAST_BIN") {
            Some(_) => product::directory().to_owned(),
            None => CrossToolchain::get()?.product()?,
        };
        let root = ARM64_ROOT.unpack()?;
        Ok(Self {
            kernel: Kernel::under(&root)?,
            busybox: root.join("bin/busybox"),
            root,
            shared: vec![tools::workspace().into(), product.clone()],
            ip: "ip".into(),
            modprobe: Modprobe {
                program: "/sbin/modprobe".into(),
                environment: Vec::new(),
                root: "/".into(),
            },
            environment: vec![
                ("PATH", "/usr/sbin:/usr/bin:/sbin:/bin".into()),
                ("HOLDFAST_BIN", product.into()),
                ("HOLDFAST_REFERENCE", "/usr/lib/cni".into()),
                // The checkout's own tools are for another processor.
                ("HOLDFAST_TOOLS", "/tmp/tools".into()),
            ],
        })
    }
}
