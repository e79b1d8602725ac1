//! Kubernetes, on two nodes. A cluster takes long to start, so a test takes one through many steps.

mod daemon_set;
mod host_pid;
mod life;
mod lists;
mod traffic;
