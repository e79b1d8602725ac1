fn main() -> std::process::ExitCode {
    holdfast_plugins::serve(&holdfast_plugins::vlan::DEFINITION)
}
