//! Versions, the shape of each one's result, and the banner.

use holdfast_integration::*;
use serde_json::{Value, json};

use crate::{dual_stack, ipv4};

const VERSIONS: [&str; 7] = [
    "0.1.0", "0.2.0", "0.3.0", "0.3.1", "0.4.0", "1.0.0", "1.1.0",
];

#[test]
fn with_no_command_each_plugin_prints_the_banner_that_nomad_reads() {
    let host = need!(Host::new());
    for plugin in product::PLUGINS {
        let output = host
            .command(format!("{CNI_PATH}/{plugin}"))
            .output()
            .unwrap();
        assert!(output.status.success(), "{output:?}");
        let banner = format!(
            "CNI {plugin} plugin v1.9.1+holdfast.{}",
            env!("CARGO_PKG_VERSION")
        );
        let printed = String::from_utf8(output.stderr).unwrap();
        assert_eq!(printed.lines().next(), Some(&*banner));
    }
}

#[test]
fn version_lists_every_version_and_needs_no_input() {
    let host = need!(Host::new());
    for plugin in product::PLUGINS {
        let call = host.plain_call(plugin, Verb::Version, &json!({"cniVersion": "1.1.0"}));
        for call in [call.clone(), call.with_stdin("").without_env("CNI_PATH")] {
            let expected = json!({"cniVersion": "1.1.0", "supportedVersions": VERSIONS});
            assert_eq!(host.run(&call).unwrap(), expected, "{plugin}");
        }
    }
}

/// The result for the first dual-stack container, without its `interfaces`.
fn expected_result(version: &str) -> Value {
    let [v4, v6] = [
        ("4", "10.1.0.2/24", "10.1.0.1", "0.0.0.0/0"),
        ("6", "fd00:1::2/64", "fd00:1::1", "::/0"),
    ]
    .map(|(family, address, gateway, default)| {
        let route = json!({"dst": default, "gw": gateway});
        let ip = match version {
            "0.1.0" | "0.2.0" => json!({"ip": address, "gateway": gateway, "routes": [route]}),
            "1.0.0" | "1.1.0" => json!({"address": address, "gateway": gateway, "interface": 2}),
            _ => json!({"version": family, "address": address, "gateway": gateway, "interface": 2}),
        };
        (ip, route)
    });
    let (ips, routes) = ([&v4.0, &v6.0], [&v4.1, &v6.1]);
    match version {
        "0.1.0" | "0.2.0" => json!({"cniVersion": version, "ip4": v4.0, "ip6": v6.0, "dns": {}}),
        "1.0.0" | "1.1.0" => json!({"cniVersion": version, "ips": ips, "routes": routes}),
        _ => json!({"cniVersion": version, "ips": ips, "routes": routes, "dns": {}}),
    }
}

#[test]
fn each_version_gets_its_own_result_shape_and_a_working_network() {
    for version in VERSIONS {
        let host = need!(Host::new());
        let network = dual_stack().with_checkpoint().at_version(version);
        let web = host.launch(Attachment::new(&network, "web").port(8080, 80));

        let mut result = web.result().0.clone();
        let interfaces = result.as_object_mut().unwrap().remove("interfaces");
        assert_eq!(result, expected_result(version));
        assert_eq!(interfaces.is_some(), version >= "0.3.0", "{version}");
        if let Some(interfaces) = interfaces {
            assert_eq!(interfaces[2]["sandbox"], web.container.path());
        }
        host.assert_works(&web);
        host.del(&web.attachment).unwrap();
        host.assert_clean();
    }
}

#[test]
fn a_configuration_with_no_version_is_the_oldest() {
    let host = need!(Host::new());
    let mut network = dual_stack()
        .without("loopback")
        .without("firewall")
        .without("portmap");
    network.0.as_object_mut().unwrap().remove("cniVersion");
    let web = host.launch(Attachment::new(&network, "web"));
    assert_eq!(web.result().0, expected_result("0.1.0"));
}

#[test]
fn a_verb_is_refused_before_the_version_that_brought_it() {
    for version in VERSIONS {
        let host = need!(Host::new());
        let network = ipv4().with_checkpoint().at_version(version);
        let web = host.launch(Attachment::new(&network, "web"));
        let outcomes = [
            ("0.4.0", host.check(&web.attachment)),
            ("1.1.0", host.status(&network)),
            ("1.1.0", host.gc(&network, Some(&[&web.attachment]))),
        ];
        for (since, outcome) in outcomes {
            let expected = if version >= since { Ok(()) } else { Err(1) };
            assert_eq!(outcome.map_err(|error| error.code), expected, "{version}");
        }
    }
}

#[test]
fn host_local_alone_leases_checks_and_releases() {
    let host = need!(Host::new());
    let ipam = json!({"type": "host-local", "subnet": "10.1.0.0/24"});
    let network = Network::new(
        "net",
        "1.1.0",
        [json!({"type": "host-local", "ipam": ipam})],
    );
    let _container = host.container("web");

    let web = host.attach(Attachment::new(&network, "web"));
    let ips = json!([{"address": "10.1.0.2/24", "gateway": "10.1.0.1"}]);
    assert_eq!(web.added().0, json!({"cniVersion": "1.1.0", "ips": ips}));
    assert_eq!(host.attach(web.clone()).result, web.result);
    host.check(&web).unwrap();

    host.del(&web.bare()).unwrap();
    host.assert_clean();
    assert!(host.check(&web).is_err());
}

#[test]
fn loopback_alone_raises_checks_and_lowers_lo() {
    let host = need!(Host::new());
    let network = Network::new("cni-loopback", "1.0.0", [json!({"type": "loopback"})]);
    let web = host.launch(Attachment::new(&network, "web").ifname("lo"));
    assert_eq!(web.result().0["interfaces"][0]["name"], "lo");
    assert_eq!(web.result().ipv4(), LOCALHOST);
    web.container.assert_reaches((LOCALHOST, 80), "web");
    host.check(&web.attachment).unwrap();

    host.del(&web.attachment).unwrap();
    assert!(host.check(&web.attachment).is_err());
    host.assert_clean();
}

/// Runs `bridge`'s ADD by a script, to which it is `$0`.
fn add_behind(host: &Host, web: &Attachment, script: &str) -> std::process::Output {
    let mut shell = std::process::Command::new("/bin/sh");
    shell.args(["-c", script]);
    let call = host.call("bridge", Verb::Add, web);
    host.enter(|| call.output_under(shell))
}

#[test]
fn an_add_whose_runtime_has_stopped_reading_is_undone() {
    let host = need!(Host::new());
    let (_container, web) = (host.container("web"), Attachment::new(&ipv4(), "web"));
    host.sh("exec mkfifo /run/pipe");

    let output = add_behind(&host, &web, r#"exec "$0" 3<>/run/pipe >/run/pipe 3<&-"#);

    assert_eq!(output.status.code(), Some(1), "{output:?}");
    host.assert_clean();
}

#[test]
fn with_its_streams_closed_a_plugin_prints_into_no_file_or_socket_of_its_own() {
    let host = need!(Host::new());
    host.add_tool(&need!(tools::STRACE.get()));
    let (_container, web) = (host.container("web"), Attachment::new(&ipv4(), "web"));

    let script = r#"exec strace -y -e write -o /run/trace sh -c 'exec "$0" >&- 2>&-' "$0""#;
    let output = add_behind(&host, &web, script);

    assert!(output.status.success(), "{output:?}");
    assert_mentions(&host.read("/run/trace"), &["write(1</dev/null>, \"{"]);
}
