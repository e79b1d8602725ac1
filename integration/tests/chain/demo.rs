//! The demo checks each of its own steps.

use std::process::Command;

use holdfast_integration::{Host, need, product};

#[test]
fn the_demo_runs_to_its_end() {
    need!(Host::new());
    let mut demo = Command::new(env!("CARGO_BIN_EXE_demo"));
    let output = demo
        .env("HOLDFAST_BIN", product::directory())
        .output()
        .unwrap();
    assert!(output.status.success(), "{output:?}");
}
