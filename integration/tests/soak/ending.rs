//! Every container goes, and nothing is left.

use std::path::Path;
use std::time::Instant;

use anyhow::{Result, ensure};
use holdfast_integration::Host;

use crate::audit::Audit;
use crate::identity::{Identity, State};
use crate::kill::Fate;
use crate::ports::Allowed;
use crate::random::Random;
use crate::round::Hazards;
use crate::runtime::Runtime;
use crate::soak::Soak;
use crate::{foreign, lists, operator};

/// Each must do without the others, which would clear up after it.
#[derive(Clone, Copy, Debug)]
enum Ending {
    /// Every identity gets a DEL, and there is no `gc`.
    Del,
    /// Every namespace dies with no DEL, and `gc` runs once.
    Gc,
    /// The same, but first newcomers must get every address.
    Newcomers,
}

pub fn run(soak: &Soak, mut random: Random) -> Result<()> {
    let ending = random.pick(&[Ending::Del, Ending::Gc, Ending::Newcomers]);
    let title = format!("the ending: {ending:?}");
    soak.history.note(Instant::now(), title);
    let mut runtime = Runtime {
        soak,
        hazards: Hazards::NONE,
        random,
    };
    for identity in &soak.identities {
        let mut identity = identity.lock().unwrap();
        if let Ending::Del = ending {
            runtime.del(&mut identity)?;
        }
        identity.destroy();
    }
    match ending {
        Ending::Del => {}
        Ending::Gc => operator::holdfast(soak, "gc", Fate::Finishes)?,
        Ending::Newcomers => {
            fill_every_range(&mut runtime)?;
            operator::holdfast(soak, "gc", Fate::Finishes)?;
        }
    }
    ensure_clean(soak.host)?;
    Audit::new(soak).ports(Allowed::holders)
}

/// During a round, any full range is believed. Here only the dead can be in the way.
fn fill_every_range(runtime: &mut Runtime) -> Result<()> {
    let mut newcomers = Vec::new();
    for list in lists::all() {
        for number in 0..lists::ADDRESSES {
            let id = format!("new-{}{number}", list.network.name());
            let mut newcomer = Identity::new(id.clone(), vec![list.clone()]);
            newcomer.start(runtime.soak.host, &mut runtime.random);
            runtime.add(&mut newcomer)?;
            let has_address = newcomer.state == State::Acknowledged;
            ensure!(has_address, "the dead keep {id} from an address");
            newcomers.push(newcomer);
        }
    }
    newcomers.iter_mut().for_each(Identity::destroy);
    Ok(())
}

fn ensure_clean(host: &Host) -> Result<()> {
    let leftovers = host.leftovers();
    ensure!(leftovers.is_empty(), "left behind: {leftovers:#?}");

    // Once nft has loaded its own listing of a table, `iptables-save` no longer shows that table.
    let ruleset = host.sh("exec nft list ruleset");
    let rules: Vec<_> = ruleset
        .lines()
        .filter(|line| lists::addresses_in(line).next().is_some())
        .collect();
    ensure!(rules.is_empty(), "left behind: {rules:#?}");

    let mut files = host.files("/run/holdfast");
    files.retain(|file| names_an_attachment(file));
    files.extend(foreign::files(host));
    ensure!(files.is_empty(), "left behind: {files:#?}");
    Ok(())
}

/// An attachment's key is 32 hex digits.
fn names_an_attachment(file: &Path) -> bool {
    let path = file.to_string_lossy();
    let mut runs = path.split(|c: char| !c.is_ascii_hexdigit());
    runs.any(|run| run.len() == 32)
}
