//! Where the reference plugins work, Holdfast works, and it leaves the rest of the host alone.

mod admin_chains;
mod bridge;
mod exemptions;
mod forwarding;
mod gates;
mod gc;
mod host_ip;
mod localhost;
mod long_forward_chain;
mod marks;
mod moving_back;
mod native_rules;
mod no_programs;
mod routes;
mod run_directory;
mod saved_rulesets;
mod settings;
mod shared_chains;
mod stale_markers;
mod status;
mod support;
mod system_bus;
mod tampering;
mod udp_flows;
mod unreliable_programs;
