//! `[networks.NAME.PLUGIN]`: keys that win over those of a list.

use cni::Config;
use cni::json::{self, Field};
use serde_json::{Map, Value};

use crate::file::Entry;
use crate::general::Setting;
use crate::spelling::{self, Misspelling};
use crate::{Problem, Source};

pub(crate) const TABLE: &str = "networks";
const EVERY_NETWORK: &str = "*";
const IPAM: &str = "ipam";
/// What the specification gives every plugin of a list.
const PROTOCOL_KEYS: [&str; 6] = [
    "args",
    "capabilities",
    "cniVersion",
    "name",
    "runtimeConfig",
    "type",
];

/// The keys that one plugin reads.
pub struct Vocabulary {
    pub plugin: &'static str,
    /// Dotted, as in `ranges.subnet`. One with none below it may hold any.
    pub keys: &'static [&'static str],
    /// Whether they go inside `ipam`.
    pub is_ipam: bool,
}

#[derive(Clone)]
pub struct Override {
    /// A name, or `*`.
    pub network: String,
    pub plugin: &'static Vocabulary,
    pub keys: Vec<String>,
    pub value: Value,
    pub source: Source,
}

#[derive(Clone)]
pub struct Overrides {
    plugins: &'static [Vocabulary],
    /// In the order of the file.
    pub all: Vec<Override>,
}

impl Overrides {
    pub(crate) fn new(plugins: &'static [Vocabulary]) -> Self {
        Self {
            plugins,
            all: Vec::new(),
        }
    }

    /// A plugin that reads this key.
    pub(crate) fn plugin_with(&self, key: &str) -> Option<&'static str> {
        let mut plugins = self.plugins.iter();
        Some(plugins.find(|plugin| plugin.has(key))?.plugin)
    }

    pub(crate) fn take(&mut self, entry: Entry) -> Result<(), Problem> {
        let network = entry.keys.get(1).filter(|name| *name != EVERY_NETWORK);
        let problem = |reason: String| Problem {
            network: network.cloned(),
            error: entry.source.refuses(reason),
        };
        let [_, network, plugin, key, below @ ..] = entry.keys.as_slice() else {
            let key = entry.keys.join(".");
            let reason = format!("{key} is no setting: expected keys under [networks.NAME.PLUGIN]");
            // What looks like a network's name may be a plugin's.
            return Err(Problem::of_all(entry.source.refuses(reason)));
        };
        let plugin = self.plugin_named(plugin).map_err(problem)?;
        let keys = [std::slice::from_ref(key), below].concat();
        let mut document = Value::Null;
        set_at(&mut document, &keys, entry.value.clone());
        if let Some(misspelling) = self.misspellings_for(plugin, &[], &document).first() {
            return Err(problem(format!("for {}, {misspelling}", plugin.plugin)));
        }
        if !plugin.has(key) {
            let advice = match (Setting::with_key(key), self.plugin_with(key)) {
                (Some(_), _) => "put it above the first table".into(),
                (None, Some(other)) => format!("{other} has it"),
                (None, None) => "remove it".into(),
            };
            return Err(problem(format!(
                "{} has no key {key}: {advice}",
                plugin.plugin
            )));
        }
        self.all.push(Override {
            network: network.clone(),
            plugin,
            keys,
            value: entry.value,
            source: entry.source,
        });
        Ok(())
    }

    fn plugin_named(&self, name: &str) -> Result<&'static Vocabulary, String> {
        let mut plugins = self.plugins.iter();
        let found = plugins.find(|one| one.plugin.eq_ignore_ascii_case(name));
        found.ok_or_else(|| {
            let likely = spelling::likely(name, self.plugins.iter().map(|one| one.plugin));
            let advice = likely.map_or(
                "expected [networks.NAME.PLUGIN], with a name that has dots in quotes".into(),
                |likely| format!("did you mean {likely}?"),
            );
            format!("{name} is none of Holdfast's plugins: {advice}")
        })
    }

    /// The likely mistakes in the entry of a list for one of our plugins.
    pub fn misspellings(&self, plugin: &str, entry: &Value) -> Vec<Misspelling> {
        let plugin = self.plugin_named(plugin).into_iter();
        (plugin.flat_map(|plugin| self.misspellings_for(plugin, &PROTOCOL_KEYS, entry))).collect()
    }

    fn misspellings_for(
        &self,
        plugin: &Vocabulary,
        also: &[&'static str],
        entry: &Value,
    ) -> Vec<Misspelling> {
        let mut found = spelling::misspellings(entry, &[plugin.keys, also].concat());
        let ipam = Field::root(entry).get(IPAM);
        if let Some(section) = ipam.raw().filter(|_| plugin.has(IPAM)) {
            let named = ipam_named_in(entry);
            let may_be_it =
                |one: &&Vocabulary| one.is_ipam && named.is_none_or(|name| name == one.plugin);
            let keys = self
                .plugins
                .iter()
                .filter(may_be_it)
                .flat_map(|one| one.keys);
            let keys = Vec::from_iter(keys.copied().chain(["type"]));
            let inner = spelling::misspellings(section, &keys);
            found.extend(inner.into_iter().map(|one| one.inside(IPAM)));
        }
        found
    }

    /// `config` with the file's keys for that plugin; `None` if there are none.
    pub fn apply(&self, plugin: &str, config: &Config) -> Option<Config> {
        let overrides = self.of_network(&config.network);
        if overrides.is_empty() {
            return None;
        }
        let (config, applied) = overlay(plugin, config, overrides);
        (!applied.is_empty()).then_some(config)
    }

    /// Has `read` read `config` with the file's keys. An error that they cause names their line.
    pub fn read<T>(
        &self,
        plugin: &str,
        config: &Config,
        read: impl Fn(&Config) -> cni::Result<T>,
    ) -> cni::Result<T> {
        let overrides = self.of_network(&config.network);
        if overrides.is_empty() {
            return read(config);
        }
        let (changed, applied) = overlay(plugin, config, overrides);
        read(&changed).map_err(|error| {
            // The one to blame is the first with which this error appears.
            let error_with = |count| {
                let first = applied.iter().copied().take(count).collect();
                read(&overlay(plugin, config, first).0).err()
            };
            let count =
                (0..applied.len()).rfind(|&count| error_with(count).as_ref() != Some(&error));
            match count.and_then(|count| applied.get(count)) {
                Some(culprit) => culprit.source.refuses(&error),
                None => error,
            }
        })
    }

    /// The same for a running container, which is read as its list has it if the file is at fault.
    pub fn read_leniently<T>(
        &self,
        plugin: &str,
        config: &Config,
        read: impl Fn(&Config) -> cni::Result<T>,
    ) -> cni::Result<T> {
        match self.apply(plugin, config).map(|changed| read(&changed)) {
            Some(Err(error)) => read(config).map_err(|_| error),
            Some(read) => read,
            None => read(config),
        }
    }

    /// In the order in which they are applied, so that the later wins.
    fn of_network(&self, network: &str) -> Vec<&Override> {
        // Names that differ only in case are two networks, if the file has both.
        let has_exact = self.all.iter().any(|one| one.network == network);
        let is_named = |one: &Override| match has_exact {
            true => one.network == network,
            false => one.network.eq_ignore_ascii_case(network),
        };
        let fits = |one: &&Override| one.network == EVERY_NETWORK || is_named(one);
        let mut overrides = Vec::from_iter(self.all.iter().filter(fits));
        overrides.sort_by_key(|one| (is_named(one), one.plugin.is_ipam));
        overrides
    }
}

impl Vocabulary {
    fn has(&self, key: &str) -> bool {
        spelling::keys_in(self.keys).any(|known| known.eq_ignore_ascii_case(key))
    }
}

fn ipam_named_in(entry: &Value) -> Option<&str> {
    Field::root(entry).get(IPAM).get("type").raw()?.as_str()
}

/// Applies those of `overrides` that are for `plugin` or for its IPAM plugin, and returns them.
fn overlay<'o>(
    plugin: &str,
    config: &Config,
    mut overrides: Vec<&'o Override>,
) -> (Config, Vec<&'o Override>) {
    let mut config = config.clone();
    overrides.retain(|one| {
        let Vocabulary {
            plugin: owner,
            is_ipam,
            ..
        } = *one.plugin;
        let is_for_it = owner == plugin || ipam_named_in(&config.document) == Some(owner);
        if is_for_it {
            let section = is_ipam.then(|| IPAM.to_owned());
            let keys = Vec::from_iter(section.into_iter().chain(one.keys.iter().cloned()));
            set_at(&mut config.document, &keys, one.value.clone());
        }
        is_for_it
    });
    (config, overrides)
}

/// Sets a value inside objects, which keep their other members.
fn set_at(document: &mut Value, keys: &[String], value: Value) {
    let Some((key, below)) = keys.split_first() else {
        *document = value;
        return;
    };
    if !document.is_object() {
        *document = Map::new().into();
    }
    let mut inner = Field::root(document)
        .get(key)
        .raw()
        .cloned()
        .unwrap_or_default();
    set_at(&mut inner, below, value);
    json::set(document, key, inner);
}
