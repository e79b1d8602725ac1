//! Input at each limit works. Input just past it is refused by name, before anything changes.

use holdfast_integration::{
    Attachment, Backend, Call, CniError, HOST_V4, Host, Network, Verb, need,
};
use serde_json::{Value, json};

use crate::scene::{Chain, Job};
use crate::sweep::{Aim, Axe, EVERY_POINT, sweep};

const INPUT_BYTES: usize = 16 << 20;
const JSON_DEPTH: usize = 128;
const NETWORK_NAME_BYTES: usize = 255;
const CONTAINER_ID_BYTES: usize = 1024;
const MAPPINGS: usize = 131_072;
const CHECKPOINT_NESTING: usize = 8;

#[track_caller]
fn assert_refusal<T: std::fmt::Debug>(outcome: Result<T, CniError>, words: &[&str]) {
    let error = outcome.unwrap_err();
    assert!([4, 6, 7].contains(&error.code), "{error}");
    error.assert_mentions(words);
    assert!(
        error.to_string().len() < 2000,
        "the refusal echoes its input"
    );
}

/// `job(n)` makes a job that is `n` large in some way.
fn assert_limit(limit: usize, field: &str, job: impl Fn(usize) -> Job) {
    let host = need!(Host::new());
    let container = host.container("web");
    container.serve(80);
    let placed = |size| job(size).attachment.in_netns(&container.path());

    let mut excessive = placed(limit + 1);
    assert_refusal(host.add(&mut excessive), &[field, &limit.to_string()]);
    host.assert_clean();

    let largest = host.attach(placed(limit));
    host.outside().assert_reaches((HOST_V4, 8080), "web");
    host.check(&largest).unwrap();
    host.del(&largest.bare()).unwrap();
    host.assert_clean();
}

#[test]
fn a_network_name_has_at_most_255_bytes() {
    assert_limit(NETWORK_NAME_BYTES, "name", |length| {
        let mut network = Chain::Last.network(1);
        network.0["name"] = "n".repeat(length).into();
        Job::new(&network, "web", 8080)
    });
}

#[test]
fn a_container_id_has_at_most_1024_bytes() {
    assert_limit(CONTAINER_ID_BYTES, "CNI_CONTAINERID", |length| {
        Job::new(
            &Chain::Nomad.network(1).tuned().with_checkpoint(),
            &"c".repeat(length),
            8080,
        )
    });
}

#[test]
fn checkpoints_nest_at_most_eight_deep() {
    assert_limit(CHECKPOINT_NESTING, "checkpoint", |depth| {
        let nest = |network: Network, _| network.inside_checkpoint();
        Job::new(&(0..depth).fold(Chain::Nomad.network(1), nest), "web", 8080)
    });
}

/// Sends bridge its usual configuration with one more key, whose value is the JSON text that
/// `value` makes of the room that is left under the size limit.
fn add_with_extra(host: &Host, value: impl Fn(usize) -> String) -> Result<Value, CniError> {
    let call = host.call("bridge", Verb::Add, &Attachment::nomad("web"));
    let usual = call.config().to_string();
    let whole = |value: &str| format!("{{\"extra\":{value},{}", &usual[1..]);
    let input = whole(&value(INPUT_BYTES - whole("").len()));
    host.run(&call.with_stdin(input))
}

#[test]
fn input_has_at_most_16_mib() {
    let host = need!(Host::new());
    let _web = host.container("web");
    let padded = |length: usize| format!("0{}", " ".repeat(length - 1));
    assert_refusal(add_with_extra(&host, |room| padded(room + 1)), &["16"]);
    host.assert_clean();
    add_with_extra(&host, padded).unwrap();
}

/// Runs a plugin with 1 GiB of address space.
fn capped(call: &Call) -> std::process::Output {
    let mut prlimit = std::process::Command::new("prlimit");
    prlimit.arg(format!("--as={}", 1 << 30));
    call.output_under(prlimit)
}

#[test]
fn the_densest_input_fits_in_a_gigabyte() {
    let host = need!(Host::new());
    let _web = host.container("web");
    let result = json!({"cniVersion": "1.0.0", "ips": [{"address": "10.1.0.7/24"}]});
    host.install_script("frugal", &format!("cat > /dev/null; echo '{result}'"));
    let ipam = json!({"type": "frugal"});
    let network = Network::new("net", "1.0.0", [json!({"type": "bridge", "ipam": ipam})]);
    for item in ["0,", "[0],"] {
        let padded = |call: &Call| {
            let filling = item.repeat((15 << 20) / item.len());
            let input = format!(
                "{{\"extra\":[{filling}0],{}",
                &call.config().to_string()[1..]
            );
            capped(&call.clone().with_stdin(input))
        };
        let mut web = Attachment::new(&network, "web");
        host.add_with(&mut web, padded).unwrap();
        host.del_with(&web, padded).unwrap();
        host.assert_clean();
    }
}

#[test]
fn a_delegates_output_is_cut_off_at_16_mib() {
    let host = need!(Host::new());
    let _web = host.container("web");
    host.install_script("endless", "[ $CNI_COMMAND = DEL ] || exec yes");
    let network = Network::new(
        "net",
        "1.0.0",
        [json!({"type": "bridge", "ipam": {"type": "endless"}})],
    );

    let refusal = host.add_with(&mut Attachment::new(&network, "web"), capped);

    refusal.unwrap_err().assert_mentions(&["endless", "16 MiB"]);
    host.assert_clean();
}

#[test]
fn json_nests_less_than_128_deep() {
    let host = need!(Host::new());
    let _web = host.container("web");
    // The configuration's own object is the first level.
    let nested = |depth: usize| "[".repeat(depth - 1) + &"]".repeat(depth - 1);
    for depth in [JSON_DEPTH, 1_000_000] {
        assert_refusal(
            add_with_extra(&host, |_| nested(depth)),
            &["recursion limit"],
        );
    }
    host.assert_clean();
    add_with_extra(&host, |_| nested(JSON_DEPTH - 1)).unwrap();
}

/// Mappings that all differ: each port on TCP, then on UDP, and so on.
fn many_mappings(count: usize) -> Attachment {
    let ports = |protocol| (1..=u16::MAX).map(move |port| (protocol, port));
    let mappings = ["tcp", "udp", "sctp"]
        .into_iter()
        .flat_map(ports)
        .take(count);
    let mapping =
        |(protocol, port)| json!({"hostPort": port, "containerPort": 80, "protocol": protocol});
    let network = Chain::Nomad.network(1);
    Attachment::new(&network, "web").capability("portMappings", mappings.map(mapping).collect())
}

#[test]
fn an_add_has_at_most_131072_mappings() {
    let host = need!(Host::new());
    let _web = host.container("web");
    let mut excessive = many_mappings(MAPPINGS + 1);
    assert_refusal(
        host.add(&mut excessive),
        &["portMappings", &MAPPINGS.to_string()],
    );
    host.del(&excessive).unwrap();
    host.assert_clean();
}

#[test]
fn twenty_thousand_mappings_are_made_all_or_not_at_all() {
    const COUNT: u16 = 20_000;
    need!(Host::new());
    sweep(
        &[Backend::IptablesNft, Backend::Nftables],
        EVERY_POINT,
        |&backend, axe: &mut Axe| {
            let (host, count) = (Host::options().backend(backend).start().unwrap(), COUNT);
            let web = host.container("web");
            web.serve(80);
            let mut attachment = host.attach(many_mappings(0).without_runtime_config());
            attachment.capabilities = many_mappings(count.into()).capabilities;

            let call = host.call("portmap", Verb::Add, &attachment);
            axe.aim = Aim::Rules;
            let output = host.enter(|| axe.launch(&call));
            if axe.spared(call.interpret(&output).map(drop)) {
                for port in [1, count / 2, count] {
                    assert_eq!(host.outside().tcp((HOST_V4, port)).unwrap().server, "web");
                }
                host.check(&attachment).unwrap();
            }
            let address = attachment.added().ipv4().to_string();
            let made = if host.uses_iptables() {
                // A port is two rules that mark and one that redirects.
                let table = host.sh("exec iptables-save -t nat");
                [
                    "-s 172.26.64.0/20 -p tcp",
                    "-s 127.0.0.1/32 -p tcp",
                    "-j DNAT",
                ]
                .map(|words| table.matches(words).count())
            } else {
                // A port is an element in each of three maps.
                let table = host.sh("exec nft list table ip holdfast");
                [&address, "80", "jump wildcard_dnat"]
                    .map(|value| table.matches(&format!("\" : {value}")).count())
            };
            assert!(
                made == [usize::from(count); 3] || made == [0; 3] && !output.status.success(),
                "{made:?} made"
            );
            host.del(&attachment.bare()).unwrap();
            host.assert_clean();
        },
    );
}

#[test]
fn an_ipv6_range_may_be_a_slash_24() {
    let host = need!(Host::new());
    let network = Network::bridged("vast", &["fd00::/24"]).with_checkpoint();
    let guests =
        [("one", 8081), ("two", 8082)].map(|(id, port)| Job::new(&network, id, port).start(&host));
    host.status(&network).unwrap();
    for guest in &guests {
        guest.assert_published(&host);
        guest.assert_holds_its_addresses(&host);
        host.check(&guest.job.attachment).unwrap();
    }
    let [one, two] = guests;
    host.gc(&network, Some(&[&one.job.attachment])).unwrap();
    one.assert_published(&host);
    assert!(two.container.link("eth0").is_none(), "GC kept the unlisted");
    one.die();
    host.gc(&network, Some(&[])).unwrap();
    host.assert_clean();
}
