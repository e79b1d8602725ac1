#![no_main]

kernel::lean_main!(holdfast_plugins::serve(
    &holdfast_plugins::loopback::DEFINITION
));
