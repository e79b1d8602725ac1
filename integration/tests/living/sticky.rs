//! With `stickyBy`, a pod gets its addresses back under a new container ID.

use std::net::IpAddr;
use std::sync::Barrier;
use std::thread;

use holdfast_integration::*;
use serde_json::json;

use crate::support::*;

fn sticky(network: Network) -> Network {
    let keys = json!(["K8S_POD_NAMESPACE", "K8S_POD_NAME"]);
    network.set("bridge", "ipam.stickyBy", keys)
}

/// Has 10.1.0.2 to 10.1.0.6 to give.
fn five_addresses() -> Network {
    sticky(Network::bridged("net", &["10.1.0.0/29"]))
}

/// One of the sandboxes that the kubelet makes for a pod.
fn sandbox(network: &Network, pod: &str, attempt: u8) -> Attachment {
    let args = format!("IgnoreUnknown=1;K8S_POD_NAMESPACE=shop;K8S_POD_NAME={pod}");
    Attachment::new(network, &format!("{pod}-{attempt}")).arg(&args)
}

/// Starts and removes a container, and returns the address that it had.
fn visit(host: &Host, attachment: Attachment) -> IpAddr {
    let gone = host.launch(attachment).kill();
    host.del(&gone).unwrap();
    gone.added().ipv4()
}

fn assert_pods_return_after_a_kubelets_del(network: &Network) {
    let mut host = need!(Host::new());
    let pods = ["db", "cache", "web"];
    let old = pods.map(|pod| host.launch(sandbox(network, pod, 0)).attachment);
    host.reboot();
    for attachment in &old {
        host.del(&attachment.without_netns()).unwrap();
    }

    for (pod, old) in pods.iter().zip(&old).rev() {
        let new = host.launch(sandbox(network, pod, 1));
        assert_eq!(new.result().addresses(), old.added().addresses(), "{pod}");
        host.assert_works(&new);
    }
}

#[test]
fn pods_get_their_addresses_back_although_del_came_after_the_reboot() {
    assert_pods_return_after_a_kubelets_del(&sticky(dual_stack()));
}

#[test]
fn pods_get_their_addresses_back_although_the_leases_were_on_tmpfs() {
    let network = sticky(dual_stack()).set("bridge", "ipam.dataDir", "/run/cni");
    assert_pods_return_after_a_kubelets_del(&network);
}

#[test]
fn pods_get_their_addresses_back_inside_checkpoint() {
    assert_pods_return_after_a_kubelets_del(&sticky(dual_stack()).inside_checkpoint());
}

#[test]
fn del_frees_the_address_and_the_preference_outlasts_a_reboot() {
    let mut host = need!(Host::new());
    let network = sticky(ipv4());
    visit(&host, sandbox(&network, "earlier", 0));
    let db = host.launch(sandbox(&network, "db", 0)).attachment;
    host.del(&db.bare()).unwrap();
    host.assert_clean();

    host.reboot();

    assert_eq!(visit(&host, sandbox(&network, "db", 1)), db.added().ipv4());
}

#[test]
fn others_get_a_remembered_address_last() {
    let host = need!(Host::new());
    let network = five_addresses();
    let remembered = visit(&host, sandbox(&network, "db", 0));
    for _ in 0..6 {
        assert_ne!(
            visit(&host, Attachment::new(&network, "passing")),
            remembered
        );
    }

    let others = ["a", "b", "c", "d", "e"].map(|id| host.launch(Attachment::new(&network, id)));

    assert_eq!(others[4].result().ipv4(), remembered);
}

#[test]
fn a_preference_takes_nothing_from_the_living() {
    let host = need!(Host::new());
    let network = five_addresses();
    let remembered = visit(&host, sandbox(&network, "db", 0));
    let request = format!("IgnoreUnknown=1;IP={remembered}");
    let asker = host.launch(Attachment::new(&network, "asker").arg(&request));

    let db = host.launch(sandbox(&network, "db", 1));

    assert_eq!(asker.result().ipv4(), remembered);
    host.assert_works(&asker);
    host.assert_works(&db);
}

#[test]
fn a_preference_lasts_a_week() {
    need!(std::fs::metadata("/proc/self/ns/time").map_err(|e| Missing::new("time namespaces", e)));
    let host = need!(Host::new());
    let network = sticky(ipv4());
    let [db, web] = ["db", "web"].map(|pod| visit(&host, sandbox(&network, pod, 0)));
    let address_after = |days: u64, pod| {
        let later = |call: &Call| call.output_days_later(days);
        let mut attachment = sandbox(&network, pod, 1);
        let _container = host.container(&attachment.id);
        host.add_with(&mut attachment, later).unwrap().ipv4()
    };

    assert_eq!(address_after(6, "db"), db);
    assert_ne!(address_after(8, "web"), web);
}

/// No program runs during these ADDs, so none can be held at a chosen point. The rounds stand in.
#[test]
fn eight_pods_that_return_at_once_all_get_their_addresses_back() {
    let mut host = need!(Host::new());
    let network = sticky(ipv4()).without("loopback").without("firewall");
    let start_all = |host: &Host, attempt| {
        let together = Barrier::new(8);
        let start = |number: u16| {
            let pod = sandbox(&network, &format!("pod{number}"), attempt);
            let _container = host.container(&pod.id);
            together.wait();
            host.attach(pod.port(8000 + number, SERVED_PORT))
                .added()
                .ipv4()
        };
        thread::scope(|scope| {
            let pods = [0, 1, 2, 3, 4, 5, 6, 7].map(|number| scope.spawn(move || start(number)));
            pods.map(|pod| pod.join().unwrap())
        })
    };
    let addresses = start_all(&host, 0);
    for attempt in 1..=10 {
        host.reboot();
        assert_eq!(
            start_all(&host, attempt),
            addresses,
            "after reboot {attempt}"
        );
    }
}
