#![no_main]

kernel::lean_main!(cni::serve(&holdfast_plugins::static_ipam::Static));
