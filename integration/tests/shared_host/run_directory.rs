//! Every verb works while `/run` takes no writes.

use std::fs::{self, File};
use std::thread;

use holdfast_integration::*;
use nix::mount::{MsFlags, mount};
use serde_json::json;

use crate::support::*;

#[derive(Clone, Copy, Debug)]
enum Trouble {
    ReadOnly,
    NoBlocks,
    NoInodes,
}

impl Trouble {
    const ALL: [Self; 3] = [Self::ReadOnly, Self::NoBlocks, Self::NoInodes];

    fn begin(self, host: &Host) {
        let remount = |flags: MsFlags, options: &str| {
            let flags = flags | MsFlags::MS_REMOUNT;
            mount(None::<&str>, "/run", None::<&str>, flags, Some(options)).unwrap();
        };
        host.enter(|| {
            match self {
                Self::ReadOnly => remount(MsFlags::MS_BIND | MsFlags::MS_RDONLY, ""),
                Self::NoBlocks => {
                    remount(MsFlags::empty(), "size=1m");
                    fs::write("/run/filler", vec![0; 2 << 20]).unwrap_err();
                }
                Self::NoInodes => {
                    remount(MsFlags::empty(), "nr_inodes=256");
                    (0..).find(|number| File::create(format!("/run/filler-{number}")).is_err());
                }
            }
            fs::write("/run/proof", "room").expect_err("a write to /run");
        });
    }
}

/// Runs `test` on a new host for each trouble, with and without our directory in `/run`.
/// The test sets its scene, and then calls the function that it is given to start the trouble.
fn for_each_trouble(backend: Backend, troubles: &[Trouble], test: impl Fn(&Host, &dyn Fn())) {
    for trouble in troubles {
        for preparation in ["mkdir -p /run/holdfast", "rm -rf /run/holdfast"] {
            println!("{backend:?}, {trouble:?}, after `{preparation}`");
            let host = need!(Host::options().backend(backend).start());
            test(&host, &|| {
                host.sh(preparation);
                trouble.begin(&host);
            });
        }
    }
}

#[track_caller]
fn assert_checked_repaired_and_removed(host: &Host, workload: &Workload) {
    host.check_only(&workload.attachment).unwrap();
    assert_noticed_and_mended(host, workload, "a flush", || host.flush_firewall());
    host.del(&workload.attachment).unwrap();
    host.assert_clean();
}

#[test]
fn check_repair_and_del_work() {
    for backend in Backend::ALL {
        for_each_trouble(backend, &Trouble::ALL, |host, begin_trouble| {
            let web = host.launch(web_on(&ipv4().with_checkpoint()));
            begin_trouble();
            assert_checked_repaired_and_removed(host, &web);
        });
    }
}

#[test]
fn check_repair_and_del_work_for_nomad_whose_leases_are_in_a_full_run() {
    let troubles = [Trouble::NoBlocks, Trouble::NoInodes];
    for_each_trouble(Backend::IptablesNft, &troubles, |host, begin_trouble| {
        let job = host.launch(Attachment::nomad("job").port(8080, SERVED_PORT));
        begin_trouble();
        assert_checked_repaired_and_removed(host, &job);
    });
}

#[test]
fn adds_at_once_each_get_an_address_of_their_own() {
    for_each_trouble(
        Backend::IptablesNft,
        &Trouble::ALL,
        |host, begin_trouble| {
            let containers = ["a", "b", "c", "d"].map(|id| host.container(id));
            begin_trouble();

            let workloads: Vec<Workload> = thread::scope(|scope| {
                let start = |(container, port): (Container, u16)| {
                    scope.spawn(move || {
                        container.serve(SERVED_PORT);
                        let attachment = Attachment::new(&ipv4(), container.name());
                        let attachment = host.attach(attachment.port(port, SERVED_PORT));
                        Workload {
                            container,
                            attachment,
                        }
                    })
                };
                let adds: Vec<_> = containers.into_iter().zip(8080..).map(start).collect();
                adds.into_iter().map(|add| add.join().unwrap()).collect()
            });

            assert_eq!(host.leases().len(), workloads.len());
            for workload in &workloads {
                host.assert_works(workload);
                host.del(&workload.attachment).unwrap();
            }
            host.assert_clean();
        },
    );
}

#[test]
fn a_del_still_waits_for_the_add_that_is_under_way() {
    let (started, released) = (format!("{SCRATCH}/started"), format!("{SCRATCH}/released"));
    let result =
        json!({"cniVersion": "1.0.0", "ips": [{"address": "10.1.0.9/24", "gateway": "10.1.0.1"}]});
    let slow_ipam = format!(
        "[ $CNI_COMMAND = ADD ] || exit 0
         touch {started}
         until [ -e {released} ]; do sleep 0.05; done
         echo '{result}'"
    );
    let web = Attachment::new(
        &ipv4().set("bridge", "ipam", json!({"type": "slow"})),
        "web",
    );

    for_each_trouble(
        Backend::IptablesNft,
        &Trouble::ALL,
        |host, begin_trouble| {
            host.install_script("slow", &slow_ipam);
            let _container = host.container("web");
            begin_trouble();

            let impatient_del = host
                .call("bridge", Verb::Del, &web)
                .with_env("HOLDFAST_TIMEOUT", "1");
            let (add, del) = thread::scope(|scope| {
                let add = scope.spawn(|| host.add(&mut web.clone()));
                wait_until("the IPAM plugin", || {
                    add.is_finished() || host.enter(|| fs::exists(&started).unwrap())
                });
                let del = host.run(&impatient_del);
                host.write(&released, "");
                (add.join().unwrap(), del)
            });

            add.unwrap();
            assert_eq!(
                del.unwrap_err().code,
                11,
                "the code for \"try again later\""
            );
        },
    );
}
