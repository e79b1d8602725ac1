//! What a runtime hands to a plugin: the environment and standard input.

use std::path::Path;
use std::{env, fmt};

use kernel::Namespace;
use serde_json::Value;

use crate::args::parse_boolean;
use crate::error::excerpt;
use crate::identity::{CONTAINER_ID_LIMIT, NETWORK_NAME_LIMIT, is_name, name_rule};
use crate::json::{self, Field};
use crate::{Args, AttachmentId, CniResult, Code, Error, LinkName, Result, Version};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verb {
    Add,
    Del,
    Check,
    Gc,
    Status,
}

impl Verb {
    pub(crate) fn parse(command: &str) -> Result<Self> {
        let verbs = [Self::Add, Self::Del, Self::Check, Self::Gc, Self::Status];
        let verb = verbs.into_iter().find(|verb| verb.to_string() == command);
        verb.ok_or_else(|| {
            bad_variable(
                "CNI_COMMAND",
                command,
                "ADD, DEL, CHECK, GC, STATUS or VERSION",
            )
        })
    }

    /// The first version of the specification that has this verb.
    pub fn since(self) -> Version {
        match self {
            Self::Add | Self::Del => Version::OLDEST,
            Self::Check => Version::CHECK,
            Self::Gc | Self::Status => Version::NEWEST,
        }
    }
}

impl fmt::Display for Verb {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Add => "ADD",
            Self::Del => "DEL",
            Self::Check => "CHECK",
            Self::Gc => "GC",
            Self::Status => "STATUS",
        })
    }
}

/// One plugin's configuration, of a known version and with a valid name.
#[derive(Clone, Debug)]
pub struct Config {
    pub version: Version,
    pub network: String,
    pub document: Value,
    /// `CNI_PATH` and `CNI_ARGS`, for the plugins that this one runs.
    pub(crate) search_path: String,
    pub(crate) args: String,
}

impl Config {
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let document = json::parse("the network configuration", bytes)?;
        let root = Field::root(&document);
        let version = Version::of(&root)?;
        let name = root.get("name");
        let network = name
            .text()?
            .filter(|name| is_name(name, NETWORK_NAME_LIMIT));
        let network = network.ok_or_else(|| {
            name.invalid(format_args!(
                "a network name of {}",
                name_rule(NETWORK_NAME_LIMIT)
            ))
        })?;
        Ok(Self {
            version,
            network: network.into(),
            document,
            search_path: String::new(),
            args: String::new(),
        })
    }

    pub fn root(&self) -> Field<'_> {
        Field::root(&self.document)
    }

    pub fn get(&self, key: &str) -> Field<'_> {
        self.root().get(key)
    }

    /// What the plugins before this one made.
    pub fn previous(&self) -> Result<Option<CniResult>> {
        let field = self.get("prevResult");
        field.is_set().then(|| CniResult::read(&field)).transpose()
    }

    /// The same, for a call that cannot do without.
    pub fn require_previous(&self) -> Result<CniResult> {
        self.previous()?.ok_or_else(missing_previous)
    }

    /// Whether it has a rate limit, in the keys that the CNI conventions give for one.
    pub fn limits_rates(&self) -> bool {
        let limits = [
            self.get("runtimeConfig").get("bandwidth"),
            self.get("ingressRate"),
            self.get("egressRate"),
        ];
        limits.iter().any(Field::is_set)
    }

    /// The attachments that GC must keep; `None` if the runtime named none. CRI-O sends `null` for
    /// networks that are in use, so that cannot mean that all may go.
    pub fn valid_attachments(&self) -> Result<Option<Vec<AttachmentId>>> {
        let root = self.root();
        let mut valid = Vec::new();
        // The second key is a misprint in the specification that libcni sends too.
        for key in ["cni.dev/valid-attachments", "cni.dev/attachments"] {
            valid.extend(root.get(key).each(|entry| self.listed(&entry))?);
        }
        Ok((!valid.is_empty()).then_some(valid))
    }

    /// An entry that cannot be read fails GC: skipping it would remove its attachment.
    fn listed(&self, entry: &Field) -> Result<AttachmentId> {
        let names = entry
            .get("containerID")
            .text()?
            .zip(entry.get("ifname").text()?);
        names
            .and_then(|(container, ifname)| AttachmentId::new(&self.network, container, ifname))
            .ok_or_else(|| entry.invalid("a valid containerID and ifname"))
    }
}

/// The error of a plugin that has been put first in its list, and cannot be.
pub fn missing_previous() -> Error {
    Code::INVALID_CONFIG.because(
        "prevResult is missing: expected the result of the chain so far, as this must be called as \
         a chained plugin",
    )
}

/// The attachment that a call is about.
#[derive(Clone, Debug)]
pub struct Target {
    pub id: AttachmentId,
    /// The path of the container's network namespace. DEL may leave it empty.
    pub sandbox: String,
    pub args: Args,
}

impl Target {
    pub(crate) fn from_environment(verb: Verb, config: &Config) -> Result<Self> {
        let container = variable("CNI_CONTAINERID")?;
        if !is_name(&container, CONTAINER_ID_LIMIT) {
            return Err(bad_variable(
                "CNI_CONTAINERID",
                &container,
                &name_rule(CONTAINER_ID_LIMIT),
            ));
        }
        let ifname = variable("CNI_IFNAME")?;
        if LinkName::new(&ifname).is_none() {
            return Err(bad_variable("CNI_IFNAME", &ifname, LinkName::RULE));
        }
        let sandbox = variable("CNI_NETNS")?;
        if sandbox.is_empty() && verb != Verb::Del {
            return Err(bad_variable("CNI_NETNS", &sandbox, NAMESPACE_RULE));
        }
        if Namespace::is_current(Path::new(&sandbox))
            && parse_boolean(&variable("CNI_NETNS_OVERRIDE")?) != Some(true)
        {
            return Err(Code::HOST_NAMESPACE.because(format_args!(
                "CNI_NETNS is {sandbox:?}, the host's own network namespace: expected a container's"
            )));
        }
        let args = Args(config.args.clone());
        Ok(Self {
            id: AttachmentId {
                network: config.network.clone(),
                container,
                ifname,
            },
            sandbox,
            args,
        })
    }

    /// The container's namespace, if it is still there.
    pub fn find_namespace(&self) -> Result<Option<Namespace>> {
        Ok(Namespace::open(Path::new(&self.sandbox))?)
    }

    pub fn namespace(&self) -> Result<Namespace> {
        self.find_namespace()?
            .ok_or_else(|| bad_variable("CNI_NETNS", &self.sandbox, NAMESPACE_RULE))
    }
}

const NAMESPACE_RULE: &str = "the path of a network namespace";

/// An environment variable; empty if it is unset.
pub(crate) fn variable(name: &str) -> Result<String> {
    let value = env::var_os(name).unwrap_or_default();
    value
        .into_string()
        .map_err(|value| bad_variable(name, &value.to_string_lossy(), "UTF-8"))
}

fn bad_variable(name: &str, value: &str, expected: &str) -> Error {
    let found = if value.is_empty() {
        "missing".into()
    } else {
        format!("{:?}", excerpt(value))
    };
    Code::INVALID_ENVIRONMENT.because(format_args!("{name} is {found}: expected {expected}"))
}
