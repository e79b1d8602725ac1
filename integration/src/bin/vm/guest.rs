//! What the guest runs, packed as its initramfs.

use std::ffi::OsStr;
use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::{env, iter};

use anyhow::Result;
use holdfast_integration::{product, tools};

use crate::{Kernel, Suite, qemu, run};

/// The guest's last line, if all went well.
pub const PASSED: &str = "Every test passed in the guest.";

/// Enough to mount this machine's files. The kernel loads the rest from there as it needs them.
const EARLY_MODULES: [&str; 4] = ["virtio_pci", "9pnet_virtio", "9p", "overlay"];

pub fn initramfs(scratch: &Path, kernel: &Kernel, suites: &[Suite]) -> Result<PathBuf> {
    let busybox = tools::BUSYBOX.get()?;
    let root = scratch.join("root");
    fs::create_dir_all(root.join("modules"))?;
    fs::copy(busybox.program("busybox"), root.join("busybox"))?;
    for (order, file) in kernel.module_files(&EARLY_MODULES)?.iter().enumerate() {
        let name = file.file_name().unwrap_or_default().display();
        fs::copy(file, root.join(format!("modules/{order:02}-{name}")))?;
    }

    // kmod acts on the name by which it is called.
    let modprobe = scratch.join("modprobe");
    symlink(kernel.kmod.program("kmod"), &modprobe)?;
    let autoload = scratch.join("autoload");
    write_script(&autoload, &autoload_script(&modprobe, kernel))?;
    let tests = scratch.join("tests");
    write_script(&tests, &tests_script(&autoload, suites)?)?;
    write_script(&root.join("init"), &init_script(&tests))?;

    let pack = "./busybox find . | ./busybox cpio -o -H newc > ../initramfs 2> /dev/null";
    let mut shell = busybox.command("busybox");
    run(shell.current_dir(root).args(["sh", "-c", pack]))?;
    Ok(scratch.join("initramfs"))
}

fn init_script(tests: &Path) -> String {
    let (share, tests) = (qemu::SHARE, quoted(tests));
    format!(
        "#!/busybox sh
        set -e
        /busybox mkdir /bin /machine /changes /new
        /busybox --install -s /bin
        for module in /modules/*; do insmod $module; done
        mount -t 9p -o ro,trans=virtio,cache=loose,msize=512000 {share} /machine
        mount -t tmpfs tmpfs /changes
        mkdir /changes/upper /changes/work
        mount -t overlay -o lowerdir=/machine,upperdir=/changes/upper,workdir=/changes/work root /new
        mount -t proc proc /new/proc
        mount -t sysfs sysfs /new/sys
        mount -t devtmpfs dev /new/dev
        exec switch_root /new {tests}"
    )
}

fn autoload_script(modprobe: &Path, kernel: &Kernel) -> String {
    let environment = exports(kernel.kmod.env());
    let (modprobe, root) = (quoted(modprobe), quoted(&kernel.root));
    format!("#!/bin/sh\n{environment}\nexec {modprobe} --dirname {root} \"$@\"")
}

fn tests_script(autoload: &Path, suites: &[Suite]) -> Result<String> {
    // The guest can neither fetch nor build.
    let ip = quoted(tools::IPROUTE2.get()?.program("ip"));
    for package in [
        tools::IPTABLES,
        tools::NFT,
        tools::CONNTRACK,
        tools::BUSYBOX,
    ] {
        package.get()?;
    }
    tools::Release::FIRST.binaries()?;
    let environment = exports([
        ("CI", "true".into()),
        ("PATH", env::join_paths(tools::search_path())?),
        ("HOLDFAST_BIN", product::directory().into()),
        ("HOLDFAST_REFERENCE", tools::reference_plugins()?.into()),
        ("HOLDFAST_TOOLS", tools::directory().into()),
    ]);
    let runs = suites.iter().map(|suite| {
        let words = iter::once(quoted(&suite.program)).chain(suite.filters.iter().map(quoted));
        format!("{} || failed=yes\n", words.collect::<Vec<_>>().join(" "))
    });
    let (autoload, runs) = (quoted(autoload), runs.collect::<String>());
    // The links prove that no test will settle for less here.
    Ok(format!(
        "#!/bin/sh -e
        {environment}
        export TERM=dumb
        echo {autoload} > /proc/sys/kernel/modprobe
        {autoload} --all br_netfilter tun veth
        {ip} link add filtering type bridge vlan_filtering 1
        {ip} link add stacked link filtering type ipvlan
        {ip} link add tagged link filtering type vlan id 1
        {ip} link add routing type vrf table 1
        {ip} link add idle type dummy
        {runs}
        [ \"$failed\" ] || echo '{PASSED}'
        stty sane # waits until all is printed
        echo o > /proc/sysrq-trigger
        sleep 60"
    ))
}

fn exports<'a>(variables: impl IntoIterator<Item = (&'a str, impl AsRef<OsStr>)>) -> String {
    let export = |(key, value)| format!("export {key}={}\n", quoted(value));
    variables.into_iter().map(export).collect()
}

fn quoted(word: impl AsRef<OsStr>) -> String {
    let word = word.as_ref().to_string_lossy();
    format!("'{}'", word.replace('\'', r"'\''"))
}

fn write_script(path: &Path, script: &str) -> Result<()> {
    fs::write(path, script)?;
    Ok(fs::set_permissions(path, Permissions::from_mode(0o755))?)
}
