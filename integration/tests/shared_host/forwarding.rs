//! `firewall` writes the reference's two rules an address, in a form that iptables takes for its own.

use holdfast_integration::*;

use crate::support::*;

on_each_backend!(iptables_finds_and_prints_the_references_rules);

fn iptables_finds_and_prints_the_references_rules(host: Host) {
    let options = Host::options().plugins(Plugins::Reference);
    let theirs = need!(options.flavour(host.flavour()).start());
    theirs.launch(web_on(&dual_stack()));
    let web = host.launch(web_on(&dual_stack()));
    let forwarding = |host: &Host, program: &str| {
        host.sh(&format!("{program}-save -t filter | grep CNI-FORWARD"))
    };

    for (program, address) in [
        ("iptables", web.result().ipv4()),
        ("ip6tables", web.result().ipv6()),
    ] {
        assert_eq!(forwarding(&host, program), forwarding(&theirs, program));
        host.sh(&format!(
            "{program} -C FORWARD -m comment --comment 'CNI firewall plugin rules' -j CNI-FORWARD
             {program} -C CNI-FORWARD -m comment --comment 'CNI firewall plugin admin overrides' -j CNI-ADMIN
             {program} -C CNI-FORWARD -d {address} -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT
             {program} -C CNI-FORWARD -s {address} -j ACCEPT"
        ));
    }

    // Once iptables has written them in its own way, they are still known for ours.
    for program in ["iptables", "ip6tables"] {
        host.sh(&format!(
            "{program}-save > /run/saved; {program}-restore < /run/saved"
        ));
    }
    host.check_only(&web.attachment).unwrap();
    host.del(&web.attachment).unwrap();
    host.assert_clean();
}

/// Calls find their rules through an index in `/run`, which the reference's changes must outdate.
#[test]
fn a_container_that_the_reference_put_in_anothers_place_is_checked_and_removed() {
    let host = need!(Host::new());
    let network = ipv4().set("bridge", "ipMasq", false);
    let [stays, leaves] = ["stays", "leaves"].map(|id| host.launch(Attachment::new(&network, id)));
    need!(host.install_reference(&["bridge", "firewall", "host-local"]));
    host.del(&leaves.attachment).unwrap();
    let theirs = host.launch(Attachment::new(&network, "theirs"));
    host.install_ours();

    host.check_only(&theirs.attachment).unwrap();
    for workload in [&theirs, &leaves, &stays] {
        host.del(&workload.attachment).unwrap();
    }
    host.assert_clean();
}

#[test]
fn an_index_that_is_lost_damaged_or_old_changes_no_outcome() {
    let host = need!(Host::new());
    let first = host.launch(Attachment::new(&ipv4(), "first"));
    let index = "/run/holdfast/rules-*";
    host.sh(&format!("cp {index} /run/old"));
    for (number, damage) in [
        format!("rm {index}"),
        format!("printf 7777 | dd of=$(echo {index}) bs=1 seek=40 conv=notrunc status=none"),
        format!("truncate -s 40 {index}"),
        format!("cp /run/old {index}"),
    ]
    .iter()
    .enumerate()
    {
        let before = host.leftovers();
        let mut web = host.launch(Attachment::new(&ipv4(), &format!("web-{number}")));
        let attached = host.leftovers();

        host.sh(damage);
        host.check_only(&web.attachment).expect(damage);
        host.add(&mut web.attachment).expect(damage);
        assert_eq!(host.leftovers(), attached, "{damage}");

        host.sh(damage);
        host.del(&web.attachment).expect(damage);
        assert_eq!(host.leftovers(), before, "{damage}");
    }
    host.check_only(&first.attachment).unwrap();
}
