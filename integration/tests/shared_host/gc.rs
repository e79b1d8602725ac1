//! A GC that lists nobody is not the runtime's word that nobody lives.

use std::net::{TcpListener, UdpSocket};

use holdfast_integration::*;
use serde_json::{Value, json};

use crate::support::*;

const LIST: &str = "cni.dev/valid-attachments";

on_each_backend!(
    gc_with_no_list_frees_only_the_dead,
    gc_with_a_null_list_frees_only_the_dead,
    gc_with_an_empty_list_frees_only_the_dead,
);

#[track_caller]
fn assert_frees_only_the_dead(host: &Host, list: Option<Value>) {
    let network = dual_stack().at_version("1.1.0").with_checkpoint();
    let attach_idle = |id, port| {
        let container = host.container(id);
        host.attach(Attachment::new(&network, id).port(port, SERVED_PORT));
        container
    };
    let web = host.launch(web_on(&network));
    let with_process = attach_idle("process", 8081);
    let _process = Background::start(with_process.command("sleep").arg("infinity"));
    let _tcp = attach_idle("tcp", 8082).enter(|| TcpListener::bind("0.0.0.0:80").unwrap());
    let _udp = attach_idle("udp", 8083).enter(|| UdpSocket::bind("[::]:53").unwrap());
    // As a CRI-O pod is while it pulls its image.
    let idle = attach_idle("idle", 8084);
    let living = host.leftovers();
    attach_idle("dead", 8085).destroy();

    let with_list = |call: &Call| {
        let mut config = call.config();
        if let Some(list) = &list {
            config[LIST] = list.clone();
        }
        call.clone().with_stdin(config.to_string()).output()
    };
    host.gc_with(&network, None, with_list).unwrap();

    assert!(
        web.container.link("eth0").is_some(),
        "GC cut off the living"
    );
    host.assert_works(&web);
    assert!(idle.link("eth0").is_some(), "GC cut off the idle");
    assert_eq!(host.leftovers(), living);
}

fn gc_with_no_list_frees_only_the_dead(host: Host) {
    assert_frees_only_the_dead(&host, None);
}

fn gc_with_a_null_list_frees_only_the_dead(host: Host) {
    assert_frees_only_the_dead(&host, Some(Value::Null));
}

fn gc_with_an_empty_list_frees_only_the_dead(host: Host) {
    assert_frees_only_the_dead(&host, Some(json!([])));
}
