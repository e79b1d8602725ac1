//! A mistake in the file stops new containers, says where it is, and spares those that run.

use holdfast_integration::*;

use crate::support::*;

/// Each ends a file, on its third line, and comes with words of the error.
const MISTAKES: [(&str, &str); 5] = [
    ("\nbackend = iptables", "not valid TOML"),
    ("\nbackend = 'iptable'", "expected iptables or nftables"),
    (
        "[networks.net.bridge]\nisGatway = true",
        "did you mean isGateway?",
    ),
    ("[networks.net.bridge]\nmtu = 'big'", "mtu is \"big\""),
    (
        "[networks.'*'.bridge]\nipMasqExclude = ['10.0.0.0/33']",
        "10.0.0.0/33",
    ),
];
const STATE: &str = "state_dir = '/var/lib/elsewhere'\n";

#[test]
fn a_new_add_fails_with_the_place_and_is_logged_once() {
    for network in [dual_stack(), dual_stack().inside_checkpoint()] {
        let host = need!(Host::new());
        let _container = host.container("web");
        for (count, (mistake, words)) in MISTAKES.into_iter().enumerate() {
            host.write(SETTINGS_FILE, format!("\n{mistake}"));

            let refusal = host.add(&mut web_on(&network)).expect_err(mistake);

            refusal.assert_mentions(&[&format!("{SETTINGS_FILE}:3: "), words]);
            host.assert_clean();
            let log = host.sh("exec holdfast log --json");
            assert_eq!(log.matches("config.toml:3").count(), count + 1, "{log}");
            host.status(&network.clone().at_version("1.1.0"))
                .expect(mistake);
        }
    }
}

#[test]
fn running_containers_are_checked_repaired_and_removed_from_their_records() {
    for network in [dual_stack(), dual_stack().inside_checkpoint()] {
        let host = need!(Host::new());
        for (mistake, _) in MISTAKES {
            host.write(SETTINGS_FILE, STATE);
            let web = host.launch(web_on(&network));
            host.write(SETTINGS_FILE, format!("{STATE}{mistake}"));

            host.check_only(&web.attachment).expect(mistake);
            web.container.sh("exec ip link delete eth0");
            host.check_and_repair(&web.attachment).expect(mistake);
            host.flush_firewall();
            host.sh("exec holdfast repair");
            host.assert_works(&web);
            host.del(&web.attachment.bare()).expect(mistake);

            host.assert_clean();
            assert_eq!(host.sh("exec holdfast ls --json").trim(), "[]");
            web.kill();
        }
    }
}

#[test]
fn a_file_that_cannot_be_read_fails_add_and_never_waits() {
    let host = need!(Host::new());
    let _container = host.container("web");
    host.sh(&format!("exec mkfifo {SETTINGS_FILE}"));

    let refusal = host.add(&mut web_on(&dual_stack())).unwrap_err();

    refusal.assert_mentions(&[SETTINGS_FILE, "not a regular file"]);
}

#[test]
fn an_add_that_is_refused_before_any_change_is_logged() {
    let host = need!(Host::new());
    let tiny = Network::bridged("tiny", &["10.2.0.0/30"]);
    let _only = host.launch(Attachment::new(&tiny, "only"));
    let bad_subnet = Network::bridged("bad", &["10.3.0.1/24"]);

    for (id, network, words) in [
        ("late", &tiny, "no IP addresses"),
        ("wrong", &bad_subnet, "10.3.0.1/24"),
        (
            "wrapped",
            &bad_subnet.clone().inside_checkpoint(),
            "10.3.0.1/24",
        ),
    ] {
        let _container = host.container(id);
        host.add(&mut Attachment::new(network, id)).unwrap_err();

        let log = host.sh(&format!("exec holdfast log --json {id}"));
        let events = Vec::from_iter(log.lines());
        assert!(
            matches!(*events, [one] if one.contains("\"fail\"") && one.contains(words)),
            "{log}"
        );
    }
}
