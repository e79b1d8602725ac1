//! Full, read-only and missing state directories, and damaged files.

use std::fs;

use holdfast_integration::{CniError, Host, Leftovers, STATE_DIR, need};

use crate::damage::Damage;
use crate::scene::{Chain, Guest, Job, assert_no_address_twice, serve_outside};

const IO_FAILURE: u64 = 5;
const FILLER: &str = "/var/lib/filler";

fn remount(host: &Host, options: &str) {
    host.sh(&format!("exec mount -o remount,{options} /var/lib"));
}

/// Leaves `/var/lib`, which is a tmpfs, with only so many pages free.
fn leave_pages(host: &Host, pages: usize) {
    remount(host, "size=4m");
    let page: usize = host.sh("exec getconf PAGESIZE").trim().parse().unwrap();
    host.try_sh(&format!("exec cat /dev/zero > {FILLER}"));
    host.sh(&format!("exec truncate --size=-{} {FILLER}", pages * page));
}

fn leave_inodes(host: &Host, inodes: usize) {
    let counts = host.sh("exec stat --file-system --format='%c %d' /var/lib");
    let (total, free) = counts.trim().split_once(' ').unwrap();
    let used = total.parse::<usize>().unwrap() - free.parse::<usize>().unwrap();
    remount(host, &format!("nr_inodes={}", used + inodes));
}

fn failed_add(host: &Host, guest: &mut Guest) -> CniError {
    let outcome = host.add(&mut guest.job.attachment);
    outcome.expect_err("ADD should have failed")
}

/// Gives ADD one more page or inode each time, so that it runs out at each write in turn.
fn run_out_of(leave: fn(&Host, usize)) {
    for chain in Chain::ALL {
        for room in 0.. {
            let host = need!(Host::new());
            let mut web = Job::new(&chain.network(1), "web", 8080).place(&host);
            leave(&host, room);
            let Err(error) = host.add(&mut web.job.attachment) else {
                assert!(room > 0, "{chain:?}: ADD succeeded with no room at all");
                web.assert_published(&host);
                break;
            };
            println!("{chain:?} with room for {room}: {error}");
            assert_eq!(error.code, IO_FAILURE);
            error.assert_mentions(&["no space", "/var/lib/cni"]);
            // What the plugins before the failed one made is for the runtime's DEL to remove.
            if error.plugin == "bridge" || chain == Chain::Around {
                host.assert_clean();
            }
            web.job.del(&host);
            host.assert_clean();

            remount(&host, "size=8m,nr_inodes=1000");
            web.add(&host);
            web.assert_published(&host);
        }
    }
}

#[test]
fn add_fails_with_nothing_left_wherever_the_disk_fills_up() {
    run_out_of(leave_pages);
}

#[test]
fn add_fails_with_nothing_left_wherever_the_inodes_run_out() {
    run_out_of(leave_inodes);
}

#[test]
fn check_repair_and_del_work_on_a_full_disk() {
    for chain in Chain::ALL {
        let host = need!(Host::new());
        serve_outside(&host);
        let web = Job::new(&chain.network(1), "web", 8080).start(&host);
        leave_pages(&host, 0);
        leave_inodes(&host, 0);

        web.assert_well(&host);
        host.flush_firewall();
        web.repair(&host);
        web.assert_well(&host);
        web.job.del(&host);
        host.assert_clean();
    }
}

#[test]
fn a_read_only_disk_fails_add_with_nothing_left() {
    for chain in Chain::ALL {
        let host = need!(Host::new());
        let network = chain.network(2);
        let mut late = Job::new(&network, "late", 8081).place(&host);
        for is_first in [true, false] {
            let _elder = (!is_first).then(|| Job::new(&network, "elder", 8080).start(&host));
            let before = host.leftovers();
            remount(&host, "ro");

            let error = failed_add(&host, &mut late);
            assert_eq!(error.code, IO_FAILURE, "{error}");
            error.assert_mentions(&["read-only", "/var/lib/cni"]);
            assert_eq!(host.leftovers(), before);
            late.job.del(&host);
            remount(&host, "rw");
        }
    }
}

#[test]
fn del_on_a_read_only_disk_clears_the_kernel_and_strands_no_address() {
    for chain in Chain::ALL {
        let host = need!(Host::new());
        serve_outside(&host);
        let network = chain.network(1);
        let web = Job::new(&network, "web", 8080).start(&host);
        remount(&host, "ro");

        web.assert_well(&host);
        web.job.del(&host);
        let in_the_kernel = Leftovers {
            leases: Vec::new(),
            journals: Vec::new(),
            ..host.leftovers()
        };
        assert_eq!(in_the_kernel, Leftovers::default());

        remount(&host, "rw");
        let next = Job::new(&network, "next", 8080).start(&host);
        next.assert_well(&host);
        // Its journal could not be removed, and still names the address and the port.
        web.job.del(&host);
        next.assert_well(&host);
        next.job.del(&host);
        host.assert_clean();
    }
}

#[test]
fn a_file_in_place_of_the_state_directory_fails_add_but_not_del() {
    for chain in Chain::ALL {
        let host = need!(Host::new());
        host.write(STATE_DIR, "not a directory");
        let mut web = Job::new(&chain.network(1), "web", 8080).place(&host);

        let error = failed_add(&host, &mut web);
        assert_eq!(error.code, IO_FAILURE, "{error}");
        error.assert_mentions(&[STATE_DIR]);
        host.assert_clean();
        web.job.del(&host);
    }
}

/// Whatever `harm` does to the files, the container keeps its traffic and its address, and DEL
/// removes all of it, whether or not an ADD has mended the files first.
fn survive(chain: Chain, harm: impl Fn(&Host, &Job)) {
    for adds_again in [false, true] {
        let host = need!(Host::new());
        serve_outside(&host);
        let network = chain.network(2);
        let mut web = Job::new(&network, "web", 8080).start(&host);
        harm(&host, &web.job);

        let neighbour = Job::new(&network, "neighbour", 8081).start(&host);
        assert_no_address_twice([&web, &neighbour]);
        let mut surplus = Job::new(&network, "surplus", 8082).place(&host);
        assert_ne!(failed_add(&host, &mut surplus).code, 0, "a crash");
        surplus.job.del(&host);
        web.assert_has_traffic(&host);

        if adds_again {
            let before = web.job.identity();
            web.add(&host);
            assert_eq!(web.job.identity(), before);
            web.assert_well(&host);
        }
        host.del(&web.job.attachment.bare()).unwrap();
        neighbour.assert_well(&host);
        neighbour.job.del(&host);
        host.assert_clean();
    }
}

#[test]
fn losing_every_file_cuts_off_no_one() {
    for chain in Chain::ALL {
        println!("{chain:?}");
        survive(chain, |host, _| {
            drop(host.sh("exec rm -rf /var/lib/cni /run/cni"))
        });
    }
}

#[test]
fn a_damaged_journal_cuts_off_no_one() {
    let partial = [Damage::Truncated, Damage::Zeroed, Damage::Flipped];
    let partial = partial
        .into_iter()
        .flat_map(|damage| [1, 50, 99].map(damage));
    let chains = Chain::ALL.into_iter().cycle();
    // Starting each kind of damage on another chain spreads the places over all three.
    for (index, damage) in Damage::LOSSES.into_iter().chain(partial).enumerate() {
        let chain = chains.clone().nth(index + index / 3).unwrap();
        println!("{chain:?}, {damage:?}");
        survive(chain, |host, job| damage.inflict(host, &job.journal(host)));
    }
}

#[test]
fn damaged_leases_cut_off_no_one() {
    let partial = [
        Damage::Truncated(25),
        Damage::Zeroed(50),
        Damage::Flipped(0),
    ];
    for damage in Damage::LOSSES.into_iter().chain(partial) {
        println!("{damage:?}");
        survive(Chain::Last, |host, job| {
            let leases = job.leases(host);
            assert_eq!(leases.len(), 2);
            leases.iter().for_each(|lease| damage.inflict(host, lease));
        });
    }
}

#[test]
fn a_journal_from_a_newer_release_is_refused_and_left_untouched() {
    const NEWER: &str = include_str!("../../fixtures/journal/newer.jsonl");
    for chain in Chain::ALL {
        let host = need!(Host::new());
        let mut web = Job::new(&chain.network(1), "web", 8080).start(&host);
        let journal = web.job.journal(&host);
        host.write(&journal, NEWER);

        let refusals = [
            host.check(&web.job.attachment).unwrap_err(),
            failed_add(&host, &mut web),
        ];
        for refusal in refusals {
            refusal.assert_mentions(&["format", "999"]);
        }
        web.assert_published(&host);

        web.job.del(&host);
        assert_eq!(host.read(&journal), NEWER);
        host.enter(|| fs::remove_file(&journal)).unwrap();
        host.assert_clean();
    }
}
