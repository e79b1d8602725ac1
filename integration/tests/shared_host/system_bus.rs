//! A system bus that will not talk means that there is no firewalld.

use std::fs;
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::thread;

use holdfast_integration::*;
use serde_json::Value;

use crate::support::*;

fn listen(host: &Host) -> UnixListener {
    let listener = host.enter(|| {
        fs::create_dir("/run/dbus")?;
        UnixListener::bind("/run/dbus/system_bus_socket")
    });
    listener.expect("listening as the system bus")
}

/// Starts a bus that answers each line of the handshake, and hangs up where there is no answer.
fn start_bus(host: &Host, answer: fn(&str) -> Option<&'static str>) {
    let converse = move |mut client: &UnixStream| -> io::Result<()> {
        for line in BufReader::new(client).lines() {
            match answer(line?.trim_start_matches('\0')) {
                Some(answer) => write!(client, "{answer}\r\n")?,
                None => break,
            }
        }
        Ok(())
    };
    let listener = listen(host);
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            // A client may hang up first.
            let _ = converse(&client);
        }
    });
}

#[track_caller]
fn assert_iptables_serves(host: &Host) {
    host.drop_forwarding();
    let network = ipv4().set("firewall", "backend", Value::Null);
    let web = host.launch(Attachment::new(&network, "web"));
    host.assert_works(&web);
    host.check(&web.attachment).unwrap();
    host.del(&web.attachment).unwrap();
    host.assert_clean();
}

#[test]
fn a_socket_with_nobody_behind_it_means_no_firewalld() {
    let host = need!(Host::new());
    drop(listen(&host));
    assert_iptables_serves(&host);
}

#[test]
fn a_bus_that_hangs_up_at_once_means_no_firewalld() {
    let host = need!(Host::new());
    start_bus(&host, |_| None);
    assert_iptables_serves(&host);
}

#[test]
fn a_bus_that_rejects_the_caller_means_no_firewalld() {
    let host = need!(Host::new());
    start_bus(&host, |line| {
        line.starts_with("AUTH").then_some("REJECTED EXTERNAL")
    });
    assert_iptables_serves(&host);
}

#[test]
fn a_bus_that_hangs_up_after_the_handshake_means_no_firewalld() {
    let host = need!(Host::new());
    start_bus(&host, |line| match line {
        "AUTH" => Some("REJECTED EXTERNAL"),
        "NEGOTIATE_UNIX_FD" => Some("AGREE_UNIX_FD"),
        _ if line.starts_with("AUTH ") => Some("OK 0123456789abcdef0123456789abcdef"),
        _ => None,
    });
    assert_iptables_serves(&host);
}

#[test]
fn add_still_fails_on_such_a_bus_if_the_list_names_firewalld() {
    let host = need!(Host::new());
    start_bus(&host, |_| None);
    let _container = host.container("web");
    let mut web = web_on(&ipv4().set("firewall", "backend", "firewalld"));

    host.add(&mut web)
        .unwrap_err()
        .assert_mentions(&["firewalld"]);

    host.del(&web).unwrap();
    host.assert_clean();
}
