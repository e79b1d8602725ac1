//! The machine that the figures come from, and the programs on it.

use std::time::{Duration, Instant};
use std::{env, fs, thread};

use anyhow::Result;
use holdfast_integration::{CNI_PATH, Host, tools};

use crate::contender::Contender;

/// A Markdown list of the hardware, the versions and the options.
pub fn describe(contenders: &[Contender]) -> Result<String> {
    let host = Contender::Holdfast.host()?;
    let cpuinfo = fs::read_to_string("/proc/cpuinfo")?;
    let model = value_in(&cpuinfo, "model name").unwrap_or(env::consts::ARCH);
    let cores = thread::available_parallelism()?;
    let kernel = first_line(&host, "uname -r");
    let disk = first_line(&host, "df --output=fstype /var/lib | tail -n 1");
    let mut facts = vec![
        format!("Machine: {cores} cores of {model}, Linux {kernel}, state on {disk}"),
        format!("Tools: {}", first_line(&host, "iptables --version"))
            + &format!(", {}", first_line(&host, "nft --version")),
        format!("Holdfast: {}", plugin_version(&host)),
    ];
    if contenders.contains(&Contender::ReferenceIptables) {
        let version = match env::var_os("HOLDFAST_REFERENCE") {
            Some(_) => plugin_version(&Contender::ReferenceIptables.host()?),
            // That build does not know its own version.
            None => format!("conda-forge's {}", tools::REFERENCE_PACKAGE),
        };
        facts.push(format!("Reference: {version}"));
    }
    if contenders.contains(&Contender::Netavark) {
        let script = format!("{CNI_PATH}/netavark --version");
        let version = first_line(&Contender::Netavark.host()?, &script);
        facts.push(format!("{version}, with its nftables driver"));
    }
    let arguments: Vec<_> = env::args().skip(1).collect();
    if !arguments.is_empty() {
        facts.push(format!("Options: `{}`", arguments.join(" ")));
    }
    Ok(format!("- {}", facts.join("\n- ")))
}

fn plugin_version(host: &Host) -> String {
    let line = first_line(host, &format!("{CNI_PATH}/bridge 2>&1"));
    line.trim_start_matches("CNI bridge plugin ").to_owned()
}

fn first_line(host: &Host, script: &str) -> String {
    let output = host.sh(script);
    output.lines().next().unwrap_or_default().trim().to_owned()
}

fn value_in<'a>(text: &'a str, key: &str) -> Option<&'a str> {
    let line = text.lines().find(|line| line.starts_with(key))?;
    Some(line.split_once(':')?.1.trim())
}

/// Waits for a quarter of a second in which the processors are nine tenths idle.
pub fn falls_idle(patience: Duration) -> bool {
    let start = Instant::now();
    loop {
        let (idle_before, all_before) = ticks();
        thread::sleep(Duration::from_millis(250));
        let (idle, all) = ticks();
        let is_idle = (idle - idle_before) * 10 >= (all - all_before) * 9;
        if is_idle || start.elapsed() >= patience {
            return is_idle;
        }
    }
}

/// The idle ticks since boot, and all of them.
fn ticks() -> (u64, u64) {
    const IDLE: usize = 3;
    let stat = fs::read_to_string("/proc/stat").expect("reading /proc/stat");
    let columns = stat.split_whitespace().skip(1);
    let ticks: Vec<u64> = columns.map_while(|column| column.parse().ok()).collect();
    (ticks[IDLE], ticks.iter().sum())
}
