//! What the tests of this binary share.

use holdfast_integration::*;

pub const SUBNET_V4: &str = "10.1.0.0/24";
pub const SUBNET_V6: &str = "fd00:1::/64";

pub fn dual_stack() -> Network {
    Network::bridged("net", &[SUBNET_V4, SUBNET_V6]).at_version("1.0.0")
}

/// The container `web`, with its server published on 8080.
pub fn web_on(network: &Network) -> Attachment {
    Attachment::new(network, "web").port(8080, SERVED_PORT)
}

pub fn lose_the_journal(host: &Host) {
    assert!(!host.journals().is_empty());
    host.sh(&format!("exec rm -r {STATE_DIR}"));
}
