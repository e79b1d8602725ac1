//! What there can be to say about one configuration.

use std::path::Path;

use crate::doctor::{Finding, Severity};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Remark {
    Fails,
    CapabilityNotPassedOn,
    NoPortMappings,
    Misspelt,
    Overlap,
}

impl Remark {
    pub fn about(self, file: &Path, details: Vec<String>) -> Finding {
        let file = file.display();
        let (kind, summary, cause, fix) = match self {
            Self::Fails => (
                "config",
                format!("an ADD with {file} would fail"),
                "the file has a mistake, or the host lacks something that it names",
                "mend what is named above; if its plugins are elsewhere, say so with --cni-path",
            ),
            Self::CapabilityNotPassedOn => (
                "capability",
                format!("plugins inside checkpoint will not get what they ask for in {file}"),
                "a runtime fills in only the capabilities of the plugins that it runs itself",
                "add each to the \"capabilities\" of checkpoint",
            ),
            Self::NoPortMappings => (
                "capability",
                format!("no port can be published with {file}"),
                "a runtime gives its mappings only to a plugin that asks for them",
                "give portmap \"capabilities\": {\"portMappings\": true}",
            ),
            Self::Misspelt => (
                "misspelt",
                format!("some keys in {file} have no effect"),
                "each is close to a key of its plugin, and is not the same",
                "correct the keys",
            ),
            Self::Overlap => (
                "overlap",
                format!("a subnet in {file} is in use on another of the host's links"),
                "the host would have two routes to those addresses, and reach only one side",
                "give the network a subnet of its own",
            ),
        };
        Finding {
            severity: match self {
                Self::Fails => Severity::Error,
                _ => Severity::Warning,
            },
            kind,
            summary,
            details,
            cause,
            fix: fix.into(),
        }
    }
}
