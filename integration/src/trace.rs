//! Records a plugin's system calls, for tests that count work. A busy machine makes a call
//! happen again and again, and none of that is counted.

use std::collections::BTreeSet;
use std::fs;
use std::process::Command;

use crate::{BIN_DIR, Call, Launcher};

/// System calls, as strace prints them. The host must have been given strace.
#[derive(Default)]
pub struct Trace {
    calls: Vec<String>,
}

impl Trace {
    /// A launcher that records the plugin's own calls: those that its caller waits for.
    pub fn of_the_plugin(&mut self) -> impl Launcher {
        self.launcher(&[])
    }

    /// A launcher that also records the calls of every process that the plugin starts.
    pub fn with_children(&mut self) -> impl Launcher {
        // A file for each process keeps their lines whole.
        self.launcher(&["-ff"])
    }

    /// Like [`Self::with_children`], with numbers for names. A link's index then reads the same
    /// before and after the link has gone.
    pub fn with_children_in_numbers(&mut self) -> impl Launcher {
        self.launcher(&["-ff", "-Xraw"])
    }

    fn launcher(&mut self, options: &'static [&'static str]) -> impl Launcher {
        move |call: &Call| {
            let directory = tempfile::tempdir_in("/run").unwrap();
            let mut strace = Command::new(format!("{BIN_DIR}/strace"));
            strace.args(options).args(["-qqy", "-s", "256", "-o"]);
            strace.arg(directory.path().join("trace"));
            let output = call.output_under(strace);
            for file in fs::read_dir(&directory).unwrap() {
                self.record(&fs::read_to_string(file.unwrap().path()).unwrap());
            }
            output
        }
    }

    /// The kernel restarts a write to some sysctls for as long as anyone, in any namespace, holds
    /// the RTNL lock. strace prints each attempt, and there can be thousands.
    fn record(&mut self, printed: &str) {
        let is_restarted = |call: &str| call.contains("= ? ERESTART");
        let ended = printed.lines().filter(|call| !is_restarted(call));
        self.calls.extend(ended.map(String::from));
    }

    pub fn calls(&self) -> impl Iterator<Item = &str> {
        self.calls.iter().map(String::as_str)
    }

    pub fn calls_to(&self, names: &[&str]) -> impl Iterator<Item = &str> {
        self.calls().filter(|call| is_one_of(call, names))
    }

    pub fn journals_opened(&self) -> usize {
        let opens = self.calls_to(&["open", "openat"]);
        opens.filter(|call| call.contains(".jsonl\"")).count()
    }

    /// Without their sequence numbers, and without those that only ask again after a pause.
    pub fn netlink_requests(&self) -> Vec<String> {
        let (mut requests, mut seen) = (Vec::new(), BTreeSet::new());
        let mut is_polling = false;
        for call in self.calls() {
            if is_one_of(call, &["nanosleep", "clock_nanosleep"]) {
                is_polling = true;
            } else if is_one_of(call, &["sendto", "sendmsg"]) {
                let fields = call.split(", ");
                let request: String = fields.filter(|f| !f.starts_with("nlmsg_seq=")).collect();
                if seen.insert(request.clone()) {
                    is_polling = false;
                }
                if !is_polling {
                    requests.push(request);
                }
            }
        }
        requests
    }
}

fn is_one_of(call: &str, names: &[&str]) -> bool {
    call.split_once('(')
        .is_some_and(|(name, _)| names.contains(&name))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn trace_of(calls: &[&str]) -> Trace {
        let mut trace = Trace::default();
        trace.record(&calls.join("\n"));
        trace
    }

    #[test]
    fn a_call_that_the_kernel_restarts_counts_once() {
        let write = r#"write(9</proc/sys/net/ipv4/ip_forward>, "1", 1)"#;
        let restarted = format!("{write} = ? ERESTARTNOINTR (To be restarted)");
        let ended = format!("{write} = 1");

        let trace = trace_of(&[&restarted, &restarted, &ended]);

        assert_eq!(Vec::from_iter(trace.calls_to(&["write"])), [ended]);
    }

    #[test]
    fn a_repeated_request_counts_unless_it_is_a_poll() {
        let pause = "clock_nanosleep(CLOCK_MONOTONIC, 0, {tv_sec=0, tv_nsec=100000}, NULL) = 0";
        let [first, again, other] = [(1, 7), (2, 7), (3, 8)].map(|(sequence, link)| {
            format!("sendto(3, [{{nlmsg_len=32, nlmsg_seq={sequence}, ifi_index={link}}}]) = 32")
        });
        let count = |calls: &[&str]| trace_of(calls).netlink_requests().len();

        assert_eq!(count(&[&first, &again]), 2);
        assert_eq!(count(&[&first, pause, &again, pause, &again]), 1);
        assert_eq!(count(&[&first, pause, &again, &other, &again]), 3);
    }
}
