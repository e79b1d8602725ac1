//! The settings file, and the keys that the reference plugins lack.

mod command;
mod file;
mod masquerade;
mod mistakes;
mod published_ports;
mod support;
