fn main() -> std::process::ExitCode {
    cni::serve(&holdfast_plugins::static_ipam::Static)
}
