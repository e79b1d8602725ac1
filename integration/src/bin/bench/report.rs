//! The results as Markdown, and the files that they go to.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result};

use crate::samples::figure;

const PAGE: &str = "performance.md";
const PLOT: &str = "performance.svg";
const BEGIN: &str = "<!-- begin results -->";
const END: &str = "<!-- end results -->";

pub struct Table {
    caption: String,
    rows: Vec<Vec<String>>,
}

impl Table {
    pub fn new(caption: impl Into<String>, header: &[&str]) -> Self {
        let rule = (0..header.len()).map(|column| if column == 0 { "---" } else { "--:" });
        let header = header.iter().copied().map(String::from);
        Self {
            caption: caption.into(),
            rows: vec![header.collect(), rule.map(String::from).collect()],
        }
    }

    pub fn row(&mut self, label: impl ToString, cells: impl IntoIterator<Item = String>) {
        let row = [label.to_string()].into_iter().chain(cells);
        self.rows.push(row.collect());
    }

    fn markdown(&self) -> String {
        let line = |row: &Vec<String>| format!("| {} |", row.join(" | "));
        let lines: Vec<_> = self.rows.iter().map(line).collect();
        format!("{}\n\n{}", self.caption, lines.join("\n"))
    }
}

#[derive(Clone, Copy)]
pub enum Goal {
    AtLeast(f64),
    AtMost(f64),
    Under(f64),
}

/// A measured value to hold against a goal.
#[derive(Clone, Copy)]
pub enum Measured {
    Ratio(f64),
    /// The peer was stopped before it had finished.
    RatioAbove(f64),
    Megabytes(f64),
    Seconds(f64),
}

pub struct Report {
    setting: String,
    tables: Vec<Table>,
    targets: Table,
    notes: BTreeSet<String>,
    plot: Option<String>,
}

impl Report {
    pub fn new(setting: String) -> Self {
        Self {
            setting,
            tables: Vec::new(),
            targets: Table::new("### Targets", &["Work", "Target", "Measured", "Verdict"]),
            notes: BTreeSet::new(),
            plot: None,
        }
    }

    pub fn table(&mut self, table: Table) {
        self.tables.push(table);
    }

    pub fn note(&mut self, note: impl Into<String>) {
        self.notes.insert(note.into());
    }

    pub fn plot(&mut self, svg: String) {
        self.plot = Some(svg);
    }

    pub fn target(&mut self, work: impl ToString, measured: Measured, goal: Goal) {
        let (prefix, value, unit) = match measured {
            Measured::Ratio(value) => ("", value, "×"),
            Measured::RatioAbove(value) => ("over ", value, "×"),
            Measured::Megabytes(value) => ("", value, " MB"),
            Measured::Seconds(value) => ("", value, " s"),
        };
        let (words, limit, is_met) = match goal {
            Goal::AtLeast(limit) => ("at least", limit, value >= limit),
            Goal::AtMost(limit) => ("at most", limit, value <= limit),
            Goal::Under(limit) => ("under", limit, value < limit),
        };
        let verdict = match measured {
            _ if is_met => "met",
            Measured::RatioAbove(_) => "unknown",
            _ => "**missed**",
        };
        let cells = [
            format!("{words} {limit}{unit}"),
            format!("{prefix}{}{unit}", figure(value)),
            verdict.to_owned(),
        ];
        self.targets.row(work, cells);
    }

    pub fn markdown(&self) -> String {
        format!("{}\n\n{}", self.figures(), self.targets.markdown())
    }

    /// What the manual gets, which has no use for our targets.
    fn figures(&self) -> String {
        let mut blocks = vec![self.setting.clone()];
        blocks.extend(self.notes.iter().cloned());
        if self.plot.is_some() {
            blocks.push(format!("![The times of ADD, CHECK and DEL]({PLOT})"));
        }
        blocks.extend(self.tables.iter().map(Table::markdown));
        blocks.join("\n\n")
    }

    pub fn save(&self, directory: &Path) -> Result<()> {
        self.write(directory, self.markdown() + "\n")
    }

    /// Replaces the marked region of the page in `directory`.
    pub fn publish(&self, directory: &Path) -> Result<()> {
        let page = fs::read_to_string(directory.join(PAGE))?;
        let (before, rest) = page.split_once(BEGIN).context("no first marker")?;
        let (_, after) = rest.split_once(END).context("no last marker")?;
        let results = self.figures();
        let page = format!("{before}{BEGIN}\n\n{results}\n\n{END}{after}");
        self.write(directory, page)
    }

    fn write(&self, directory: &Path, page: String) -> Result<()> {
        if let Some(plot) = &self.plot {
            fs::write(directory.join(PLOT), plot)?;
        }
        Ok(fs::write(directory.join(PAGE), page)?)
    }
}
