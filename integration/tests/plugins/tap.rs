//! `tap`.

use holdfast_integration::*;
use serde_json::json;

use crate::lists::*;

fn on_bridge() -> Network {
    Network::new(
        "net",
        "1.0.0",
        [json!({"type": "tap", "bridge": "br0", "owner": 107, "multiQueue": true})],
    )
}

#[test]
fn it_is_a_port_of_the_containers_bridge_and_is_made_again_as_one() {
    let host = need!(Host::new());
    let container = host.container("web");
    container.sh("exec ip link add br0 up type bridge");
    let attachment = host.attach(web_on(&on_bridge()));
    for script in ["ip link delete eth0", "ip link set eth0 nomaster"] {
        container.sh(script);
        host.check_only(&attachment)
            .unwrap_err()
            .assert_mentions(&["eth0"]);
        host.sh("exec holdfast repair web");
        let link = container.link("eth0").unwrap();
        assert_eq!(
            (&link["master"], &link["address"]),
            (&json!("br0"), &json!(attachment.added().mac()))
        );
        assert_eq!(link["linkinfo"]["info_data"]["multi_queue"], true);
    }
    host.del(&attachment).unwrap();
    assert!(container.link("eth0").is_none() && container.link("br0").is_some());
}

#[test]
fn without_that_bridge_it_is_refused() {
    assert_refused(&need!(Host::new()), &on_bridge(), &["no bridge br0"]);
}
