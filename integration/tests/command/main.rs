//! The `holdfast` command, and the ways in which it and the plugins get onto a host.

mod docker;
mod doctor;
mod doctor_causes;
mod doctor_configs;
mod gc;
mod install;
mod listing;
mod metrics;
mod names;
mod owners;
mod packaging;
mod repair;
mod support;
mod terminal;
mod uninstall;
mod watch;
mod watch_delegates;
mod watch_in_a_pod;
