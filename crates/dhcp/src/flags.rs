//! The daemon's flags, which are the reference's and are read as Go reads them.

use std::path::PathBuf;
use std::time::Duration;

use crate::keys::USUAL_SOCKET;

pub(crate) const USAGE: &str = "\
Usage: dhcp daemon [FLAG]...
  -broadcast               Have servers broadcast their answers
  -hostprefix DIRECTORY    Where the host's files are, for a daemon in a container
  -pidfile FILE            Write the daemon's process ID there
  -resendmax DURATION      The longest pause between two attempts (62s)
  -resendtimeout DURATION  How long an ADD waits for a lease (208s)
  -socketpath FILE         Where to listen, unless systemd passes a socket (/run/cni/dhcp.sock)
  -timeout DURATION        How long one attempt waits for an answer (10s)";

#[derive(Clone, Debug, PartialEq)]
pub struct Flags {
    pub(crate) broadcast: bool,
    pub(crate) host_prefix: PathBuf,
    pub(crate) pid_file: Option<PathBuf>,
    pub(crate) resend_max: Duration,
    pub(crate) resend_timeout: Duration,
    pub(crate) socket: PathBuf,
    pub(crate) timeout: Duration,
}

impl Default for Flags {
    fn default() -> Self {
        Self {
            broadcast: false,
            host_prefix: "/".into(),
            pid_file: None,
            resend_max: Duration::from_secs(62),
            resend_timeout: Duration::from_secs(208),
            socket: USUAL_SOCKET.into(),
            timeout: Duration::from_secs(10),
        }
    }
}

impl Flags {
    /// `None` if help was asked for.
    pub fn read(mut words: impl Iterator<Item = String>) -> Result<Option<Self>, String> {
        let mut flags = Self::default();
        while let Some(word) = words.next() {
            let flag = word.trim_start_matches('-');
            let (name, attached) = flag
                .split_once('=')
                .map_or((flag, None), |(name, value)| (name, Some(value)));
            let mut value = || {
                attached
                    .map(String::from)
                    .or_else(|| words.next())
                    .ok_or(format!("-{name} needs a value"))
            };
            let path = |text: String| (!text.is_empty()).then(|| PathBuf::from(text));
            let duration = |text: String| {
                let parsed = humantime::parse_duration(&text)
                    .ok()
                    .filter(|&time| time <= Duration::from_hours(24 * 365));
                parsed.ok_or(format!(
                    "-{name} is {text:?}: expected a duration such as 10s or 1m30s"
                ))
            };
            match name {
                "h" | "help" => return Ok(None),
                "broadcast" => {
                    flags.broadcast = match attached.unwrap_or("true").to_lowercase().as_str() {
                        "1" | "t" | "true" => true,
                        "0" | "f" | "false" => false,
                        other => {
                            return Err(format!("-broadcast is {other:?}: expected true or false"));
                        }
                    }
                }
                "hostprefix" => flags.host_prefix = path(value()?).unwrap_or("/".into()),
                "pidfile" => flags.pid_file = path(value()?),
                "resendmax" => flags.resend_max = duration(value()?)?,
                "resendtimeout" => flags.resend_timeout = duration(value()?)?,
                "socketpath" => flags.socket = path(value()?).unwrap_or(USUAL_SOCKET.into()),
                "timeout" => flags.timeout = duration(value()?)?,
                _ => return Err(format!("there is no flag {word:?}")),
            }
        }
        Ok(Some(flags))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(line: &str) -> Result<Option<Flags>, String> {
        Flags::read(line.split(' ').map(String::from))
    }

    #[test]
    fn each_of_gos_spellings_is_read() {
        let expected = Flags {
            broadcast: true,
            host_prefix: "/host".into(),
            timeout: Duration::from_millis(1500),
            resend_max: Duration::from_secs(90),
            ..Flags::default()
        };
        let line = "-hostprefix /host --timeout=1.5s -broadcast -resendmax 1m30s -socketpath=";
        assert_eq!(read(line), Ok(Some(expected)));
        assert_eq!(read("--broadcast=false"), Ok(Some(Flags::default())));
        for bad in ["-timeout", "-timeout 10", "-verbose", "-broadcast=maybe"] {
            assert!(read(bad).is_err(), "{bad}");
        }
    }
}
