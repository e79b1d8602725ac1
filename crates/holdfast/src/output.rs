//! Writing to a terminal or a pipe. Much of the text comes from the plugins'
//! callers, so all of it passes through [`plain`] or [`json`].

use std::env;
use std::fmt::Display;
use std::io::{self, Write};
use std::process::ExitCode;
use std::time::{Duration, SystemTime};

use anstyle::{AnsiColor, Style};
use anyhow::{Context, Result};
use serde::Serialize;
use tabwriter::TabWriter;
use terminal_size::terminal_size_of;

/// Of a paragraph.
pub const WIDTH: usize = 80;

pub const PLAIN: Style = Style::new();
pub const STRONG: Style = Style::new().bold();
pub const FAINT: Style = Style::new().dimmed();
pub const GOOD: Style = AnsiColor::Green.on_default();
pub const DOUBTFUL: Style = AnsiColor::Yellow.on_default();
pub const BAD: Style = AnsiColor::Red.on_default();

/// Control characters, and those that break lines or reverse the direction of text.
fn steers_a_terminal(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

fn escape(text: &str, mut replacement: impl FnMut(char) -> String) -> String {
    let mut escaped = String::with_capacity(text.len());
    for c in text.chars() {
        if steers_a_terminal(c) {
            escaped += &replacement(c);
        } else {
            escaped.push(c);
        }
    }
    escaped
}

/// Text that stays text, on one line.
pub fn plain(text: impl Display) -> String {
    escape(&text.to_string(), |c| c.escape_default().to_string())
}

pub fn styled(style: Style, text: impl Display) -> String {
    format!("{style}{}{style:#}", plain(text))
}

/// Returns false if the reader has gone, which is no error.
pub fn print(text: &str) -> Result<bool> {
    let mut stdout = anstream::stdout().lock();
    match stdout
        .write_all(text.as_bytes())
        .and_then(|()| stdout.flush())
    {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(false),
        written => written.map(|()| true).context("cannot write the output"),
    }
}

pub fn warn(problem: impl Display) {
    cni::warn(plain(problem));
}

/// For a failure that may recur, and is told only when it is news.
#[derive(Default)]
pub struct Recurring(Option<String>);

impl Recurring {
    pub fn report<T>(&mut self, outcome: Result<T>) -> Option<T> {
        let words = outcome.as_ref().err().map(|error| format!("{error:#}"));
        if words != self.0 {
            words.iter().for_each(warn);
        }
        self.0 = words;
        outcome.ok()
    }
}

/// `COLUMNS`, or else the width of the terminal, if the output goes to one.
pub fn columns() -> Option<usize> {
    let asked = env::var("COLUMNS").ok().and_then(|text| text.parse().ok());
    let of_terminal = || terminal_size_of(io::stdout()).map(|(width, _)| width.0.into());
    asked.filter(|&columns| columns > 0).or_else(of_terminal)
}

/// Words after a label, in lines that hang from it.
pub fn labelled(label: &str, style: Style, words: &str) -> String {
    let indent = anstream::adapter::strip_str(label).to_string().len();
    let lines = wrap(&plain(words), WIDTH.saturating_sub(indent));
    let lines = Vec::from_iter(lines.iter().map(|line| styled(style, line)));
    format!("{label}{}\n", lines.join(&format!("\n{:indent$}", "")))
}

pub fn wrap(text: &str, width: usize) -> Vec<String> {
    let mut lines: Vec<String> = Vec::new();
    for word in text.split(' ') {
        match lines.last_mut() {
            Some(line) if line.chars().count() + word.chars().count() < width => {
                *line += &format!(" {word}");
            }
            _ => lines.push(word.into()),
        }
    }
    lines
}

pub fn json(value: &impl Serialize) -> Result<String> {
    Ok(harmless_json(&serde_json::to_string_pretty(value)?))
}

pub fn json_line(value: &impl Serialize) -> Result<String> {
    Ok(harmless_json(&serde_json::to_string(value)?))
}

/// JSON itself escapes only the first 32 characters, so a raw newline is layout.
fn harmless_json(json: &str) -> String {
    let replacement = |c| match c {
        '\n' => c.into(),
        _ => format!("\\u{:04x}", u32::from(c)),
    };
    escape(json, replacement) + "\n"
}

/// Aligns rows of cells that came from [`plain`] or [`styled`].
pub fn table<const N: usize>(rows: impl IntoIterator<Item = [String; N]>) -> Result<String> {
    let mut table = TabWriter::new(Vec::new()).ansi(true);
    for row in rows {
        writeln!(table, "{}", row.join("\t"))?;
    }
    let aligned = String::from_utf8(table.into_inner()?)?;
    Ok(aligned
        .lines()
        .flat_map(|line| [line.trim_end(), "\n"])
        .collect())
}

pub fn heading<const N: usize>(titles: [&str; N]) -> [String; N] {
    titles.map(|title| styled(STRONG, title))
}

/// The first `limit` items, and a count of the rest.
pub fn at_most(limit: usize, items: &[String]) -> Vec<String> {
    let mut shown: Vec<_> = items.iter().take(limit).cloned().collect();
    if items.len() > limit {
        shown.push(format!("and {} more", items.len() - limit));
    }
    shown
}

pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

pub fn timestamp(unix_seconds: u64) -> String {
    const END_OF_9999: u64 = 253_402_300_799;
    let since_epoch = Duration::from_secs(unix_seconds.min(END_OF_9999));
    humantime::format_rfc3339_seconds(SystemTime::UNIX_EPOCH + since_epoch).to_string()
}

pub fn unix_seconds() -> u64 {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    now.as_secs()
}

/// How long ago that was, in one unit.
pub fn age(unix_seconds: u64) -> String {
    let seconds = self::unix_seconds().saturating_sub(unix_seconds);
    let units = [(86_400, 'd'), (3_600, 'h'), (60, 'm')];
    let unit = units.into_iter().find(|&(length, _)| seconds >= 2 * length);
    let (length, letter) = unit.unwrap_or((1, 's'));
    format!("{}{letter}", seconds / length)
}

pub fn exit_code(all_is_well: bool) -> ExitCode {
    if all_is_well {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOSTILE: &str = "a\x1b[2J\n\t\u{9b}\u{202e}é";

    #[test]
    fn a_callers_text_cannot_steer_the_terminal() {
        assert_eq!(plain(HOSTILE), r"a\u{1b}[2J\n\t\u{9b}\u{202e}é");
    }

    #[test]
    fn json_is_harmless_and_reads_back_unchanged() {
        let line = json_line(&HOSTILE).unwrap();
        assert!(!line.trim_end().contains(steers_a_terminal), "{line:?}");
        assert_eq!(serde_json::from_str::<String>(&line).unwrap(), HOSTILE);
    }

    #[test]
    fn any_time_in_a_journal_can_be_printed() {
        assert_eq!(timestamp(0), "1970-01-01T00:00:00Z");
        assert_eq!(timestamp(u64::MAX), "9999-12-31T23:59:59Z");
        assert_eq!(age(u64::MAX), "0s");
    }
}
