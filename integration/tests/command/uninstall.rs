//! Containers start and stop while the plugins change hands.

use std::io::Write;
use std::process::Child;
use std::thread;

use holdfast_integration::*;

use crate::install::install_in_cni_path;
use crate::support::*;

fn installed_over_the_reference(backend: Backend) -> Result<Host, Missing> {
    let options = Host::options().backend(backend);
    let host = options.plugins(Plugins::Reference).start()?;
    install_in_cni_path(&host);
    Ok(host)
}

fn uninstall(host: &Host, options: &str) {
    holdfast(host, &format!("uninstall --to {CNI_PATH} {options}"));
}

fn on_port(id: &str, port: u16) -> Attachment {
    Attachment::new(&ipv4().at_version("1.0.0"), id).port(port, SERVED_PORT)
}

#[test]
fn hand_back_in_the_middle_of_the_references_del_leaves_nothing() {
    let after_portmap_alone = [Backend::IptablesNft, Backend::IptablesLegacy].map(|one| (one, 1));
    for (backend, done) in Backend::ALL
        .map(|one| (one, 2))
        .into_iter()
        .chain(after_portmap_alone)
    {
        let host = need!(installed_over_the_reference(backend));
        let web = host.launch_cached(on_port("web", 8080));
        uninstall(&host, "--files-only");
        let (before, after) = ["portmap", "firewall", "bridge"].split_at(done);
        let del = |plugin: &&str| {
            drop(
                host.run(&host.call(plugin, Verb::Del, &web.attachment))
                    .unwrap(),
            )
        };

        before.iter().for_each(del);
        holdfast(&host, "hand-back");
        after.iter().for_each(del);

        host.assert_clean();
        host.assert_works(&host.launch(on_port("next", 8080)));
    }
}

/// A `portmap` that has started, and waits for its input.
struct LatePortmap {
    process: Child,
    call: Call,
    web: Workload,
}

impl LatePortmap {
    fn start(host: &Host) -> Self {
        let whole = on_port("web", 8080);
        let mut web = host.launch(Attachment::new(
            &whole.network.clone().without("portmap"),
            "web",
        ));
        let result = web.attachment.result.take();
        web.attachment = whole;
        web.attachment.result = result;
        let call = host.call("portmap", Verb::Add, &web.attachment);
        let process = host.enter(|| call.command().spawn()).unwrap();
        Self { process, call, web }
    }

    fn finish(mut self) -> Workload {
        let mut input = self.process.stdin.take().unwrap();
        input.write_all(&self.call.stdin).unwrap();
        drop(input);
        self.call
            .interpret(&self.process.wait_with_output().unwrap())
            .unwrap();
        self.web
    }
}

#[track_caller]
fn assert_port_goes_with_it(host: &Host, web: Workload) {
    host.assert_works(&web);
    host.del(&web.attachment).unwrap();
    let address = format!("IgnoreUnknown=1;IP={}", web.result().ipv4());
    let _next = host.launch(on_port("next", 8081).arg(&address));
    host.outside().assert_unreachable((HOST_V4, 8080));
}

#[test]
fn uninstall_waits_for_a_call_that_is_under_way() {
    for backend in [Backend::IptablesNft, Backend::Nftables] {
        let host = need!(installed_over_the_reference(backend));
        let late = LatePortmap::start(&host);

        let web = thread::scope(|scope| {
            let uninstall = scope.spawn(|| uninstall(&host, ""));
            // Pausing is how it waits.
            let waits = || {
                host.try_sh("for pid in $(pgrep -f '^holdfast uninstall'); do [ /proc/$pid/ns/mnt -ef /proc/self/ns/mnt ] && grep -q nanosleep /proc/$pid/wchan && exit; done; false")
            };
            wait_until("uninstall to wait", || {
                uninstall.is_finished() || waits().status.success()
            });
            late.finish()
        });

        host.assert_holdfast_has_left();
        assert_port_goes_with_it(&host, web);
    }
}

#[test]
fn the_port_of_a_portmap_that_outlasts_uninstall_goes_with_its_container() {
    let host = need!(installed_over_the_reference(Backend::IptablesNft));
    host.set_env("HOLDFAST_TIMEOUT", "1");
    let late = LatePortmap::start(&host);

    uninstall(&host, "");

    assert_port_goes_with_it(&host, late.finish());
}

#[test]
fn no_call_fails_and_nothing_is_left_while_the_plugins_come_and_go() {
    const ROUNDS: usize = 12;
    for backend in [Backend::IptablesNft, Backend::Nftables] {
        let host = &need!(installed_over_the_reference(backend));
        let first = host.launch(on_port("first", 7000));
        thread::scope(|scope| {
            let operator = scope.spawn(|| {
                for _ in 0..ROUNDS {
                    install_in_cni_path(host);
                    uninstall(host, "");
                }
            });
            for number in (0..).take_while(|_| !operator.is_finished()) {
                let web = host.launch(on_port(&format!("web-{number}"), 8080));
                host.outside()
                    .assert_reaches((HOST_V4, 8080), &web.attachment.id);
                host.del(&web.attachment).unwrap();
            }
        });
        host.assert_works(&first);
        host.del(&first.attachment).unwrap();
        host.assert_clean();
    }
}
