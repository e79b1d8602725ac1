//! Another project's plugin. All that it sets up is one file for each attachment.

use std::path::PathBuf;

use holdfast_integration::{Attachment, Host};
use serde_json::{Value, json};

use crate::lists;

const NAME: &str = "foreign";
const WORK: &str = "/run/foreign/work";
const REFUSALS: &str = "/run/foreign/refusals";

pub fn entry() -> Value {
    json!({"type": NAME})
}

pub fn install(host: &Host) {
    host.sh(&format!("exec mkdir -p {WORK} {REFUSALS}"));
    // DEL is slow, so that other calls arrive while Holdfast waits for it.
    let script = format!(
        r#"work={WORK}/$CNI_CONTAINERID-$CNI_IFNAME
           fail() {{ echo "{{\"code\":117,\"msg\":\"$1\"}}"; exit 1; }}
           read -r input
           case $CNI_COMMAND in
               ADD) [ ! -e {REFUSALS}/$CNI_CONTAINERID ] || fail "{REFUSAL}"
                    : > $work
                    {PRINT_PREVIOUS_RESULT};;
               CHECK) [ -e $work ] || fail "the foreign plugin's file is missing";;
               DEL) rm -f $work; sleep 0.1;;
           esac"#
    );
    host.install_script(NAME, &script);
}

/// Its error while it [refuses](refusing).
pub const REFUSAL: &str = "the foreign plugin refuses";

/// Cuts `prevResult` out of the input by counting braces, since a host need not have `jq`.
const PRINT_PREVIOUS_RESULT: &str = r#"rest=${input#*\"prevResult\":} result= depth=0
    while part=${rest%%[{\}]*}; rest=${rest#"$part"}; [ -n "$rest" ]; do
        case $rest in
            {*) result=$result$part{ depth=$((depth + 1));;
            *) result=$result$part} depth=$((depth - 1));;
        esac
        rest=${rest#?}
        [ $depth -gt 0 ] || break
    done
    printf '%s\n' "$result""#;

/// Makes its ADD fail for this container while `work` runs.
pub fn refusing<T>(host: &Host, id: &str, work: impl FnOnce() -> T) -> T {
    host.write(format!("{REFUSALS}/{id}"), "");
    let outcome = work();
    host.sh(&format!("exec rm {REFUSALS}/{id}"));
    outcome
}

/// Its files, for all attachments.
pub fn files(host: &Host) -> Vec<PathBuf> {
    host.files(WORK)
}

/// The file that this attachment should have, if its list has the plugin.
pub fn file_of(attachment: &Attachment) -> Option<PathBuf> {
    let Attachment { id, ifname, .. } = attachment;
    lists::has_plugin(&attachment.network, NAME).then(|| format!("{WORK}/{id}-{ifname}").into())
}
