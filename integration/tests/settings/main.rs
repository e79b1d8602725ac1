//! The settings file, and the keys that the reference plugins lack.

mod masquerade;
mod published_ports;
mod support;
