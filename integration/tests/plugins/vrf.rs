//! `vrf`.

use holdfast_integration::*;
use serde_json::json;

use crate::lists::*;

fn host() -> Result<Option<Host>, Missing> {
    let host = Host::new()?;
    if host.has_links("vrf") {
        return Ok(Some(host));
    }
    assert_refused(&host, &ptp().in_vrf(), &["vrf", "not supported"]);
    Ok(None)
}

#[test]
fn both_families_keep_their_routes_whoever_made_the_interface() {
    for is_foreign in [false, true] {
        let Some(host) = need!(host()) else { return };
        if is_foreign {
            need!(host.install_reference(&["ptp"]));
        }
        let web = host.launch(web_on(&ptp().in_vrf()));
        assert_has_traffic(&host, &web);
        assert!(web.container.ip("route show table main").is_empty());
        if !is_foreign {
            assert_restores(&host, &web, &["not in the VRF blue"], || {
                drop(web.container.sh("exec ip link delete blue"))
            });
        }
        host.del(&web.attachment).unwrap();
        assert_gone(&host, &web.container);
    }
}

#[test]
fn two_networks_share_one_by_its_name_and_it_goes_with_the_last() {
    let Some(host) = need!(host()) else { return };
    let container = host.container("web");
    let on = |number: u8, keys| {
        let range = json!([{"subnet": format!("10.{number}.0.0/24")}]);
        let network = Network::routed(&format!("net{number}"), &[range]).then(keys);
        Attachment::new(&network, "web").ifname(&format!("net{number}"))
    };
    let named = |name| json!({"type": "vrf", "vrfname": name});
    let [first, second, _] = [(1, "blue"), (2, "blue"), (3, "red")]
        .map(|(number, name)| host.attach(on(number, named(name))));
    let table = |name| {
        container
            .link(name)
            .map(|link| link["linkinfo"]["info_data"]["table"].clone())
    };
    assert_eq!(
        [table("blue"), table("red")],
        [Some(json!(1)), Some(json!(2))]
    );

    let mut odd = on(4, json!({"type": "vrf", "vrfname": "blue", "table": 9}));
    host.add(&mut odd)
        .unwrap_err()
        .assert_mentions(&["blue", "no VRF with the routing table 9"]);
    host.del(&odd).unwrap();
    host.del(&first).unwrap();
    host.check_only(&second).unwrap();
    host.del(&second).unwrap();
    assert_eq!([table("blue"), table("red")], [None, Some(json!(2))]);
}
