//! Each plugin's peak memory, and its size on disk.

use std::collections::BTreeMap;
use std::fs;

use anyhow::{Context, Result};
use holdfast_integration::product::PLUGINS;
use holdfast_integration::{Attachment, CNI_PATH, Call, Host, Network};
use serde_json::json;

use crate::contender::Contender;
use crate::report::{Goal, Measured, Table};
use crate::rounds::VERBS;
use crate::samples::figure;
use crate::stage::{Stage, start_dhcp};
use crate::{Run, runner};

/// Megabytes, by plugin.
type Sizes = BTreeMap<String, f64>;

struct Footprint {
    memory: Sizes,
    disk: Sizes,
}

pub fn measure(run: &mut Run) -> Result<()> {
    let ours = Footprint::of(Contender::Holdfast)?;
    let theirs = run.references().first().copied().map(Footprint::of);
    let theirs = theirs.transpose()?;

    let mut header = vec!["", "Peak memory", "Size"];
    let mut columns = vec![&ours.memory, &ours.disk];
    if let Some(theirs) = &theirs {
        header.extend(["Reference's peak memory", "Reference's size"]);
        columns.extend([&theirs.memory, &theirs.disk]);
    }
    let mut table = Table::new("Memory and disk, in MB.", &header);
    for plugin in PLUGINS {
        let cell = |sizes: &&Sizes| sizes.get(plugin).copied().map_or("none".into(), figure);
        table.row(plugin, columns.iter().map(cell));
    }
    run.report.table(table);

    let peak = Measured::Megabytes(ours.memory.values().copied().fold(0.0, f64::max));
    run.report
        .target("Peak memory of a plugin", peak, Goal::Under(5.0));
    if let Some(theirs) = theirs {
        let shares = (theirs.disk.iter()).map(|(plugin, size)| (plugin, ours.disk[plugin] / size));
        if let Some((plugin, share)) = shares.max_by(|a, b| a.1.total_cmp(&b.1)) {
            let work = format!("Size against the reference's, at its worst ({plugin})");
            (run.report).target(work, Measured::Ratio(share), Goal::Under(1.0));
        }
    }
    Ok(())
}

impl Footprint {
    fn of(contender: Contender) -> Result<Self> {
        let mut stage = Stage::new(contender)?;
        let mut memory = Sizes::new();
        let mut watched = |call: &Call, command| {
            let (output, bytes) = runner::with_peak_memory(call, command);
            let peak = memory.entry(call.plugin.clone()).or_default();
            *peak = peak.max(megabytes(bytes));
            output
        };

        let mut guest = stage.guest();
        if contender == Contender::Holdfast {
            guest.attachment.network = guest.attachment.network.with_checkpoint();
        }
        for verb in VERBS {
            stage.run(verb, &mut guest, &mut watched)?;
            stage.assert_effect(verb, &guest);
        }

        let host = &stage.host;
        let _dhcp = start_dhcp(host)?;
        for (number, network) in other_lists(host).into_iter().enumerate() {
            host.equip(&network);
            let id = format!("{}{number}", network.name());
            let _container = host.container(&id);
            let mut attachment = Attachment::new(&network, &id);
            let mut launch = |call: &Call| watched(call, call.command());
            let what = || format!("the list {} of {contender}", network.name());
            host.add_with(&mut attachment, &mut launch)
                .with_context(what)?;
            // The reference fails its own CHECK once sbr has moved the routes.
            if contender == Contender::Holdfast || network.name() != "sbr" {
                host.check_with(&attachment, &mut launch)
                    .with_context(what)?;
            }
            host.del_with(&attachment, &mut launch).with_context(what)?;
        }

        let mut disk = Sizes::new();
        for plugin in PLUGINS {
            if contender == Contender::Holdfast || plugin != "checkpoint" {
                let file = host.enter(|| fs::metadata(format!("{CNI_PATH}/{plugin}")))?;
                disk.insert(plugin.into(), megabytes(file.len()));
            }
        }
        Ok(Self { memory, disk })
    }
}

/// Between them, they have each plugin that Nomad's chain lacks and the kernel can run.
fn other_lists(host: &Host) -> Vec<Network> {
    let ptp = |name| Network::routed(name, &[json!([{"subnet": "10.1.0.0/24"}])]);
    let mut lists = vec![
        ptp("adjusted").tuned().shaped(),
        ptp("sbr").routed_by_source(),
    ];
    lists.extend(["macvlan", "host-device", "tap"].map(|kind| Network::standalone(kind, 1)));
    let optional = ["ipvlan", "vlan", "dummy"]
        .into_iter()
        .filter(|kind| host.has_links(kind));
    lists.extend(optional.map(|kind| Network::standalone(kind, 1)));
    lists.extend(
        host.has_links("vrf")
            .then(|| Network::standalone("macvlan", 1).in_vrf()),
    );
    lists.push(Network::leased());
    // The IPAM plugins run as programs only for a foreign plugin, which gives them its own input.
    for (name, key, value) in [
        ("host-local", "subnet", json!("10.2.0.0/24")),
        ("static", "addresses", json!([{"address": "10.3.0.2/24"}])),
    ] {
        let plugin = json!({"type": name, "ipam": {"type": name, key: value}});
        lists.push(Network::new(name, "1.0.0", [plugin]));
    }
    lists
}

fn megabytes(bytes: u64) -> f64 {
    bytes as f64 / 1e6
}
