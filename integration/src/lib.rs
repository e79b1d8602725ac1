//! Throwaway hosts for testing Holdfast with real packets.

mod skip;
pub mod tools;

pub use skip::Missing;
