//! `dhcp` and its daemon, against dnsmasq. A scripted server does what that will not.

mod daemon;
mod losses;
mod promises;
mod scripted;
mod support;
mod takeover;
