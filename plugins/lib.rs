//! Holdfast's plugins, a folder each. A plugin reads its keys and plans edits; the engine does the rest.

pub mod bridge;
pub mod checkpoint;
pub mod firewall;
pub mod host_local;
pub mod loopback;
pub mod portmap;
mod program;
#[cfg(test)]
mod testing;

pub use program::serve;

/// Every plugin that `checkpoint` can run in its own process.
pub const BUILTINS: engine::chain::Builtins = &[
    &bridge::DEFINITION,
    &firewall::DEFINITION,
    &host_local::DEFINITION,
    &loopback::DEFINITION,
    &portmap::DEFINITION,
];
