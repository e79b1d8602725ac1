//! Plans that serve several owners at once, against a real kernel.

// Helpers of tests may panic too, which clippy allows only inside a test function.
#![allow(clippy::unwrap_used)]

mod growth;
mod handover;
mod lookups;
mod stale_markers;
mod support;
