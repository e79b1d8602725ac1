//! Drops, rejects and other programs' redirects.

use holdfast_integration::tools::Package;
use holdfast_integration::*;

use crate::support::*;

const PYTHON: Package = Package::debian(&["python3"], &["python3"]);
const UFW: Package = Package::debian(&["ufw"], &[]);

#[test]
fn a_rule_or_a_policy_is_named_and_the_suggested_accept_opens_the_port() {
    let native = |hook: &str, body: &str| {
        format!("nft 'table inet wall {{ chain gate {{ type filter hook {hook}; {body}; }}; }}'")
    };
    for (rules, kind, words) in [
        (
            "iptables -P FORWARD DROP; iptables -A FORWARD -p icmp -j ACCEPT".into(),
            "drop",
            &["the policy of chain FORWARD", "table filter of iptables"][..],
        ),
        (
            "iptables -A CNI-ADMIN -p icmp -j ACCEPT
             iptables -A CNI-ADMIN -p tcp --dport 80 -j REJECT"
                .into(),
            "reject",
            &["rule 2 in chain CNI-ADMIN", "--dport 80 -j REJECT"],
        ),
        (
            "iptables -t raw -I PREROUTING -p tcp --dport 8080 -j DROP".into(),
            "drop",
            &["rule 1 in chain PREROUTING", "table raw"],
        ),
        (
            native(
                "forward priority 0",
                "policy drop; ct state established accept",
            ),
            "drop",
            &["the policy of chain gate", "table inet wall"],
        ),
        (
            native("forward priority 5", "tcp dport 80 reject"),
            "reject",
            &["in chain gate", "tcp dport 80 reject"],
        ),
        (
            native("forward priority 0", "tcp sport 80 drop"),
            "drop",
            &["\"reply\"", "tcp sport 80 drop"],
        ),
    ] {
        let host = need!(Host::new());
        let _web = launch(&host);
        host.sh(&rules);
        let why = Why::of(&host, "8080");
        why.fails(kind, words).is_mended_by_its_command(&host);
    }
}

#[test]
fn a_drop_over_ipv6_or_udp_alone_is_found() {
    let host = need!(Host::new());
    let _web = host.launch(web_on(&Network::bridged(
        "net",
        &["10.1.0.0/24", "fd00:1::/64"],
    )));
    host.sh("exec ip6tables -I FORWARD -p udp -j DROP");
    Why::of(&host, "8080").is_clear_through("reply");
    Why::of(&host, "8080/udp").fails("drop", &["ip6tables", "-p udp -j DROP"]);
}

#[test]
fn on_iptables_legacy_it_names_the_chain_and_says_that_it_cannot_see_the_rule() {
    let host = need!(Host::options().backend(Backend::IptablesLegacy).start());
    let _web = launch(&host);
    host.drop_forwarding();
    Why::of(&host, "8080")
        .fails(
            "drop",
            &["FORWARD", "iptables-legacy", "does not say by which rule"],
        )
        .is_mended_by_its_command(&host);
}

#[test]
fn the_containers_own_firewall_is_told_from_the_hosts() {
    let host = need!(Host::new());
    let web = launch(&host);
    web.container.sh("exec iptables -A INPUT -p tcp -j DROP");
    Why::of(&host, "8080").fails("drop", &["inside the container", "INPUT"]);
}

#[test]
fn another_programs_redirect_is_named() {
    for (target, words) in [
        ("DNAT --to 198.18.1.2:80", "198.18.1.2:80"),
        ("REDIRECT --to-ports 81", "REDIRECT"),
    ] {
        let host = need!(Host::new());
        let (_web, _other) = (launch(&host), host.neighbour("other", 1));
        host.sh(&format!(
            "exec iptables -t nat -I PREROUTING -p tcp --dport 8080 -j {target}"
        ));
        assert!(!is_reached(&host));
        Why::of(&host, "8080").fails("foreign-dnat", &["rule 1 in chain PREROUTING", words]);
    }
}

/// Turns on Debian's ufw, with its own files out of the real machine's way.
fn enable_ufw(host: &Host) -> Result<(), Missing> {
    host.add_tool(&PYTHON.get()?);
    let root = UFW.unpack()?;
    let root = root.display();
    // ufw would also set sysctls and load modules, which the whole machine shares.
    host.sh(&format!(
        "mkdir /run/ufw; cp -r {root}/etc {root}/lib {root}/usr /run/ufw; cd /run/ufw
         cp usr/share/ufw/iptables/*.rules usr/share/ufw/ufw.conf etc/ufw
         sed -i 's/^IPT_SYSCTL=.*//; s/^IPT_MODULES=.*//' etc/default/ufw
         sed -i 's|^iptables_dir = .*|iptables_dir = \"{BIN_DIR}\"|' usr/lib/python3/*/ufw/common.py
         sed -i 's|^PATH=.*||' lib/ufw/ufw-init-functions"
    ));
    host.write_script(
        &format!("{BIN_DIR}/ufw"),
        "export PYTHONPATH=/run/ufw/usr/lib/python3/dist-packages
         exec python3 /run/ufw/usr/sbin/ufw --rootdir=/run/ufw --datadir=/run/ufw \"$@\"",
    );
    host.sh("exec ufw --force enable");
    Ok(())
}

#[test]
fn under_real_ufw_the_fix_is_ufws_own_command() {
    let host = need!(Host::new());
    need!(enable_ufw(&host));
    let _web = launch(&host);
    let why = Why::of(&host, "8080");
    why.fails("drop", &["the policy of chain FORWARD", "ufw route allow"]);
    why.is_mended_by_its_command(&host);

    host.sh("exec ufw route insert 1 reject proto tcp to any port 80");
    Why::of(&host, "8080").fails("reject", &["rule 1 in chain ufw-user-forward"]);
}

#[test]
fn under_firewallds_strict_forward_ports_the_fix_is_firewall_cmds() {
    let host = need!(Host::new());
    let _firewalld = need!(daemons::Firewalld::start_second(
        &host,
        "StrictForwardPorts=yes"
    ));
    let _web = host.launch(web_on(&network().set("firewall", "backend", "firewalld")));

    let why = Why::of(&host, "8080");

    why.fails(
        "reject",
        &["StrictForwardPorts", "firewall-cmd --add-forward-port"],
    );
    why.is_mended_by_its_command(&host);
}
