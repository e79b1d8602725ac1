//! Running the `holdfast` command on a host.

use std::process::Output;

use crate::Host;

pub fn try_holdfast(host: &Host, arguments: &str) -> Output {
    host.try_sh(&format!("exec holdfast {arguments}"))
}

/// Everything that a run that must exit with 1 printed.
#[track_caller]
pub fn refusal(host: &Host, arguments: &str) -> String {
    let output = try_holdfast(host, arguments);
    assert_eq!(
        output.status.code(),
        Some(1),
        "holdfast {arguments}: {output:?}"
    );
    String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
}

#[track_caller]
pub fn assert_mentions(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "no {part:?} in:\n{text}");
    }
}
