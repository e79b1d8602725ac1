//! Holdfast's plugins, a folder each. A plugin reads its keys and plans edits; the engine does the rest.

pub mod bandwidth;
pub mod bridge;
pub mod checkpoint;
pub mod firewall;
pub mod host_local;
mod interface;
pub mod ipvlan;
pub mod loopback;
pub mod macvlan;
mod masquerade;
pub mod portmap;
mod program;
pub mod ptp;
pub mod sbr;
mod stacked;
pub mod static_ipam;
#[cfg(test)]
mod testing;
pub mod tuning;
mod vocabulary;

pub use program::serve;
pub use vocabulary::{VOCABULARY, bad_values};

/// Every plugin that `checkpoint` can run in its own process.
pub const BUILTINS: engine::chain::Builtins = &[
    &bandwidth::DEFINITION,
    &bridge::DEFINITION,
    &firewall::DEFINITION,
    &host_local::DEFINITION,
    &ipvlan::DEFINITION,
    &loopback::DEFINITION,
    &macvlan::DEFINITION,
    &portmap::DEFINITION,
    &ptp::DEFINITION,
    &sbr::DEFINITION,
    &tuning::DEFINITION,
];

#[cfg(test)]
mod tests {
    use std::fs;
    use std::path::{Path, PathBuf};

    fn files_under(path: &Path) -> Vec<PathBuf> {
        match fs::read_dir(path) {
            Ok(entries) => (entries.flat_map(|one| files_under(&one.unwrap().path()))).collect(),
            Err(_) => vec![path.into()],
        }
    }

    #[test]
    fn neither_the_engine_nor_the_model_names_a_plugin() {
        let ours = super::BUILTINS.iter().map(|one| one.name);
        let others = ["checkpoint", "dhcp", "static"];
        let names = Vec::from_iter(ours.chain(others));
        let crates = Path::new(env!("CARGO_MANIFEST_DIR")).join("../crates");
        for file in ["engine/src", "model/src"]
            .iter()
            .flat_map(|one| files_under(&crates.join(one)))
        {
            let source = fs::read_to_string(&file).unwrap();
            for name in &names {
                assert!(
                    !source.contains(&format!("{name:?}")),
                    "{file:?} names {name}"
                );
            }
        }
    }
}
