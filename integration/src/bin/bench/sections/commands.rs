//! The commands that cover a whole host, at two sizes.

use std::fs;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use holdfast_integration::{BIN_DIR, CNI_PATH, Host, wait_until};
use nix::mount::{MntFlags, umount2};
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;

use crate::Run;
use crate::contender::Contender::Holdfast;
use crate::report::{Goal, Measured, Table};
use crate::samples::{figure, grouped};
use crate::stage::Stage;

/// What one run of the command took.
pub struct Cost {
    pub elapsed: Duration,
    processor: Duration,
}

pub fn measure(run: &mut Run) -> Result<()> {
    let (few, many) = (run.options.crowded_peers, run.options.containers);
    let (among_few, among_many) = (costs(run, few)?, costs(run, many)?);
    let [few, many] = [few, many].map(|count| format!("{} containers", grouped(count)));
    let caption = "The command, in seconds of processor time: one sample.";
    let mut table = Table::new(caption, &["", &few, &many]);
    for ((work, small), (_, large)) in among_few.into_iter().zip(among_many) {
        let [small, large] = [small, large].map(|cost| cost.processor.as_secs_f64());
        table.row(work, [small, large].map(figure));
        (run.report).target(
            format!("{work} among {many}"),
            Measured::Seconds(large),
            Goal::Under(2.0),
        );
    }
    run.report.table(table);
    Ok(())
}

fn costs(run: &mut Run, count: u16) -> Result<Vec<(&'static str, Cost)>> {
    let stage = Stage::with_residents(Holdfast, count)?;
    let (host, all) = (&stage.host, format!("{count} attachments"));
    let mut time = |command, sign: &str| {
        run.settle();
        cost_of(host, command, sign)
    };
    host.put_reference_back()?;
    let hand_back = time("hand-back", &format!("handed back {all}"))?;
    host.install_ours();
    let mut costs = vec![
        ("`hand-back`", hand_back),
        ("`adopt`", time("adopt", &format!("adopted {all}"))?),
        ("`doctor`", time("doctor", &format!("{all} checked"))?),
        (
            "`metrics`",
            time("metrics", &format!("state=\"live\"}} {count}"))?,
        ),
    ];
    for (name, _) in &stage.residents {
        let path = format!("/run/netns/{name}");
        host.enter(|| umount2(&*path, MntFlags::MNT_DETACH).map(|()| fs::remove_file(&path)))??;
    }
    wait_until("the containers to end", || {
        host.ip("link show master nomad").is_empty()
    });
    costs.push((
        "`gc`, when all are dead",
        time("gc", &format!("released {all}"))?,
    ));
    host.assert_clean();
    Ok(costs)
}

/// Runs a command that must succeed, and print `sign`.
pub fn cost_of(host: &Host, name: &str, sign: &str) -> Result<Cost> {
    let mut command = Command::new(format!("{BIN_DIR}/holdfast"));
    command
        .arg(name)
        .env_clear()
        .envs(host.env())
        .env("CNI_PATH", CNI_PATH);
    host.enter(|| {
        let (start, used) = (Instant::now(), childrens_time()?);
        let output = command.output()?;
        let cost = Cost {
            elapsed: start.elapsed(),
            processor: childrens_time()? - used,
        };
        let has_sign = String::from_utf8_lossy(&output.stdout).contains(sign);
        ensure!(
            output.status.success() && has_sign,
            "holdfast {name}: {output:?}"
        );
        Ok(cost)
    })
}

fn childrens_time() -> Result<Duration> {
    let usage = getrusage(UsageWho::RUSAGE_CHILDREN)?;
    let time = usage.user_time() + usage.system_time();
    Ok(Duration::from_micros(time.num_microseconds().try_into()?))
}
