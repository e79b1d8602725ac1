fn main() -> std::process::ExitCode {
    cni::serve(&holdfast_plugins::checkpoint::Program)
}
