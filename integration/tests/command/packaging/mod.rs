//! Each way of installing Holdfast gives a host that works, with no checkout beside it.

mod cargo_install;
mod make;
mod managers;
mod packages;

use std::path::Path;
use std::process::Command;

use holdfast_integration::tools::workspace;
use holdfast_integration::*;

fn bare_host() -> Result<Host, Missing> {
    Host::options().plugins(Plugins::None).start()
}

#[track_caller]
fn run(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(
        output.status.success(),
        "{command:?}: {}",
        String::from_utf8_lossy(&output.stderr)
    );
    String::from_utf8(output.stdout).unwrap()
}

/// Nomad's chain, a flush, a repair and a DEL, on a host from which the checkout is hidden.
fn assert_runs_the_main_job(host: &Host, plugins: &Path, command: &Path) {
    host.install_plugins(plugins, &product::PLUGINS);
    // The harness's own tools are under `target`, which therefore stays.
    for part in ["conflist", "crates", "packaging", "plugins"].map(|part| workspace().join(part)) {
        host.sh(&format!("mount -t tmpfs tmpfs '{}'", part.display()));
    }
    let web = Attachment::nomad_on(&Network::nomad().with_checkpoint(), "web");
    let web = host.launch(web.port(8080, 80));
    host.assert_works(&web);
    host.flush_firewall();
    run(host.command(command).arg("repair"));
    host.assert_works(&web);
    host.check(&web.attachment).unwrap();
    host.del(&web.attachment).unwrap();
    host.assert_clean();
}
