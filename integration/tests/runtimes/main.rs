//! Holdfast under real container runtimes, inside throwaway hosts.
//!
//! A runtime's "running" proves nothing, so every test ends by asking the task itself,
//! through its published port. These tests need real root, for cgroups.

mod connect;
mod containerd;
mod kubernetes;
mod nomad;
mod podman;
mod rig;
mod systemd;
