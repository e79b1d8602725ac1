//! `holdfast log`

use std::str::FromStr;
use std::thread;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use engine::{Action, Event};
use journal::Cursor;
use serde::Serialize;

use crate::cli::Log;
use crate::name::{Fit, Selector};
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
    workload: Option<String>,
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
            workload: event.workload.clone(),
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
        Action::Change => "change",
        Action::Displace => "displace",
        Action::Reclaim => "reclaim",
        Action::Adopt => "adopt",
        Action::HandBack => "hand_back",
    }
}

impl Line {
    pub fn styled_action(&self) -> String {
        let style = match self.action {
            Action::Add | Action::Del | Action::Change | Action::Adopt | Action::HandBack => PLAIN,
            Action::Repair | Action::Displace | Action::Reclaim => DOUBTFUL,
            Action::Fail => BAD,
        };
        styled(style, format_args!("{:8}", word(self.action)))
    }
}

/// The time of the first event to print, in Unix seconds.
#[derive(Clone, Copy)]
pub struct Since(u64);

impl FromStr for Since {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        Self::parse(text, output::unix_seconds())
            .ok_or("expected an age such as 15m, or a time in UTC such as \"2026-12-25 06:30\"")
    }
}

impl Since {
    fn parse(text: &str, now: u64) -> Option<Self> {
        if let Ok(age) = humantime::parse_duration(text) {
            return Some(Self(now.saturating_sub(age.as_secs())));
        }
        let completed = |ending| humantime::parse_rfc3339_weak(&format!("{text}{ending}")).ok();
        let time = ["", ":00", " 00:00:00"].into_iter().find_map(completed)?;
        Some(Self(
            time.duration_since(SystemTime::UNIX_EPOCH).ok()?.as_secs(),
        ))
    }
}

/// Picks the events of what a selector means. Unlike elsewhere, that may be several containers or
/// jobs.
struct Filter<'a> {
    selector: &'a Selector,
    /// The best that any event has had so far.
    best: Option<Fit>,
}

impl Filter<'_> {
    fn apply(&mut self, events: &mut Vec<Event>) {
        let fit = |event: &Event| self.selector.fit(&event.id, event.workload.as_deref());
        self.best = events.iter().filter_map(fit).chain(self.best).min();
        events.retain(|event| {
            let fits = fit(event).zip(self.best);
            fits.is_some_and(|(fit, best)| fit == best || (fit.is_by_id() && best.is_by_id()))
        });
    }
}

fn in_words(event: &Event) -> String {
    let line = Line::from(event);
    let job = event.workload.as_ref().map(|name| format!(" ({name})"));
    let who = plain(format_args!("{}{}", event.id, job.unwrap_or_default()));
    let (action, detail) = (line.styled_action(), plain(&event.detail));
    format!("{}  {action}  {who}  {detail}\n", line.time)
}

pub fn run(options: &Log) -> Result<()> {
    let host = &crate::open_host()?;
    let mut filter = options.id.as_ref().map(|selector| Filter {
        selector,
        best: None,
    });
    let mut cursor = Cursor::default();
    let mut events = engine::events(host, &mut cursor)?;
    loop {
        if let Some(filter) = &mut filter {
            filter.apply(&mut events);
        }
        if let Some(Since(start)) = options.since {
            events.retain(|event| event.unix_seconds >= start);
        }
        let mut text = String::new();
        for event in &events {
            text += &if options.json {
                output::json_line(&Line::from(event))?
            } else {
                in_words(event)
            };
        }
        if !output::print(&text)? || !options.follow {
            return Ok(());
        }
        thread::sleep(FOLLOW_INTERVAL);
        events = engine::events(host, &mut cursor)?;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn since_is_an_age_or_a_time_in_utc() {
        let since = |text| Since::parse(text, 100_000).map(|Since(seconds)| seconds);
        assert_eq!(since("1h 30m"), Some(94_600));
        assert_eq!(since("100years"), Some(0));
        assert_eq!(since("1970-01-02"), Some(86_400));
        assert_eq!(since("1970-01-02 00:01"), Some(86_460));
        assert_eq!(since("1970-01-02T00:01:05Z"), Some(86_465));
        for refused in [
            "",
            "15",
            "soon",
            "1970-13-01",
            "1970-01-02T00:01:05+02:00",
            "1970-01-02 00:é1",
        ] {
            assert_eq!(since(refused), None, "{refused}");
        }
    }
}
