//! What the guest runs, packed as its initramfs.

use std::env;
use std::ffi::{OsStr, OsString};
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use holdfast_integration::tools;

use crate::system::Modprobe;
use crate::{Suite, System, qemu, run};

/// The guest's last line, if all went well.
pub const PASSED: &str = "Every test passed in the guest.";

/// Emulation is slow, so a kill sweep tries one point in this many, unless told otherwise.
const EMULATED_STRIDE: &str = "30";

/// Enough to mount this machine's files. The kernel loads the rest from there as it needs them.
const EARLY_MODULES: [&str; 4] = ["virtio_pci", "9pnet_virtio", "9p", "overlay"];

pub fn initramfs(scratch: &Path, system: &System, suites: &[Suite]) -> Result<PathBuf> {
    let root = scratch.join("root");
    fs::create_dir_all(root.join("modules"))?;
    fs::copy(&system.busybox, root.join("busybox"))?;
    let modules = system.kernel.module_files(&EARLY_MODULES)?;
    for (order, file) in modules.iter().enumerate() {
        let name = file.file_name().unwrap_or_default().display();
        fs::copy(file, root.join(format!("modules/{order:02}-{name}")))?;
    }

    let autoload = scratch.join("autoload");
    write_script(&autoload, &autoload_script(&system.modprobe))?;
    let tests = scratch.join("tests");
    write_script(&tests, &tests_script(system, &autoload, suites))?;
    write_script(&root.join("init"), &init_script(system, &tests))?;

    let pack = r#""$0" find . | "$0" cpio -o -H newc > ../initramfs 2> /dev/null"#;
    let busybox = tools::BUSYBOX.get()?;
    run(busybox
        .command("busybox")
        .current_dir(root)
        .args(["sh", "-c", pack])
        .arg(busybox.program("busybox")))?;
    Ok(scratch.join("initramfs"))
}

fn init_script(system: &System, tests: &Path) -> String {
    let (share, root, tests) = (qemu::SHARE, quoted(&system.root), quoted(tests));
    let overlay = |dir| format!("overlay {0} {0}\n", quoted(dir));
    let shared: String = system.shared.iter().map(overlay).collect();
    format!(
        r#"#!/busybox sh
        set -e
        /busybox mkdir /bin /machine /changes
        /busybox --install -s /bin
        for module in /modules/*; do insmod $module; done
        mount -t 9p -o ro,trans=virtio,cache=loose,msize=512000 {share} /machine
        mount -t tmpfs tmpfs /changes
        overlay() {{
            changes=$(mktemp -d -p /changes)
            mkdir -p $changes/upper $changes/work "/new$2"
            mount -t overlay overlay "/new$2" \
                -o "lowerdir=/machine$1,upperdir=$changes/upper,workdir=$changes/work"
        }}
        overlay {root} /
        {shared}
        cd /new
        mkdir -p proc sys dev run tmp var/lib
        ln -sfn /run var/run
        mount -t proc proc proc
        mount -t sysfs sysfs sys
        mount -t devtmpfs dev dev
        exec switch_root /new {tests}"#
    )
}

fn autoload_script(modprobe: &Modprobe) -> String {
    let environment = exports(&modprobe.environment);
    let (program, root) = (quoted(&modprobe.program), quoted(&modprobe.root));
    format!("#!/bin/sh\n{environment}\nexec {program} --dirname {root} \"$@\"")
}

fn tests_script(system: &System, autoload: &Path, suites: &[Suite]) -> String {
    let environment = exports(&system.environment);
    let (autoload, ip) = (quoted(autoload), quoted(&system.ip));
    let runs = suites.iter().map(|suite| {
        let filters: Vec<_> = suite.filters.iter().map(quoted).collect();
        format!("suite {} {}\n", quoted(&suite.program), filters.join(" "))
    });
    let runs: String = runs.collect();
    let sweep = quoted(env::var_os("HOLDFAST_SWEEP").unwrap_or(EMULATED_STRIDE.into()));
    // The links prove that no test will settle for less here. A test that was renamed would
    // drop out of the selection unnoticed, if its filter were not looked for.
    format!(
        r#"#!/bin/sh -e
        {environment}
        export CI=true TERM=dumb HOLDFAST_SWEEP={sweep}
        echo {autoload} > /proc/sys/kernel/modprobe
        {autoload} --all br_netfilter tun veth
        {ip} link add filtering type bridge vlan_filtering 1
        {ip} link add stacked link filtering type ipvlan
        {ip} link add tagged link filtering type vlan id 1
        {ip} link add routing type vrf table 1
        {ip} link add idle type dummy
        suite() {{
            program=$1
            shift
            names=$("$program" --list)
            for filter; do
                case $names in
                    *"$filter"*) ;;
                    *) echo "no test of $program matches $filter"; failed=yes ;;
                esac
            done
            "$program" "$@" || failed=yes
        }}
        {runs}
        [ "$failed" ] || echo '{PASSED}'
        stty sane # waits until all is printed
        echo o > /proc/sysrq-trigger
        sleep 60"#
    )
}

fn exports(variables: &[(&str, OsString)]) -> String {
    let export = |(key, value): &(&str, OsString)| format!("export {key}={}\n", quoted(value));
    variables.iter().map(export).collect()
}

fn quoted(word: impl AsRef<OsStr>) -> String {
    let word = word.as_ref().to_string_lossy();
    format!("'{}'", word.replace('\'', r"'\''"))
}

fn write_script(path: &Path, script: &str) -> Result<()> {
    fs::write(path, script)?;
    Ok(fs::set_permissions(path, Permissions::from_mode(0o755))?)
}
