//! What `why` found, and how it is printed. Scripts rely on this JSON.

use std::fmt;

use serde::Serialize;

use crate::output::{
    self, BAD, DOUBTFUL, FAINT, GOOD, PLAIN, STRONG, WIDTH, count, labelled, plain, styled, wrap,
};

/// With more ways than this, each clear one gets a single line.
const WAYS_IN_FULL: usize = 4;
const DETAILS_SHOWN: usize = 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Stage {
    Port,
    Container,
    Route,
    Forwarding,
    Conntrack,
    Packet,
    Nat,
    Firewall,
    Listener,
    Reply,
    Mtu,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Kind {
    NotPublished,
    NotRunning,
    Displaced,
    HostIp,
    Hairpin,
    Broken,
    Route,
    Forwarding,
    Conntrack,
    NoClient,
    ForeignDnat,
    NotRedirected,
    Drop,
    Reject,
    Lost,
    NotListening,
    LoopbackOnly,
    HiddenProcess,
    Mtu,
}

#[derive(Debug, Serialize)]
pub struct Step {
    pub step: Stage,
    pub text: String,
}

/// The step that failed.
#[derive(Debug, Serialize)]
pub struct Failure {
    pub step: Stage,
    pub kind: Kind,
    pub cause: String,
    pub details: Vec<String>,
    pub fix: String,
    /// A shell command that does what `fix` says.
    pub command: Option<String>,
}

impl Failure {
    pub fn new(step: Stage, kind: Kind, cause: impl Into<String>) -> Box<Self> {
        let cause = cause.into();
        Box::new(Self {
            step,
            kind,
            cause,
            details: Vec::new(),
            fix: String::new(),
            command: None,
        })
    }

    pub fn details(mut self: Box<Self>, details: impl IntoIterator<Item = String>) -> Box<Self> {
        self.details.extend(details);
        self
    }

    pub fn fix(mut self: Box<Self>, fix: impl Into<String>) -> Box<Self> {
        self.fix = fix.into();
        self
    }

    pub fn command(mut self: Box<Self>, command: impl Into<Option<String>>) -> Box<Self> {
        self.command = command.into();
        self
    }
}

/// Whether to go on to the next step.
pub type Judgement<T = ()> = Result<T, Box<Failure>>;

/// The steps of one way, as far as they were taken.
#[derive(Debug, Default, Serialize)]
pub struct Trail {
    pub way: String,
    pub steps: Vec<Step>,
    pub failure: Option<Box<Failure>>,
    /// What could not be seen.
    pub unseen: Vec<String>,
}

impl Trail {
    pub fn new(way: impl fmt::Display) -> Self {
        let way = way.to_string();
        Self {
            way,
            ..Self::default()
        }
    }

    pub fn pass(&mut self, step: Stage, text: impl Into<String>) {
        let text = text.into();
        self.steps.push(Step { step, text });
    }

    pub fn cannot_see(&mut self, what: impl Into<String>) {
        self.unseen.push(what.into());
    }

    /// Takes some steps, unless one has failed already.
    pub fn walk(&mut self, steps: impl FnOnce(&mut Self) -> Judgement) {
        if self.is_clear() {
            self.failure = steps(self).err();
        }
    }

    pub fn is_clear(&self) -> bool {
        self.failure.is_none()
    }

    fn paragraph(&self) -> String {
        let mut text = styled(STRONG, &self.way) + "\n";
        let line = |mark: String, step: Stage, words: &str| {
            labelled(&format!("  {mark} {:<10} ", step.to_string()), PLAIN, words)
        };
        for step in &self.steps {
            text += &line(styled(GOOD, "ok  "), step.step, &step.text);
        }
        if let Some(failure) = &self.failure {
            text += &line(styled(BAD.bold(), "FAIL"), failure.step, &failure.cause);
            for detail in output::at_most(DETAILS_SHOWN, &failure.details) {
                text += &labelled(&" ".repeat(20), PLAIN, &detail);
            }
        }
        text + "\n"
    }
}

impl fmt::Display for Stage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

#[derive(Serialize)]
pub struct Report {
    pub clear: bool,
    ways: Vec<Trail>,
}

impl Report {
    pub fn of(ways: Vec<Trail>) -> Self {
        let clear = ways.iter().all(Trail::is_clear);
        Self { clear, ways }
    }

    /// The fix comes last, where the eye is when the command ends.
    pub fn page(&self) -> String {
        let (mut text, mut unseen) = (String::new(), Vec::new());
        for trail in &self.ways {
            if trail.is_clear() && self.ways.len() > WAYS_IN_FULL {
                text += &format!("{}  {}\n", styled(GOOD, "ok"), plain(&trail.way));
            } else {
                text += &trail.paragraph();
            }
            for what in &trail.unseen {
                if !unseen.contains(&what) {
                    unseen.push(what);
                }
            }
        }
        for what in &unseen {
            text += &labelled(&(styled(DOUBTFUL, "not seen:") + " "), PLAIN, what);
        }
        let Some(failure) = self.ways.iter().find_map(|trail| trail.failure.as_ref()) else {
            let verdict = match self.ways.len() {
                1 => "the way is clear".into(),
                many => format!("{} are clear", count(many, "way")),
            };
            let limit = if unseen.is_empty() {
                ""
            } else {
                ", as far as could be seen"
            };
            return format!("{text}{}{limit}\n", styled(GOOD, verdict));
        };
        text += &labelled(&(styled(FAINT, "fix:") + " "), PLAIN, &failure.fix);
        if let Some(command) = &failure.command {
            let lines = wrap(&plain(command), WIDTH - 9);
            text += &format!("     {}\n", lines.join(" \\\n       "));
        }
        text
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_page_fits_80_columns_and_its_command_can_be_pasted() {
        let long = "some words ".repeat(20).trim_end().to_owned();
        let mut trail = Trail::new("8080");
        trail.pass(Stage::Forwarding, &long);
        trail.cannot_see(&long);
        let failure = Failure::new(Stage::Firewall, Kind::Drop, "a\x1b[2J").details([long.clone()]);
        trail.walk(|_| Err(failure.fix(&long).command(long.clone())));
        let page = Report::of(vec![trail]).page();
        let page = anstream::adapter::strip_str(&page).to_string();
        assert!(page.lines().all(|line| line.len() <= WIDTH), "{page}");
        assert!(page.contains(r"FAIL firewall   a\u{1b}[2J"), "{page}");
        assert!(
            page.replace("\\\n       ", "")
                .ends_with(&format!("     {long}\n")),
            "{page}"
        );
    }
}
