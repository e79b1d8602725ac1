//! Making a throwaway host's root writable, and building and installing our packages there.

use std::env;

use crate::tools::{Package, workspace};
use crate::{CNI_PATH, Host, Missing, SCRATCH, is_real_root, product};

/// Where runtimes look for plugins, and the installer puts them.
pub const PLUGIN_DIR: &str = "/opt/cni/bin";
/// Where [`Host::make`] has the packages put.
pub const DIST_DIR: &str = "/run/host/dist";

impl Host {
    /// Lets this boot write in `/etc`. The real one is only the lower layer.
    pub fn detach_etc(&self) {
        self.sh("mkdir /run/etc /run/etc.work
             mount -t overlay -o lowerdir=/etc,upperdir=/run/etc,workdir=/run/etc.work etc /etc");
    }

    /// Lets this boot write wherever a package manager does, with no effect on the real machine.
    /// No package is known to be installed, but the `programs` are there in their usual places.
    pub fn detach_root(&self, programs: &[Package]) -> Result<(), Missing> {
        is_real_root()?;
        self.sh(&format!(
            r#"for dir in etc opt usr; do
                 mkdir -p /run/root/$dir /run/root/$dir.work
                 mount -t overlay -o lowerdir=/$dir,upperdir=/run/root/$dir,workdir=/run/root/$dir.work overlay /$dir
               done
               [ -L /bin -a -L /lib -a -L /sbin ]
               for dir in /var/cache /var/log /var/tmp; do mount -t tmpfs tmpfs $dir; done
               rm -rf /opt/cni /etc/dpkg/dpkg.cfg.d/* /usr/sbin/policy-rc.d
               mkdir -p /var/lib/dpkg/info /var/lib/dpkg/updates
               touch /var/lib/dpkg/status
               for plugin in {}; do ln -sf {PLUGIN_DIR}/$plugin {CNI_PATH}; done"#,
            product::PLUGINS.join(" ")
        ));
        for package in programs {
            self.sh(&format!(
                r#"cd '{}'
                   copy() {{ [ ! -d $1 ] || tar -C $1 -c --exclude=./share/doc . | tar -C $2 -x --keep-directory-symlink; }}
                   copy usr /usr; copy etc /etc; copy bin /usr/bin; copy sbin /usr/sbin; copy lib /usr/lib"#,
                package.unpack()?.display()
            ));
        }
        self.sh("exec ldconfig");
        Ok(())
    }

    /// Runs the project's Makefile on the product under test.
    #[track_caller]
    pub fn make(&self, arguments: &[&str]) {
        let built = product::directory().display();
        let output = self
            .command("make")
            .envs(env::var_os("HOME").map(|home| ("HOME", home)))
            .env("TMPDIR", SCRATCH)
            .arg("--directory")
            .arg(workspace())
            .args(["--assume-old=build", &format!("DIST={DIST_DIR}")])
            .args([
                format!("BUILT={built}"),
                format!("HOLDFAST={built}/holdfast"),
            ])
            .args(arguments)
            .output()
            .expect("running make");
        let complaint = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success(), "make {arguments:?}: {complaint}");
    }
}
