//! The chain's main job: the protocol, the traffic and the clean-up, on an undisturbed host.

mod bad_input;
mod del;
mod demo;
mod docs;
mod examples;
mod fast_path;
mod forwarding;
mod nomad;
mod ports;
mod protocol;

use holdfast_integration::Network;

fn ipv4() -> Network {
    Network::bridged("net", &["10.1.0.0/24"])
}

fn ipv6() -> Network {
    Network::bridged("net", &["fd00:1::/64"])
}

fn dual_stack() -> Network {
    Network::bridged("net", &["10.1.0.0/24", "fd00:1::/64"])
}
