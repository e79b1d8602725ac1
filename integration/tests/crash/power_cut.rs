//! The power fails before each change that ADD or DEL makes, and just after they succeed.

use holdfast_integration::{Call, Host, Network, Verb, need};

use crate::disk::{Disk, Filesystem};
use crate::kill::{SEQUELS, Sequel};
use crate::scene::{Chain, Guest, Job, assert_no_address_twice};
use crate::sweep::{Axe, SAMPLE, sweep};
use crate::tracer::Syncs;

/// For two elders, the victim and a newcomer.
const ROOM: u8 = 4;

#[derive(Clone, Copy, Debug)]
struct Case {
    filesystem: Filesystem,
    verb: Verb,
    chain: Chain,
    commits_metadata: bool,
    sequel: Sequel,
}

struct Stage {
    host: Host,
    disk: Disk,
    network: Network,
}

impl Stage {
    fn set(filesystem: Filesystem, chain: Chain) -> Self {
        let mut host = Host::new().unwrap();
        let disk = Disk::install(filesystem, &mut host).unwrap();
        let network = chain.network(ROOM);
        Self {
            host,
            disk,
            network,
        }
    }

    fn job(&self, id: &str, port: u16) -> Job {
        Job::new(&self.network, id, port)
    }

    fn cut_power(&mut self, commits_metadata: bool) {
        if commits_metadata {
            self.disk.commit_metadata(&self.host);
        }
        self.disk.cut_power(&mut self.host);
    }

    /// Starts a newcomer and then the acknowledged jobs, last first, so that an allocator with no
    /// memory cannot be right by luck. Returns them all, and the names of those who were forgotten.
    fn bring_back(&self, acknowledged: Vec<Job>) -> (Vec<Guest>, Vec<String>) {
        let mut guests = vec![self.job("newcomer", 7000).start(&self.host)];
        let mut forgotten = Vec::new();
        for job in acknowledged.into_iter().rev() {
            let before = job.identity();
            let guest = job.start(&self.host);
            if guest.job.identity() != before {
                forgotten.push(guest.job.attachment.id.clone());
            }
            guests.push(guest);
        }
        (guests, forgotten)
    }
}

fn trial(case: &Case, axe: &mut Axe) {
    let mut stage = Stage::set(case.filesystem, case.chain);
    let elders = [("elder-1", 9001), ("elder-2", 9002)];
    let elders = elders.map(|(id, port)| stage.job(id, port).start(&stage.host).job);
    let mut acknowledged = Vec::from(elders);

    let mut victim = stage.job("victim", 8080).place(&stage.host);
    let is_add = case.verb == Verb::Add;
    let launch = |call: &Call| axe.launch(call);
    let outcome = if is_add {
        let added = stage.host.add_with(&mut victim.job.attachment, launch);
        added.map(drop)
    } else {
        victim.add(&stage.host);
        stage.host.del_with(&victim.job.attachment, launch)
    };
    let Guest { job: victim, .. } = victim;
    let was_added = axe.spared(outcome) && is_add;
    stage.cut_power(case.commits_metadata);

    if was_added {
        acknowledged.push(victim.clone());
    }
    let (mut guests, forgotten) = stage.bring_back(acknowledged);
    assert!(forgotten.is_empty(), "came back changed: {forgotten:?}");

    // The range is now one short of full, and whoever comes next needs the victim's address.
    let host = &stage.host;
    match (case.sequel, is_add) {
        _ if was_added => {}
        (Sequel::Retry, true) | (Sequel::Reverse, false) => guests.push(victim.clone().start(host)),
        (sequel, _) => {
            if sequel != Sequel::Abandon {
                victim.del(host);
            }
            guests.push(stage.job("successor", victim.port).start(host));
        }
    }
    assert_no_address_twice(&guests);
    for guest in &guests {
        guest.assert_published(host);
    }
    for job in guests.iter().map(|guest| &guest.job).chain([&victim]) {
        job.del(host);
    }
    host.assert_clean();
}

fn sweep_over(verb: Verb) {
    let mut cases = Vec::new();
    for filesystem in Filesystem::ALL {
        need!(filesystem.probe());
        for chain in Chain::ALL {
            for sequel in SEQUELS {
                cases.extend([false, true].map(|commits_metadata| Case {
                    filesystem,
                    verb,
                    chain,
                    commits_metadata,
                    sequel,
                }));
            }
        }
    }
    sweep(&cases, SAMPLE, trial);
}

#[test]
fn a_power_cut_during_add_loses_nothing_acknowledged() {
    sweep_over(Verb::Add);
}

#[test]
fn a_power_cut_during_del_strands_nothing() {
    sweep_over(Verb::Del);
}

/// The control: the same binaries, with and without their syncs.
#[test]
fn the_rig_notices_when_syncs_are_taken_out() {
    for filesystem in Filesystem::ALL {
        need!(filesystem.probe());
        for (syncs, expected) in [(Syncs::Honoured, None), (Syncs::Ignored, Some("web"))] {
            let mut stage = Stage::set(filesystem, Chain::Last);
            let mut job = stage.job("web", 8080).place(&stage.host).job;
            let launch = |call: &Call| Axe::never(syncs).launch(call);
            stage.host.add_with(&mut job.attachment, launch).unwrap();
            stage.cut_power(false);
            let (_, forgotten) = stage.bring_back(vec![job]);
            assert_eq!(forgotten, expected.as_slice(), "{filesystem:?}, {syncs:?}");
        }
    }
}
