//! Tables that hold a native nftables rule, and that `iptables-save` therefore will not print.

use holdfast_integration::*;

use crate::support::*;

const BACKENDS: [Backend; 2] = [Backend::Nftables, Backend::IptablesNft];

fn on_each_table(host: &Host, commands: impl Fn(&str) -> String) {
    for table in ["ip filter", "ip nat", "ip6 filter", "ip6 nat"] {
        host.load_nftables(&commands(table));
    }
}

fn add_native_rules(host: &Host) {
    on_each_table(host, |table| {
        format!("table {table} {{ chain native {{ ct state vmap {{ established : accept }}; }}; }}")
    });
    let saved = host.sh("iptables-save 2>&1 || true");
    assert!(saved.contains("incompatible"), "{saved}");
}

/// Lets `iptables-save` show the tables again, and with them any leftovers.
fn remove_native_rules(host: &Host) {
    on_each_table(host, |table| format!("flush chain {table} native"));
}

#[test]
fn containers_with_different_admin_chains_come_and_go() {
    for backend in BACKENDS {
        let host = need!(Host::options().backend(backend).start());
        host.drop_forwarding();
        add_native_rules(&host);
        let second_chain = dual_stack().set("firewall", "iptablesAdminChainName", "SECOND-ADMIN");

        let workloads = [
            host.launch(Attachment::new(&dual_stack(), "first")),
            host.launch(Attachment::new(&second_chain, "second")),
        ];

        for workload in &workloads {
            host.assert_works(workload);
            host.check_only(&workload.attachment).unwrap();
            host.del(&workload.attachment).unwrap();
        }
        remove_native_rules(&host);
        host.assert_clean();
    }
}

#[test]
fn del_removes_rules_from_a_table_that_iptables_can_no_longer_print() {
    for backend in BACKENDS {
        let host = need!(Host::options().backend(backend).start());
        let web = host.launch(web_on(&dual_stack()));
        add_native_rules(&host);

        host.del(&web.attachment).unwrap();

        remove_native_rules(&host);
        host.assert_clean();
    }
}

#[test]
fn ports_are_published_checked_and_repaired() {
    for backend in BACKENDS {
        let host = need!(Host::options().backend(backend).start());
        add_native_rules(&host);

        let web = host.launch(web_on(&dual_stack()));

        host.assert_works(&web);
        host.check_only(&web.attachment).unwrap();
        let flush = "nft flush chain ip filter CNI-FORWARD";
        assert_noticed_and_mended(&host, &web, flush, || drop(host.sh(flush)));
    }
}
