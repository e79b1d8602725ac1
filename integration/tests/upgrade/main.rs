//! Hosts that run the last release move to this one with their containers running.

mod claims;
mod journals;
mod output;
mod prober;
mod scene;
mod traffic;
