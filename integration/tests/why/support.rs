//! Asking, and reading the answer.

use holdfast_integration::*;
use serde_json::Value;

pub fn network() -> Network {
    Network::bridged("net", &["10.1.0.0/24"]).at_version("1.0.0")
}

pub fn web_on(network: &Network) -> Attachment {
    Attachment::new(network, "web").port(8080, SERVED_PORT)
}

pub fn launch(host: &Host) -> Workload {
    host.launch(web_on(&network()))
}

pub fn is_reached(host: &Host) -> bool {
    let answer = host.outside().ask_briefly(Protocol::Tcp, (HOST_V4, 8080));
    answer.is_ok_and(|answer| answer.server == "web")
}

/// What `why --json` printed.
#[derive(Debug)]
pub struct Why(pub Value);

impl Why {
    /// Also checks the exit status, and that the page fits the terminal.
    #[track_caller]
    pub fn of(host: &Host, arguments: &str) -> Self {
        let page = host.try_sh(&format!("exec holdfast why {arguments}"));
        let page = String::from_utf8(page.stdout).unwrap();
        println!("$ holdfast why {arguments}\n{page}");
        assert!(page.lines().all(|line| line.len() <= 80), "{page}");
        Self::read(&host.try_sh(&format!("exec holdfast why {arguments} --json")))
    }

    #[track_caller]
    pub fn read(output: &std::process::Output) -> Self {
        let report = serde_json::from_slice(&output.stdout);
        let report: Value = report.unwrap_or_else(|_| panic!("{output:?}"));
        assert_eq!(output.status.success(), report["clear"], "{output:?}");
        Self(report)
    }

    fn ways(&self) -> &[Value] {
        self.0["ways"].as_array().unwrap()
    }

    /// Each way must have been followed as far as `step`.
    #[track_caller]
    pub fn is_clear_through(&self, step: &str) {
        assert_eq!(self.0["clear"], true, "{self:#?}");
        assert!(!self.ways().is_empty());
        for way in self.ways() {
            let mut steps = way["steps"].as_array().unwrap().iter();
            assert!(steps.any(|one| one["step"] == step), "no {step} in {way:#}");
        }
    }

    #[track_caller]
    pub fn fails(&self, kind: &str, words: &[&str]) -> &Self {
        assert_eq!(self.failure()["kind"], kind, "{self:#?}");
        assert_mentions(&self.failure().to_string(), words);
        self
    }

    fn failure(&self) -> &Value {
        &self.ways().last().unwrap()["failure"]
    }

    #[track_caller]
    pub fn command(&self) -> &str {
        self.failure()["command"].as_str().expect("a command")
    }

    /// The port must be dead before the suggested command, and answer after it.
    #[track_caller]
    pub fn is_mended_by_its_command(&self, host: &Host) {
        assert!(!is_reached(host));
        host.sh(self.command());
        assert_eq!(host.outside().tcp((HOST_V4, 8080)).unwrap().server, "web");
        Self::of(host, "8080").is_clear_through("reply");
    }
}
