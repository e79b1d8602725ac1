#![no_main]

kernel::lean_main!(cni::serve(&holdfast_plugins::checkpoint::Program));
