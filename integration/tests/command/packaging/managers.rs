//! dpkg and rpm in a throwaway root, and a package of the reference's files for each.

use std::fs;
use std::sync::OnceLock;

use holdfast_integration::tools::{Package, RPM};
use holdfast_integration::*;

use super::bare_host;

/// The name under which Kubernetes' repositories have the reference plugins.
pub const THEIRS: &str = "kubernetes-cni";

#[derive(Clone, Copy)]
pub enum Manager {
    Dpkg,
    Rpm,
}

pub struct Root {
    pub host: Host,
    manager: Manager,
}

impl Root {
    /// Our package is built, and nothing is installed.
    pub fn new(manager: Manager) -> Result<Self, Missing> {
        match manager {
            Manager::Dpkg => Self::with(manager, &[]),
            Manager::Rpm => Self::with(manager, &[RPM]),
        }
    }

    pub fn with(manager: Manager, programs: &[Package]) -> Result<Self, Missing> {
        // Compressing takes seconds, so the first root builds for all.
        static BUILT: [OnceLock<Vec<u8>>; 2] = [OnceLock::new(), OnceLock::new()];
        let host = bare_host()?;
        host.detach_root(programs)?;
        let macros = format!("%_dbpath /var/lib/rpm\n%_install_script_path {BIN_DIR}:/sbin:/bin\n");
        host.write("/etc/rpm/macros", macros);
        let kind = match manager {
            Manager::Dpkg => "deb",
            Manager::Rpm => "rpm",
        };
        let package = BUILT[manager as usize].get_or_init(|| {
            host.make(&[kind]);
            host.sh(&format!("mv {DIST_DIR}/*.{kind} /run/package"));
            host.enter(|| fs::read("/run/package")).unwrap()
        });
        host.write(format!("{DIST_DIR}/holdfast.{kind}"), package);
        Ok(Self { host, manager })
    }

    pub fn install_ours(&self) -> String {
        self.install(&format!("{DIST_DIR}/holdfast"))
    }

    /// Installs or upgrades a package of the reference's files, which end in its `version`. A copy
    /// of them stays in `/run/theirs`.
    pub fn install_theirs(&self, version: u32) -> Result<(), Missing> {
        let reference = tools::reference_plugins()?;
        let names = product::PLUGINS.join(" ").replace("checkpoint", "");
        self.host.sh(&format!(
            "rm -rf /run/theirs /run/built; mkdir -p /run/theirs{PLUGIN_DIR} /run/built
             cd '{}'; cp {names} /run/theirs{PLUGIN_DIR}
             for file in /run/theirs{PLUGIN_DIR}/*; do echo {version} >> $file; done",
            reference.display()
        ));
        self.host.sh(&match self.manager {
            Manager::Dpkg => format!(
                "mkdir /run/theirs/DEBIAN
                 printf '%s\n' 'Package: {THEIRS}' 'Version: {version}' 'Architecture: all' \
                   'Maintainer: nobody' 'Description: plugins' > /run/theirs/DEBIAN/control
                 dpkg-deb -Znone --build /run/theirs /run/built"
            ),
            Manager::Rpm => format!(
                "printf '%s\n' 'Name: {THEIRS}' 'Version: {version}' 'Release: 1' 'Summary: plugins' \
                   'License: none' 'AutoReqProv: no' %description %install 'cp -a /run/theirs/. %buildroot' \
                   %files /opt/cni > /run/theirs.spec
                 rpmbuild -bb -D '_topdir /run/rpmbuild' -D '_rpmdir /run/built' -D '_binary_payload w.ufdio' \
                   -D '_build_name_fmt theirs.rpm' -D '__os_install_post :' -D '_build_id_links none' /run/theirs.spec"
            ),
        });
        self.install("/run/built/*");
        Ok(())
    }

    fn install(&self, files: &str) -> String {
        self.host.sh(&match self.manager {
            Manager::Dpkg => format!("dpkg --install {files}.deb 2>&1"),
            // This root has a shell, but no package that says so.
            Manager::Rpm => format!("rpm -U --replacepkgs --nodeps {files}.rpm 2>&1"),
        })
    }

    pub fn remove(&self, package: &str) -> String {
        self.host.sh(&match self.manager {
            Manager::Dpkg => format!("dpkg --remove {package} 2>&1"),
            Manager::Rpm => format!("rpm --erase {package} 2>&1"),
        })
    }

    #[track_caller]
    pub fn assert_plugins_are_ours(&self, plugins: &[&str]) {
        let (built, plugins) = (product::directory().display(), plugins.join(" "));
        self.host.sh(&format!(
            "for plugin in {plugins}; do cmp '{built}'/$plugin {PLUGIN_DIR}/$plugin >&2; done"
        ));
    }

    /// As if Holdfast had never been installed, and in the package manager's opinion too.
    #[track_caller]
    pub fn assert_plugins_are_theirs(&self) {
        let host = &self.host;
        host.sh(&format!("diff -r /run/theirs{PLUGIN_DIR} {PLUGIN_DIR} >&2"));
        let complaints = host.sh(&match self.manager {
            Manager::Dpkg => format!("dpkg --verify {THEIRS}; dpkg-divert --list"),
            Manager::Rpm => format!("rpm --verify {THEIRS} >&2"),
        });
        assert_eq!(complaints, "");
        host.sh("[ ! -L /usr/bin/holdfast -a ! -e /usr/libexec/holdfast ]");
    }
}
