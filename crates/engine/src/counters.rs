//! How often things have happened since the boot, and when `watch` last looked.
//!
//! They are kept in `/run`. A full disk then cannot hide the failures that it causes, and a power cut
//! cannot set a count back part of the way, which Prometheus would read as a leap.

use std::path::{Path, PathBuf};

use model::{Part, Record};

use crate::attachment::Attachment;
use crate::error::best_effort;
use crate::{Host, Result, notes};

#[derive(Clone, Copy)]
pub enum Counter {
    Adds,
    Failures,
    Repairs,
    Reclaims,
}

impl Counter {
    pub fn read(self, host: &Host) -> Result<u64> {
        Ok(self.file(host).read()?)
    }

    pub(crate) fn increment(self, host: &Host) {
        best_effort(self.file(host).increment());
    }

    fn file(self, host: &Host) -> journal::Counter {
        let kind = match self {
            Self::Adds => "count-adds",
            Self::Failures => "count-failures",
            Self::Repairs => "count-repairs",
            Self::Reclaims => "count-reclaims",
        };
        journal::Counter::new(notes::run_path(host, kind, Path::new("")))
    }
}

/// One entry of a runtime's list.
#[derive(PartialEq, Eq)]
pub(crate) enum ListEntry<'a> {
    Plugin(&'a str),
    /// By its place among the record's chains.
    Chain(usize),
}

/// A runtime's ADD calls each entry of its list. Only the first that has recorded anything counts it.
pub(crate) fn count_add(attachment: &Attachment, entry: ListEntry) {
    if !attachment.is_beneath_a_call() && first_entry(&attachment.record) == Some(entry) {
        Counter::Adds.increment(attachment.host);
    }
}

fn first_entry(record: &Record) -> Option<ListEntry<'_>> {
    let step = record.steps.first();
    let is_a_chain = record.chains.first().is_some_and(|chain| {
        let input = chain.input.as_ref();
        let makes_interface = input.is_none_or(|input| input.inside(&record.id.ifname).is_none());
        let made_the_step = step.is_none_or(|step| {
            let mut plugins = chain.calls.iter().map(|call| &call.configured.plugin);
            plugins.any(|plugin| *plugin == step.plugin)
                || (step.edits.iter()).all(|edit| edit.part() == Part::FinalResult)
        });
        makes_interface || made_the_step
    });
    if is_a_chain {
        return Some(ListEntry::Chain(0));
    }
    step.map(|step| ListEntry::Plugin(&step.plugin))
}

fn look_path(host: &Host) -> PathBuf {
    notes::run_path(host, "looked", Path::new(""))
}

/// Notes that `watch` has looked at every attachment.
pub fn note_look(host: &Host, unix_seconds: u64) -> Result<()> {
    notes::make_directory(notes::run_directory())?;
    notes::replace(&look_path(host), &unix_seconds.to_string())
}

/// When it last did, in Unix seconds. `None` if it has not in this boot.
pub fn last_look(host: &Host) -> Result<Option<u64>> {
    Ok(notes::read(&look_path(host))?.parse().ok())
}
