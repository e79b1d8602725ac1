//! The packages and their services, under real systemd.

use anyhow::ensure;
use holdfast_integration::tools::{Package, RPM};
use holdfast_integration::*;

use crate::rig::eventually;
use crate::rig::system::System;

const SYSTEMD: Package = Package::debian(&["systemd", "libsystemd-shared"], &[]);
const UNIT: &str = "holdfast-watch.service";

/// It finds no unit but ours and an empty target, so nothing sets the machine up. On version 1
/// it would make the machine's own `/sys/fs/cgroup` read-only, so it is given version 2.
const BOOT: &str = "\
mkdir -p /run/units
printf '[Unit]\n' > /run/units/sysinit.target
for unit in watch.service dhcp.service dhcp.socket; do ln -s /usr/lib/systemd/system/holdfast-$unit /run/units; done
mount -t tmpfs tmpfs /tmp
mount -t tmpfs tmpfs /dev
for device in null,3 zero,5 urandom,9; do mknod -m 666 /dev/${device%,*} c 1 ${device#*,}; done
mount -o remount,bind,ro /sys
mount -t cgroup2 cgroup2 /sys/fs/cgroup
for dir in /proc/sys/fs /proc/sys/kernel /proc/sys/vm; do mount -o bind,ro $dir $dir; done
mount -o bind /run/system/boot_id /proc/sys/kernel/random/boot_id
mount -t tmpfs tmpfs /usr/lib/systemd/system-generators
export container=test SYSTEMD_UNIT_PATH=/run/units SYSTEMD_LOG_TARGET=console
exec setpriv --bounding-set -sys_module,-sys_time,-sys_boot /usr/lib/systemd/systemd --unit=sysinit.target";

fn the_service_follows_its_package(kind: &str, programs: &[Package], install: &str, remove: &str) {
    let host = need!(Host::options().plugins(Plugins::None).start());
    need!(host.detach_root(programs));
    host.make(&[kind]);
    let system = need!(System::boot(&host));
    host.write_script("/run/boot", BOOT);
    system.start(
        "systemd",
        "unshare --pid --fork --mount-proc sh -e /run/boot",
    );
    let inside = |script: &str| {
        system.try_sh(&format!(
            "exec nsenter --target $(pgrep -P $(cat /run/system/systemd.pid)) --pid --mount sh -ec '{script}'"
        ))
    };
    eventually("systemd", || inside("systemctl is-active sysinit.target"));
    let inside = |script: &str| inside(script).unwrap();
    let install = format!("{install} {DIST_DIR}/*.{kind}");
    let service = || inside(&format!("systemctl show --value -p MainPID {UNIT}"));

    inside(&install);
    assert_eq!(service(), "0\n", "the service is optional");
    assert_eq!(
        inside("systemd-analyze verify /usr/lib/systemd/system/holdfast-* 2>&1"),
        ""
    );
    inside(&format!("systemctl start {UNIT} holdfast-dhcp.socket"));
    let daemon = || inside("systemctl show --value -p MainPID holdfast-dhcp.service");
    assert_eq!(daemon(), "0\n");
    // Its DEL is a call to the daemon.
    host.write(
        "/run/dhcp.json",
        r#"{"cniVersion": "1.0.0", "name": "lan"}"#,
    );
    inside(
        "CNI_COMMAND=DEL CNI_CONTAINERID=web CNI_IFNAME=eth0 /opt/cni/bin/dhcp < /run/dhcp.json",
    );
    let first_daemon = daemon();
    let first = service();

    inside(&install);
    let second = service();
    assert!(second != first && second != "0\n", "{first}, then {second}");
    assert!(first_daemon != "0\n" && ![first_daemon, "0\n".into()].contains(&daemon()));
    eventually("the new program to run", || {
        let program = inside(&format!("readlink /proc/{}/exe", second.trim()));
        ensure!(program == "/usr/libexec/holdfast/holdfast\n", "{program}");
        Ok(())
    });

    inside(remove);
    inside(&format!("[ ! -e /proc/{} ]", second.trim()));
    assert_eq!([service(), daemon()], ["0\n"; 2]);
}

#[test]
fn the_deb_restarts_the_services_and_stops_them() {
    let (install, remove) = ("dpkg --install", "dpkg --remove holdfast");
    the_service_follows_its_package("deb", &[SYSTEMD], install, remove);
}

#[test]
fn the_rpm_restarts_the_services_and_stops_them() {
    let install = "rpm --dbpath /var/lib/rpm -U --replacepkgs --nodeps";
    let remove = "rpm --dbpath /var/lib/rpm --erase holdfast";
    the_service_follows_its_package("rpm", &[SYSTEMD, RPM], install, remove);
}
