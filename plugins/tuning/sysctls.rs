//! The sysctls that a list asks for, and which of them it may.

use std::path::Path;

use cni::json::Field;
use cni::{Code, Error, Result};
use kernel::sysctl::Reading;
use model::{Facts, Sysctl};
use regex_lite::Regex;

/// A regular expression a line. If the file is there, each key must match one.
pub const ALLOW_LIST: &str = "/etc/cni/tuning/allowlist.conf";

/// Some kernels show these in every namespace, although each is the whole machine's.
const GLOBAL: [&str; 5] = [
    "ipv4/tcp_allowed_congestion_control",
    "netfilter/nf_conntrack_buckets",
    "netfilter/nf_conntrack_expect_max",
    "netfilter/nf_conntrack_max",
    "netfilter/nf_hooks_lwtunnel",
];

/// Stands for the name of the container's interface.
const PLACEHOLDER: &str = "IFNAME";

pub struct Sysctls(Vec<Entry>);

struct Entry {
    key: String,
    /// Below `/proc/sys/net`, and still with any placeholder. It has no dot, so it cannot lead out.
    path: String,
    value: String,
}

impl Sysctls {
    /// Of two values for one sysctl, the later counts.
    pub fn read(objects: [Field; 2]) -> Result<Self> {
        let mut entries = Vec::new();
        for object in objects {
            for (key, field) in object.members()? {
                let parts = Vec::from_iter(key.split(['.', '/']).filter(|part| !part.is_empty()));
                let path = match parts.split_first() {
                    Some((&"net", rest)) if !rest.is_empty() && !key.contains('\0') => {
                        rest.join("/")
                    }
                    _ => return Err(field.invalid("a key that starts with \"net.\"")),
                };
                let value = field.text()?.unwrap_or_default().into();
                let key = key.into();
                entries.push(Entry { key, path, value });
            }
        }
        Ok(Self(entries))
    }

    pub fn plan(&self, recorded: &[Sysctl], facts: &Facts) -> Result<Vec<Sysctl>> {
        let mut sysctls = Vec::new();
        if self.0.is_empty() {
            return Ok(sysctls);
        }
        let allowed = read_allow_list(facts)?;
        for entry in &self.0 {
            let is_allowed =
                |patterns: &Vec<Regex>| patterns.iter().any(|one| one.is_match(&entry.key));
            if !allowed.as_ref().is_none_or(is_allowed) {
                return Err(entry.refusal(&format!("no line of {ALLOW_LIST} allows it")));
            }
            let path = entry.path.replacen(PLACEHOLDER, &facts.target.id.ifname, 1);
            if GLOBAL.contains(&&*path) {
                return Err(entry.refusal("it would change the whole machine"));
            }
            let value = entry.value.clone();
            let known = recorded.iter().find(|one| one.path == path);
            let replaced = match (known, facts.host.sysctl(&path)?) {
                (_, Reading::Absent) => {
                    return Err(entry.refusal("the container has no such sysctl"));
                }
                (Some(known), _) => known.replaced.clone(),
                (None, Reading::Value(present)) => Some(present),
                (None, Reading::Unreadable) => None,
            };
            let kept_as = known
                .filter(|one| one.value == value)
                .and_then(|one| one.kept_as.clone());
            sysctls.push(Sysctl {
                path,
                value,
                replaced,
                kept_as,
            });
        }
        Ok(sysctls)
    }
}

impl Entry {
    fn refusal(&self, why: &str) -> Error {
        let Self { key, value, .. } = self;
        Code::INVALID_CONFIG.because(format_args!(
            "cannot set the sysctl {key:?} to {value:?}: {why}"
        ))
    }
}

fn read_allow_list(facts: &Facts) -> Result<Option<Vec<Regex>>> {
    let Some(text) = facts.host.file(Path::new(ALLOW_LIST))? else {
        return Ok(None);
    };
    let pattern = |line| {
        Regex::new(line).map_err(|error| {
            Code::INVALID_CONFIG.because(format_args!(
                "{ALLOW_LIST} has {line:?}, which is no regular expression: {error}"
            ))
        })
    };
    let lines = text.lines().map(str::trim).filter(|line| !line.is_empty());
    lines.map(pattern).collect::<Result<_>>().map(Some)
}
