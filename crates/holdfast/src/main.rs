//! The operator's command. It has no engine of its own: it runs the plugins'
//! comparison with only the journal to go by, and says what came of it.

mod adopt;
mod cli;
mod config;
mod docker;
mod doctor;
mod fit;
mod gc;
mod hand_back;
mod install;
mod inventory;
mod log;
mod ls;
mod manual;
mod metrics;
mod name;
mod output;
mod pod;
mod podman;
mod repair;
mod show;
mod summary;
mod watch;
mod why;

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use engine::{Host, Settings};

use crate::cli::{Cli, Command};

fn main() -> ExitCode {
    let command = Cli::parse().command;
    pod::on_host(|| run(command)).unwrap_or_else(|error| {
        output::warn(format_args!("{error:#}"));
        if fs::metadata("/proc/self").is_ok_and(|process| process.uid() != 0) {
            output::warn("the journal and the firewall are open only to root: try sudo");
        }
        ExitCode::FAILURE
    })
}

/// A [`Host`] remembers things that may change, so each look at the machine opens its own.
fn open_host() -> engine::Result<Host> {
    Host::open(Settings::load(plugins::VOCABULARY))
}

fn run(command: Command) -> Result<ExitCode> {
    let done = match command {
        Command::Doctor(options) => return doctor::run(&options),
        Command::Why(options) => return why::run(&options),
        Command::Repair(options) => return repair::run(&options),
        Command::Gc(options) => return gc::run(&options),
        Command::Config(options) => return config::run(&options),
        Command::Adopt(options) => return adopt::run(&options),
        Command::HandBack(options) => return hand_back::run(&options),
        Command::Uninstall(options) => return install::uninstall::run(&options),
        Command::Install(options) => install::run(&options),
        Command::Ls(options) => ls::run(&options),
        Command::Show(options) => show::run(&options),
        Command::Log(options) => log::run(&options),
        Command::Metrics => metrics::run(),
        Command::Watch(options) => watch::run(&options),
        Command::Completions { shell } => manual::completions(shell),
        Command::Man => manual::page(),
    };
    done.map(|()| ExitCode::SUCCESS)
}
