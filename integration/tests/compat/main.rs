//! Holdfast as a drop-in: every setting of the reference plugins, and their hosts taken over.

mod bridge;
mod cost;
mod dhcp;
mod differential;
mod firewall;
mod firewalld;
mod foreign_ipam;
mod host_local;
mod iptables;
mod loopback;
mod mixed;
mod other_rules;
mod portmap;
mod refusals;
mod spelling;
mod support;
mod takeover;
mod vlan;
