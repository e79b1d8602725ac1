//! Holdfast's plugins, a folder each. A plugin reads its keys and plans edits; the engine does the rest.

pub mod bandwidth;
pub mod bridge;
pub mod checkpoint;
pub mod dhcp;
pub mod dummy;
pub mod firewall;
pub mod host_device;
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
pub mod tap;
#[cfg(test)]
mod testing;
pub mod tuning;
pub mod vlan;
mod vocabulary;
pub mod vrf;

use model::{Definition, Part};
pub use program::serve;
use settings::Vocabulary;
pub use vocabulary::bad_values;

macro_rules! plugins {
    ($($folder:ident),*) => {
        /// Every plugin, in the order in which a list may have them.
        pub const ALL: &[&Definition] = &[$(&$folder::DEFINITION),*];

        /// Their keys. It holds no definition, so that no plugin's program has to carry the others.
        pub const VOCABULARY: &[Vocabulary] = &[$(Vocabulary {
            plugin: $folder::DEFINITION.name,
            keys: $folder::KEYS,
            is_ipam: matches!($folder::DEFINITION.part, Part::Leases),
        }),*];
    };
}

plugins![
    static_ipam,
    dhcp,
    loopback,
    host_local,
    bridge,
    ptp,
    macvlan,
    ipvlan,
    vlan,
    host_device,
    tap,
    dummy,
    tuning,
    vrf,
    sbr,
    bandwidth,
    firewall,
    portmap,
    checkpoint
];

/// Those that `checkpoint` can run in its own process: all but itself, and the two that need no engine.
pub const BUILTINS: engine::Builtins = match ALL {
    [_static, _dhcp, between @ .., _checkpoint] => between,
    _ => &[],
};

pub fn named(name: &str) -> Option<&'static Definition> {
    ALL.iter().copied().find(|one| one.name == name)
}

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
        let names = Vec::from_iter(super::ALL.iter().map(|one| one.name));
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
