use holdfast_plugins::dhcp::{Program, look_at_host};

fn main() -> std::process::ExitCode {
    let mut arguments = std::env::args_os()
        .skip(1)
        .map(|one| one.to_string_lossy().into_owned());
    match arguments.next().as_deref() {
        Some("daemon") => dhcp::daemon::run(arguments, look_at_host),
        _ => cni::serve(&Program),
    }
}
