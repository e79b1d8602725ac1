use serde_json::{Value, json};

use super::*;
use crate::testing::{Scene, dual_stack, link, refusal};

fn scene(keys: Value) -> Scene {
    let mut scene = Scene::new(&DEFINITION, keys);
    scene.previous = Some(dual_stack());
    scene.host.links.push((LinkId::HostEnd, link("veth1")));
    scene
}

#[test]
fn a_bucket_holds_the_burst_and_queues_25_ms_more() {
    let expected = TokenBucket {
        bytes_per_second: 1_000_000,
        buffer: 1_562_500,
        limit: 125_000,
    };
    assert_eq!(TokenBucket::new(1_000_000, 100_000), expected);
}

#[test]
fn a_burst_too_long_for_the_kernel_is_its_longest_and_the_references_wrapped_one_passes() {
    let ours = TokenBucket::new(125_000, 34_360_000);
    assert_eq!(ours.buffer, u32::MAX);
    let with_buffer = |buffer| TokenBucket { buffer, ..ours };
    assert!(ours.is_met_by(with_buffer(32_704)));
    assert!(!ours.is_met_by(with_buffer(32_705)));
    assert!(!TokenBucket::new(125_000, 1000).is_met_by(with_buffer(32_704)));
}

#[test]
fn any_limit_among_the_keys_hides_the_runtimes() {
    let runtime = json!({"bandwidth": {"EgressRate": 800, "EgressBurst": 80}});
    let from_runtime = scene(json!({"runtimeConfig": runtime}));
    assert_eq!(
        from_runtime.spec().adjustments_in_words(),
        ["egress at 800 bit/s through bwp1"]
    );
    assert_eq!(from_runtime.result().interfaces[3].name, "bwp1");
    let hidden = scene(json!({"runtimeConfig": runtime, "ingressRate": 0}));
    assert_eq!(
        (hidden.plan().unwrap(), hidden.result()),
        (vec![], dual_stack())
    );
}

#[test]
fn a_second_entry_in_a_list_keeps_the_firsts_limit() {
    let first = scene(json!({"ingressRate": 1600, "ingressBurst": 80}));
    let second = scene(json!({"egressRate": 800, "egressBurst": 80}));
    let edits = [first, second].map(|entry| entry.plan().unwrap()).concat();
    assert_eq!(model::Spec::of(&edits).adjustments_in_words().len(), 2);
}

#[test]
fn it_refuses_half_a_limit_too_large_a_burst_and_an_interface_with_no_host_end() {
    for (keys, start) in [
        (json!({"ingressRate": 800}), "ingressBurst is missing"),
        (json!({"egressBurst": 800}), "egressRate is missing"),
        (
            json!({"egressRate": 8, "egressBurst": LARGEST_BURST + 1}),
            "egressBurst is 34359738360",
        ),
    ] {
        assert!(refusal(&DEFINITION, keys).starts_with(start), "{start}");
    }
    let mut scene = scene(json!({"egressRate": 800, "egressBurst": 80}));
    scene.host.links.clear();
    assert!(scene.plan().unwrap_err().message.contains("no veth"));
}
