//! Output follows the terminal, and the command explains itself.

use std::fs::File;
use std::io::{Read, pipe};

use holdfast_integration::*;
use nix::pty::{Winsize, openpty};

use crate::support::*;

const COMMANDS: [&str; 8] = [
    "ls", "show", "doctor", "repair", "gc", "log", "metrics", "watch",
];

#[test]
fn colour_is_for_terminals_and_no_color_wins() {
    let host = need!(Host::new());
    let _web = launch(&host, "web", 8080);
    let is_coloured = |variables| {
        host.sh(&format!("{variables} holdfast ls"))
            .contains('\x1b')
    };
    assert!(!is_coloured("TERM=xterm"));
    assert!(is_coloured("CLICOLOR_FORCE=1"));
    assert!(!is_coloured("CLICOLOR_FORCE=1 NO_COLOR=1"));
}

#[test]
fn a_callers_text_cannot_steer_the_terminal() {
    let host = need!(Host::new());
    let job = "a\x1b[2J\r\n\u{9b}b";
    let web = Attachment::nomad("web").arg(&format!("NOMAD_JOB_ID={job}"));
    let _web = host.launch(web.port(8080, 80));
    host.flush_firewall();

    // With colour on, nothing strips escape sequences on the way out.
    host.set_env("CLICOLOR_FORCE", "1");
    for command in [
        "ls",
        "show web",
        "doctor --config /run/host",
        "ls --json",
        "log",
    ] {
        let printed = String::from_utf8(try_holdfast(&host, command).stdout).unwrap();
        assert!(printed.contains("[2J"), "{printed}");
        assert!(
            !printed.contains("\x1b[2J") && !printed.contains(['\r', '\u{9b}']),
            "{printed:?}"
        );
    }
    assert_eq!(listed(&host, "ls")[0]["workload"], job);
}

/// What `ls` prints on a terminal of this width.
fn ls_in(host: &Host, ws_col: u16) -> String {
    let size = Winsize {
        ws_row: 24,
        ws_col,
        ws_xpixel: 0,
        ws_ypixel: 0,
    };
    let terminal = openpty(&size, None).unwrap();
    let mut ls = host.command(format!("{BIN_DIR}/holdfast"));
    ls.arg("ls").env("NO_COLOR", "1").stdout(terminal.slave);
    assert!(ls.status().unwrap().success());
    // Other tests' children may have inherited the terminal, so it need never close.
    let (mut screen, mut master) = (String::new(), File::from(terminal.master));
    let lines = holdfast(host, "ls").lines().count();
    while screen.matches('\n').count() < lines {
        let mut piece = [0; 4096];
        let length = master.read(&mut piece).unwrap();
        screen += &String::from_utf8_lossy(&piece[..length]);
    }
    screen
}

#[test]
fn ls_fits_the_terminal_when_a_job_has_many_ports() {
    let host = need!(Host::new());
    let publish = |job: Attachment, port| job.port_on(HOST_V4, port, 81);
    let _many = host.launch((24_001..=24_020).fold(Attachment::nomad("many"), publish));
    let assert_fits = |columns: u16, parts: &[&str]| {
        let screen = ls_in(&host, columns);
        println!("{screen}");
        assert!(screen.lines().all(|line| line.len() <= columns.into()));
        assert_mentions(&screen, parts);
    };
    assert_fits(200, &["192.0.2.1:24003->81/tcp+udp +17"]);
    assert_fits(
        80,
        &["web", "172.26.64.2", "24001, 24002, 24003 +17", "live"],
    );

    let network = Network::bridged("pods", &["10.1.0.0/24", "fd00:1::/64"]);
    let name =
        "IgnoreUnknown=1;K8S_POD_NAMESPACE=kube-system;K8S_POD_NAME=coredns-5d78c9869d-x7k2p";
    let _pod = host.launch(
        Attachment::new(&network, "dns")
            .arg(name)
            .port_on(HOST_V4, 24_020, 53),
    );
    assert_fits(
        80,
        &["kube-", "x7k2p", "10.1.0.2 +1", "24020 (displaced) +19"],
    );
    assert_eq!(
        host.sh("COLUMNS=80 holdfast ls")
            .lines()
            .map(str::len)
            .max(),
        Some(80)
    );
}

#[test]
fn a_closed_pipe_ends_a_command_quietly_and_keeps_its_verdict() {
    let host = need!(Host::new());
    let _web = launch(&host, "web", 8080);
    host.flush_firewall();
    for (arguments, code) in [
        ("ls", 0),
        ("log --follow", 0),
        ("man", 0),
        ("completions bash", 0),
        ("doctor --config /run/host", 1),
    ] {
        let (_, writer) = pipe().unwrap();
        let mut command = host.command(format!("{BIN_DIR}/holdfast"));
        let output = command
            .args(arguments.split(' '))
            .stdout(writer)
            .output()
            .unwrap();
        assert_eq!(
            (output.status.code(), &*output.stderr),
            (Some(code), &[][..]),
            "{arguments}"
        );
    }
}

#[test]
fn help_the_man_page_and_the_completions_cover_every_command() {
    let host = need!(Host::new());
    let page = holdfast(&host, "man");
    for command in COMMANDS {
        assert_mentions(
            &holdfast(&host, &format!("{command} --help")),
            &["Examples:"],
        );
        assert_mentions(&page, &[&format!(".SH \"holdfast {command}\"")]);
    }
    for shell in ["bash", "zsh", "fish"] {
        assert_mentions(&holdfast(&host, &format!("completions {shell}")), &COMMANDS);
    }
}

#[test]
fn a_usage_error_exits_with_2() {
    let host = need!(Host::new());
    for arguments in [
        "",
        "ls --port 70000",
        "ls --ip x",
        "show",
        "show net/",
        "log --since soon",
        "watch --metrics-listen 9810",
        "gc --force",
        "watch --interval 0",
    ] {
        assert_eq!(
            try_holdfast(&host, arguments).status.code(),
            Some(2),
            "{arguments}"
        );
    }
}
