//! Output follows the terminal, and the command explains itself.

use std::io::pipe;

use holdfast_integration::*;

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
    for command in ["ls", "show web", "doctor --config /run/host", "ls --json"] {
        let printed = String::from_utf8(try_holdfast(&host, command).stdout).unwrap();
        assert!(printed.contains("[2J"), "{printed}");
        assert!(
            !printed.contains("\x1b[2J") && !printed.contains(['\r', '\u{9b}']),
            "{printed:?}"
        );
    }
    assert_eq!(listed(&host, "ls")[0]["workload"], job);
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
        "show a/b/c/d",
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
