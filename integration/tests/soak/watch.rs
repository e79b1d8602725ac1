//! `holdfast watch` in the background.

use std::fs::File;
use std::process::Child;

use anyhow::{Result, bail};
use holdfast_integration::{BIN_DIR, Host};

/// What every `watch` on the host has printed.
pub const LOG: &str = "/run/watch.log";

/// It is killed when it is dropped.
pub struct Watch(Child);

impl Watch {
    pub fn start(host: &Host) -> Self {
        let log = host.enter(|| File::options().create(true).append(true).open(LOG));
        let log = log.expect("opening the log");
        let mut command = host.command(format!("{BIN_DIR}/holdfast"));
        // A round is too short for the usual interval, and the periodic work must race too.
        command.args(["watch", "--interval", "1"]);
        command.stdout(log.try_clone().expect("a second descriptor"));
        Self(command.stderr(log).spawn().expect("starting watch"))
    }

    pub fn ensure_running(&mut self) -> Result<()> {
        match self.0.try_wait()? {
            Some(status) => bail!("watch ended by itself ({status})"),
            None => Ok(()),
        }
    }

    pub fn kill(mut self) -> Result<()> {
        self.ensure_running()
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        let ended = self.0.kill().and_then(|()| self.0.wait());
        ended.expect("ending watch");
    }
}
