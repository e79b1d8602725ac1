//! Nothing is taken from a container that works, and nothing stays with one that has gone.

mod commands;
mod foreign_links;
mod growth;
mod in_process;
mod leftovers;
mod newer_journals;
mod ports;
mod reclaim;
mod repair;
mod sticky;
mod support;
mod two_networks;
