//! The plugins that Nomad's own list does without, but for `dhcp`.

mod bandwidth;
mod host_device;
mod lists;
mod mtu;
mod others;
mod promises;
mod ptp;
mod sbr;
mod stacked;
mod steps;
mod takeover;
mod tap;
mod tuning;
mod vrf;
