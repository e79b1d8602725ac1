//! `holdfast adopt` and `holdfast hand-back`, with containers running.

mod adopt;
mod hand_back;
#[path = "../upgrade/prober.rs"]
mod prober;
mod round_trip;
mod support;
