//! Whether the plugins take the values in the settings file.

use cni::{Config, Result};
use serde_json::json;
use settings::Overrides;

/// The file's values that would fail an ADD whatever the list, the first of each table.
pub fn bad_values(overrides: &Overrides) -> Vec<cni::Error> {
    let mut tables = Vec::from_iter(
        overrides
            .all
            .iter()
            .map(|one| (&*one.network, one.plugin.plugin)),
    );
    tables.sort_unstable();
    tables.dedup();
    let mut errors = Vec::new();
    for (network, plugin) in tables {
        let outcome = sample(network)
            .and_then(|config| overrides.read(plugin, &config, |config| read(plugin, config)));
        // A bad value for every network shows in each one's table.
        errors.extend(outcome.err().filter(|error| !errors.contains(error)));
    }
    errors
}

/// A list's entry that every plugin takes, and that has what any key needs beside it.
fn sample(network: &str) -> Result<Config> {
    let document = json!({
        "cniVersion": "1.1.0",
        "name": "sample",
        "ipam": {"type": "host-local"},
        "master": "eth0",
        "vrfname": "sample",
        "ingressRate": 8,
        "ingressBurst": 8,
        "egressRate": 8,
        "egressBurst": 8,
    });
    let mut config = Config::parse(document.to_string().as_bytes())?;
    config.network = network.into();
    Ok(config)
}

fn read(plugin: &str, config: &Config) -> Result<()> {
    crate::named(plugin).map_or(Ok(()), |definition| {
        (definition.read)(config, None).map(drop)
    })
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use cni::json;
    use serde_json::Value;

    use super::*;
    use crate::VOCABULARY;

    #[test]
    fn every_key_is_one_that_its_plugin_reads() {
        for vocabulary in VOCABULARY {
            read(vocabulary.plugin, &sample("net").unwrap()).unwrap();
            for key in vocabulary
                .keys
                .iter()
                .filter_map(|key| key.split('.').next())
            {
                let mut config = sample("net").unwrap();
                let section = match vocabulary.is_ipam {
                    true => &mut config.document["ipam"],
                    false => &mut config.document,
                };
                json::set(section, "subnet", "10.1.0.0/24".into());
                // No key takes a fraction.
                json::set(section, key, Value::from(0.5));
                let error = read(vocabulary.plugin, &config).expect_err(key);
                assert!(error.message.contains(key), "{key}: {error}");
            }
        }
    }

    #[test]
    fn every_key_in_the_manual_may_be_set() {
        let page = Path::new(env!("CARGO_MANIFEST_DIR")).join("../docs/configuration.md");
        let page = std::fs::read_to_string(page).unwrap();
        let mut count = 0;
        for section in page.split("\n## ") {
            let title = section.lines().next().unwrap();
            let plugins = VOCABULARY
                .iter()
                .filter(|one| title.split(" and ").any(|name| name == one.plugin));
            let known = Vec::from_iter(
                plugins
                    .flat_map(|one| one.keys)
                    .flat_map(|key| key.split('.')),
            );
            let rows = section
                .lines()
                .filter(|line| line.starts_with("| `") && !known.is_empty());
            let cells = rows.filter_map(|row| row.split('|').nth(1));
            for key in cells.flat_map(|cell| cell.split('`').skip(1).step_by(2)) {
                assert!(known.contains(&key), "{title} lacks {key}");
                count += 1;
            }
        }
        assert!(count > 50, "only {count} keys were found");
    }
}
