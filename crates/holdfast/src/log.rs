//! `holdfast log`

use std::thread;
use std::time::Duration;

use anyhow::Result;
use engine::{Action, Event};
use journal::Cursor;
use serde::Serialize;

use crate::cli::Log;
use crate::output::{self, BAD, DOUBTFUL, PLAIN, plain, styled};

const FOLLOW_INTERVAL: Duration = Duration::from_millis(250);

/// An event as scripts get it.
#[derive(Serialize)]
pub struct Line {
    pub time: String,
    action: Action,
    network: String,
    container: String,
    interface: String,
    pub detail: String,
}

impl From<&Event> for Line {
    fn from(event: &Event) -> Self {
        Self {
            time: output::timestamp(event.unix_seconds),
            action: event.action,
            network: event.id.network.clone(),
            container: event.id.container.clone(),
            interface: event.id.ifname.clone(),
            detail: event.detail.clone(),
        }
    }
}

pub fn word(action: Action) -> &'static str {
    match action {
        Action::Add => "add",
        Action::Fail => "fail",
        Action::Del => "del",
        Action::Repair => "repair",
        Action::Displace => "displace",
        Action::Reclaim => "reclaim",
    }
}

impl Line {
    pub fn styled_action(&self) -> String {
        let style = match self.action {
            Action::Add | Action::Del => PLAIN,
            Action::Repair | Action::Displace | Action::Reclaim => DOUBTFUL,
            Action::Fail => BAD,
        };
        styled(style, format_args!("{:8}", word(self.action)))
    }
}

pub fn run(options: &Log) -> Result<()> {
    let host = &crate::open_host()?;
    let mut cursor = Cursor::default();
    loop {
        let mut text = String::new();
        for event in engine::events(host, &mut cursor)? {
            if options.id.as_ref().is_some_and(|id| !id.matches(&event.id)) {
                continue;
            }
            let line = Line::from(&event);
            text += &if options.json {
                output::json_line(&line)?
            } else {
                let (action, id, detail) =
                    (line.styled_action(), plain(&event.id), plain(&event.detail));
                format!("{}  {action}  {id}  {detail}\n", line.time)
            };
        }
        if !output::print(&text)? || !options.follow {
            return Ok(());
        }
        thread::sleep(FOLLOW_INTERVAL);
    }
}
