//! Once a host has its shared rules, the plugins run no other program.

use std::process::Command;

use holdfast_integration::*;

use crate::dual_stack;

#[test]
fn a_usual_add_check_or_del_runs_no_other_program() {
    let strace = need!(tools::STRACE.get());
    for network in [Network::nomad(), dual_stack().with_checkpoint()] {
        let host = need!(Host::new());
        host.add_tool(&strace);
        host.drop_forwarding();
        host.add_nomad_admin_rule();
        let _first = host.launch(Attachment::nomad_on(&network, "first").port(9000, 80));

        let traced = |call: &Call| {
            let mut command = Command::new(strace.program("strace"));
            command.args([
                "-f",
                "-qq",
                "-e",
                "trace=execve,execveat",
                "-o",
                "/run/trace",
            ]);
            let output = call.output_under(command);
            let trace = std::fs::read_to_string("/run/trace").unwrap();
            let programs = trace.matches("execve").count();
            assert_eq!(
                programs, 1,
                "{} ran more than itself:\n{trace}",
                call.plugin
            );
            output
        };
        let _container = host.container("web");
        let mut web = Attachment::nomad_on(&network, "web").port(8080, 80);
        host.add_with(&mut web, traced).unwrap();
        host.check_with(&web, traced).unwrap();
        host.del_with(&web, traced).unwrap();
    }
}

#[test]
fn the_plugins_are_static() {
    let host = need!(Host::new());
    // A root with nothing else in it has no loader and no libraries.
    for plugin in product::PLUGINS {
        host.sh(&format!(
            "mkdir -p /run/empty; cp {CNI_PATH}/{plugin} /run/empty; chroot /run/empty /{plugin}"
        ));
    }
}
