//! Runs tests on Debian's kernel under QEMU: `make test-vm`.
//!
//! That kernel filters VLANs on bridges, which not every kernel does, and is old enough to
//! send the plugins down their fallbacks. The guest has no network card. It sees this
//! machine's files, and its writes stay in its own memory.
//!
//! `vm` runs the usual selection, and `vm <test binary> [filter]...` another.

mod guest;
mod kernel;
mod qemu;
mod suite;

use std::env;

use anyhow::{Result, ensure};
use holdfast_integration::tools;
use tempfile::TempDir;

use kernel::Kernel;
use suite::Suite;

/// Test binaries, each with its filters. Emulation is too slow for everything.
const SELECTION: &[(&str, &[&str])] = &[
    (
        "compat",
        &[
            "vlan::",
            "ipvlan_in_each_mode",
            "the_spoof_check_passes_only_the_containers_own_mac::nftables",
            "their_containers_pass_check_and_del_leaves_nothing::nftables",
        ],
    ),
    (
        "chain",
        &[
            "the_port_answers_as_soon_as_add_returns",
            "nomads_traffic_passes_a_drop_policy::nftables",
            "every_address_is_masqueraded::nftables",
            "hairpin_lets_containers_use_published_ports::nftables",
            "only_the_host_reaches_its_loopback_addresses::nftables",
            "nft_prints_our_tables_and_loads_them_again",
            "names_and_address_can_be_used_again_as_soon_as_del_returns",
        ],
    ),
    ("crash", &["fixtures::vlans", "on_an_ipvlan"]),
    ("plugins", &["::ipvlan::", "bandwidth::each_", "others::"]),
    ("soak", &["repair_heals_everything::nftables"]),
    ("upgrade", &["journals::vlans"]),
    ("why", &["healthy::vlans", "the_application_sees_no_probe"]),
    (
        "restart",
        &[
            "a_steady_udp_sender_follows_the_port::nftables",
            "changing_a_port_disturbs_no_other_flow::nftables",
            "a_killed_container_does_not_shadow_its_successor::nftables",
            "containers_keep_their_identity_over_reboots_in_any_order::nftables",
            "repair_after_a_flush_keeps_the_link_and_open_connections",
            "gc_frees_the_unlisted_whether_dead_or_alive::nftables",
        ],
    ),
];

fn main() -> Result<()> {
    let arguments: Vec<String> = env::args().skip(1).collect();
    let suites = match arguments.split_first() {
        Some((name, filters)) => vec![Suite::build(name, filters)?],
        None => {
            let build = |(name, filters): &(&str, &[&str])| Suite::build(name, filters);
            SELECTION.iter().map(build).collect::<Result<_>>()?
        }
    };
    let kernel = Kernel::unpack()?;
    let scratch = TempDir::with_prefix_in("vm-", tools::workspace().join("target"))?;
    let initramfs = guest::initramfs(scratch.path(), &kernel, &suites)?;

    println!("Booting Linux {}", kernel.release);
    let passed = qemu::prints(&kernel.image(), &initramfs, guest::PASSED)?;
    ensure!(passed, "tests failed on Linux {}", kernel.release);
    Ok(())
}

/// Runs a command that must succeed, and returns what it printed.
fn run(command: &mut std::process::Command) -> Result<String> {
    let output = command.stderr(std::process::Stdio::inherit()).output()?;
    ensure!(output.status.success(), "{command:?}: {}", output.status);
    Ok(String::from_utf8(output.stdout)?)
}
