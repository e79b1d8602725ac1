//! A container that serves its port keeps it.

use holdfast_integration::*;

use crate::support::*;

on_each_backend!(a_second_run_on_a_served_port_disturbs_nothing);

fn a_second_run_on_a_served_port_disturbs_nothing(host: Host) {
    let first = launch(&host, "first", 8080);
    let flow = host
        .outside()
        .connect(Protocol::Udp, (HOST_V4, 8080))
        .unwrap();
    flow.ask().unwrap();

    let second = launch(&host, "second", 8080);

    host.assert_works(&first);
    assert_eq!(flow.ask().unwrap().server, "first");
    assert_mentions(&holdfast(&host, "log second"), &["displace", "first"]);
    assert_mentions(&holdfast(&host, "ls --port 8080"), &["displaced"]);
    assert_mentions(
        &Diagnosis::of(&host).only("warning displaced").to_string(),
        &["second", "waits"],
    );
    host.flush_firewall();
    holdfast(&host, "repair");
    host.assert_works(&first);

    host.del(&first.attachment).unwrap();
    host.assert_works(&second);
    assert_eq!(flow.ask().unwrap().server, "second");
}

#[test]
fn a_holder_that_does_not_listen_loses_the_port_but_not_by_merely_stopping() {
    let host = need!(Host::new());
    let Workload { container, .. } = launch(&host, "first", 8080);
    launch(&host, "second", 8080);
    drop(container);
    holdfast(&host, "repair");
    assert_eq!(
        listed(&host, "ls --port 8080")[0]["ports"][0]["displaced"],
        true
    );

    let third = launch(&host, "third", 8080);

    host.assert_works(&third);
}

#[test]
fn a_scheduler_takes_a_port_from_its_own_container_and_from_no_other() {
    let on_the_port = |attachment: Attachment| attachment.port(8080, SERVED_PORT);
    let nomads = |id| on_the_port(Attachment::nomad_on(&ipv4(), id));
    let kubelets = |id| on_the_port(Attachment::new(&ipv4(), id).scheduled());
    let uuid = |digit| format!("3f9c2a71-5d0e-4b8a-9c16-7e2f0a4d8b3{digit}");
    let old_nomads = |digit| on_the_port(Attachment::new(&ipv4(), &uuid(digit)));
    for (old, new, is_taken) in [
        (nomads("old"), nomads("new"), true),
        (old_nomads(1), old_nomads(2), true),
        (kubelets("old"), kubelets("new"), true),
        (nomads("old"), kubelets("new"), false),
    ] {
        let host = need!(Host::new());
        let (old, new) = (host.launch(old), host.launch(new));
        host.assert_works(if is_taken { &new } else { &old });
    }
}

#[test]
fn a_serving_container_of_the_references_keeps_its_port_too() {
    let host = need!(Host::options().plugins(Plugins::Reference).start());
    let network = ipv4().at_version("1.0.0");
    let launch = |id| host.launch(Attachment::new(&network, id).port(8080, SERVED_PORT));
    let theirs = launch("theirs");
    host.install_ours();

    let ours = launch("ours");

    host.assert_works(&theirs);
    host.del(&theirs.attachment).unwrap();
    host.assert_works(&ours);
}

#[test]
fn a_newcomer_that_has_yet_to_start_gets_the_port_when_its_holder_goes() {
    let host = need!(Host::new());
    let old = launch(&host, "old", 8080);
    let container = host.container("new");
    let attachment = host.attach(Attachment::new(&ipv4(), "new").port(8080, SERVED_PORT));
    host.assert_works(&old);

    host.del(&old.attachment).unwrap();
    container.serve(SERVED_PORT);

    host.assert_works(&Workload {
        container,
        attachment,
    });
}
