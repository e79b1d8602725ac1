//! Other people's programs: from `PATH`, or else unpacked under `target/tools`.
//!
//! ```no_run
//! # use holdfast_integration::{need, tools};
//! # fn test() {
//! let nomad = need!(tools::NOMAD.get());
//! nomad.command("nomad").arg("version").status().unwrap();
//! # }
//! ```

mod apt;
mod cross;
mod release;
mod unpack;

use std::collections::BTreeMap;
use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::Missing;

pub use cross::CrossToolchain;
pub use release::{LAST_RELEASE, last_release};

pub const BUSYBOX: Package = Package::debian(&["busybox-static"], &["busybox"]).never_from_path();
pub const CNITOOL: Package = Package::conda(&["cni"], &["cnitool"]);
pub const CONNTRACK: Package = Package::debian(&["conntrack"], &["conntrack"]);
pub const CONSUL: Package = Package::conda(&["consul=1.7.3"], &["consul"]).never_from_path();
pub const CONTAINERD: Package = Package::debian(
    &["containerd", "runc"],
    &["containerd", "containerd-shim-runc-v2", "ctr", "runc"],
);
pub const DEBIAN_11_FIREWALL: Package = firewall_of("bullseye");
pub const DEBIAN_13_FIREWALL: Package = firewall_of("trixie");
pub const DNSMASQ: Package = Package::debian(&["dnsmasq-base"], &["dnsmasq"]);
pub const DOCKER: Package = Package::debian(&["docker.io"], &["dockerd", "docker", "docker-proxy"]);
pub const GRPCURL: Package = Package::conda(&["grpcurl"], &["grpcurl"]);
pub const IPROUTE2: Package = Package::debian(&["iproute2"], &["ip", "bridge", "tc"]);
pub const IPTABLES: Package = Package::debian(
    &["iptables"],
    &["xtables-nft-multi", "xtables-legacy-multi"],
);
pub const MKFS_EXT4: Package = Package::debian(&["e2fsprogs"], &["mkfs.ext4"]);
pub const MKFS_XFS: Package = Package::debian(&["xfsprogs"], &["mkfs.xfs"]);
pub const NETAVARK: Package = Package::conda(&["netavark"], &["netavark"]);
pub const NFT: Package = Package::debian(&["nftables"], &["nft"]);
pub const NOMAD: Package = Package::conda(&["nomad"], &["nomad"]);
/// It sends no CHECK and no `CNI_ARGS`.
pub const OLD_NOMAD: Package = Package::conda(&["nomad=1.5.6"], &["nomad"]).never_from_path();
const PATCHELF: Package = Package::debian(&["patchelf"], &["patchelf"]);
/// For [`Host::detach_root`](crate::Host::detach_root): it works only from its usual place.
pub const RPM: Package = Package::debian(&["rpm"], &[]);
pub const SYSCTL: Package = Package::debian(&["procps"], &["sysctl"]);
pub const STRACE: Package = Package::debian(&["strace"], &["strace"]);
pub const REFERENCE_PACKAGE: &str = "cni-plugins=1.3.0";
const REFERENCE: Package = Package::conda(&[REFERENCE_PACKAGE], &["portmap"]).never_from_path();

const fn firewall_of(suite: &'static str) -> Package {
    let programs = &["nft", "xtables-nft-multi", "xtables-legacy-multi"];
    Package::debian_suite(suite, &["nftables", "iptables"], programs)
}

/// Where packages keep their programs.
const PROGRAM_DIRS: [&str; 8] = [
    "bin",
    "sbin",
    "usr/bin",
    "usr/sbin",
    "lib/cni",
    "lib/podman",
    "libexec/podman",
    "usr/libexec",
];

/// The directory of the reference plugins: `HOLDFAST_REFERENCE`, or conda-forge's build.
pub fn reference_plugins() -> Result<PathBuf, Missing> {
    match env::var_os("HOLDFAST_REFERENCE") {
        Some(dir) => Path::new(&dir)
            .canonicalize()
            .map_err(|error| Missing::new("the directory in HOLDFAST_REFERENCE", error)),
        None => Ok(REFERENCE.unpack()?.join("lib/cni")),
    }
}

/// `target/tools`, or `HOLDFAST_TOOLS`.
pub fn directory() -> PathBuf {
    env::var_os("HOLDFAST_TOOLS").map_or_else(|| workspace().join("target/tools"), PathBuf::from)
}

/// The root of the checkout.
pub fn workspace() -> &'static Path {
    let member = Path::new(env!("CARGO_MANIFEST_DIR"));
    member.parent().unwrap_or(member)
}

/// This process's `PATH`, and the system directories that an ordinary user's lacks.
pub fn search_path() -> Vec<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    let system = ["/usr/sbin", "/sbin"].map(PathBuf::from);
    env::split_paths(&path).chain(system).collect()
}

#[derive(Clone, Copy, Debug)]
enum Source {
    Debian,
    /// Another release of Debian, by its code name.
    DebianSuite(&'static str),
    DebianArm64,
    CondaForge,
}

/// Some programs, and the packages that have them.
#[derive(Clone, Copy, Debug)]
pub struct Package {
    source: Source,
    names: &'static [&'static str],
    programs: &'static [&'static str],
    from_path: bool,
}

impl Package {
    /// Debian's packages `names`, with whatever dependencies this machine lacks.
    pub const fn debian(names: &'static [&'static str], programs: &'static [&'static str]) -> Self {
        Self {
            source: Source::Debian,
            names,
            programs,
            from_path: true,
        }
    }

    /// The packages `names` of another release of Debian. Their `programs` run on that release's own
    /// libraries.
    pub const fn debian_suite(
        suite: &'static str,
        names: &'static [&'static str],
        programs: &'static [&'static str],
    ) -> Self {
        Self {
            source: Source::DebianSuite(suite),
            ..Self::debian(names, programs).never_from_path()
        }
    }

    /// Debian 12's arm64 packages `names`, with all their dependencies: a guest's root.
    pub const fn debian_arm64(names: &'static [&'static str]) -> Self {
        Self {
            source: Source::DebianArm64,
            ..Self::debian(names, &[]).never_from_path()
        }
    }

    /// conda-forge's packages `names`, each with an optional `=version`.
    pub const fn conda(names: &'static [&'static str], programs: &'static [&'static str]) -> Self {
        Self {
            source: Source::CondaForge,
            ..Self::debian(names, programs)
        }
    }

    /// For when the build matters, and a namesake on `PATH` would not do.
    pub const fn never_from_path(mut self) -> Self {
        self.from_path = false;
        self
    }

    /// Finds the programs: all on `PATH`, or else all in the unpacked packages.
    pub fn get(&self) -> Result<Tool, Missing> {
        if self.from_path
            && let Ok(programs) = self.find_in(&search_path())
        {
            let env = Vec::new();
            return Ok(Tool { programs, env });
        }
        let root = self.unpack()?;
        Ok(Tool {
            programs: self.find_in(&PROGRAM_DIRS.map(|dir| root.join(dir)))?,
            env: match self.source {
                Source::Debian => debian_environment(&root),
                Source::DebianSuite(_) => {
                    // Its libraries would break this machine's programs.
                    let mut env = debian_environment(&root);
                    env.retain(|&(key, _)| key != "LD_LIBRARY_PATH");
                    env
                }
                Source::DebianArm64 | Source::CondaForge => Vec::new(),
            },
        })
    }

    /// Unpacks the packages, unless that has been done, and returns the root of their tree.
    pub fn unpack(&self) -> Result<PathBuf, Missing> {
        unpack::packages(self)
            .map_err(|error| Missing::new(self.names.join(" and "), format!("{error:#}")))
    }

    fn find_in(&self, dirs: &[PathBuf]) -> Result<BTreeMap<&'static str, PathBuf>, Missing> {
        let find = |&name: &&'static str| {
            let found = dirs.iter().map(|dir| dir.join(name)).find(|p| p.is_file());
            let missing = || Missing::new(name, format!("not in {}", self.names.join(" or ")));
            found.map(|path| (name, path)).ok_or_else(missing)
        };
        self.programs.iter().map(find).collect()
    }
}

/// The programs of a [`Package`], ready to run.
#[derive(Clone, Debug)]
pub struct Tool {
    programs: BTreeMap<&'static str, PathBuf>,
    env: Vec<(&'static str, OsString)>,
}

impl Tool {
    /// The path of one of the package's programs.
    pub fn program(&self, name: &str) -> &Path {
        let found = self.programs.get(name);
        found.unwrap_or_else(|| panic!("{name} is not among {:?}", self.programs.keys()))
    }

    /// Each program's name and path.
    pub fn programs(&self) -> impl Iterator<Item = (&'static str, &Path)> {
        self.programs.iter().map(|(name, path)| (*name, &**path))
    }

    /// The search paths that the programs need in their environment.
    pub fn env(&self) -> impl Iterator<Item = (&'static str, &OsString)> {
        self.env.iter().map(|(key, value)| (*key, value))
    }

    /// A command for one of the programs, with that environment.
    pub fn command(&self, name: &str) -> Command {
        let mut command = Command::new(self.program(name));
        command.envs(self.env());
        command
    }
}

fn debian_environment(root: &Path) -> Vec<(&'static str, OsString)> {
    let libraries = library_dirs(root);
    let extensions = libraries.each_ref().map(|dir| dir.join("xtables"));
    [
        ("LD_LIBRARY_PATH", libraries),
        ("XTABLES_LIBDIR", extensions),
    ]
    .into_iter()
    .filter_map(|(key, dirs)| {
        let list = env::join_paths(dirs.iter().filter(|dir| dir.is_dir())).ok()?;
        (!list.is_empty()).then_some((key, list))
    })
    .collect()
}

fn library_dirs(root: &Path) -> [PathBuf; 2] {
    let multiarch = format!("{}-linux-gnu", env::consts::ARCH);
    ["usr/lib", "lib"].map(|dir| root.join(dir).join(&multiarch))
}
