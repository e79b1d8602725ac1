use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use holdfast_integration::{Attachment, CNI_PATH, Host, Verb, need};

use super::{Syncs, Syscall, Verdict, trace};

/// A sweep numbers its points. If a busy machine added some, trials would step over others.
#[test]
fn a_write_that_the_kernel_restarts_is_one_point() {
    const ROUNDS: usize = 200;
    const SYSCTL: &str = "/proc/sys/net/ipv4/ip_forward";
    let host = need!(Host::new());
    let plugin = format!("{CNI_PATH}/loopback");
    host.sh(&format!("exec rm {plugin}"));
    host.write_script(
        &plugin,
        &format!("for _ in $(seq {ROUNDS}); do echo 1 > {SYSCTL}; echo 0 > {SYSCTL}; done"),
    );
    let _container = host.container("web");
    let call = host.call("loopback", Verb::Add, &Attachment::nomad("web"));
    let (mut writes, is_over) = (0, AtomicBool::new(false));
    let mut count = |syscall: &Syscall| {
        writes += usize::from(syscall.change() == Some(format!("write {SYSCTL}")));
        Verdict::Run
    };

    let output = thread::scope(|scope| {
        // Making and deleting links takes the lock that the writes wait for.
        scope.spawn(|| {
            while !is_over.load(Ordering::Relaxed) {
                host.sh("ip link add churn up type bridge; ip link delete churn");
            }
        });
        let tracer = scope.spawn(|| host.enter(|| trace(&call, Syncs::Honoured, &mut count)));
        let output = tracer.join();
        is_over.store(true, Ordering::Relaxed);
        output.unwrap()
    });

    assert!(output.status.success(), "{output:?}");
    assert_eq!(writes, 2 * ROUNDS);
}
