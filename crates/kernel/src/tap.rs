//! Tap links, which only `/dev/net/tun` can make.

use std::fs::{self, File};
use std::io;
use std::process::Command;

use crate::{During, Result, program, sys};

const DEVICE: &str = "/dev/net/tun";

#[derive(Clone, Debug, Default, PartialEq)]
pub struct TapOptions {
    pub has_many_queues: bool,
    pub owner: Option<u32>,
    pub group: Option<u32>,
    pub selinux_context: Option<String>,
}

impl TapOptions {
    /// Makes one, down, in the namespace that this thread is in. It appears whole or not at all.
    pub fn create(&self, name: &str) -> Result<()> {
        if let Some(context) = &self.selinux_context {
            return self.create_as(context, name);
        }
        let queues = if self.has_many_queues {
            libc::IFF_MULTI_QUEUE
        } else {
            0
        };
        let flags = libc::IFF_TAP | libc::IFF_NO_PI | libc::IFF_TUN_EXCL | queues;
        let opened = File::options().read(true).write(true).open(DEVICE);
        let file = opened.during(|| format!("open {DEVICE}"))?;
        sys::create_tun(&file, name, flags, self.owner, self.group)
            .during(|| "make a tap link".into())
    }

    /// A tap has the context of the process that made it, and only a new program can be given one.
    fn create_as(&self, context: &str, name: &str) -> Result<()> {
        let ip = program::find("ip").ok_or(nix::Error::ENOENT);
        let mut command =
            Command::new(ip.during(|| "find `ip`, which selinuxContext needs".into())?);
        command.args(["tuntap", "add", "mode", "tap", "name", name]);
        command.args(self.has_many_queues.then_some("multi_queue"));
        for (word, id) in [("user", self.owner), ("group", self.group)] {
            command.args(id.iter().flat_map(|id| [word.into(), id.to_string()]));
        }
        let set_context = |text: &str| {
            fs::write("/proc/thread-self/attr/exec", text)
                .during(|| format!("run a program in the SELinux context {context:?}"))
        };
        set_context(context)?;
        let output = program::run(&mut command, &[], 1 << 20);
        set_context("\n")?;
        let output = output?;
        let complaint = || io::Error::other(String::from_utf8_lossy(&output.stderr).trim());
        (output.status.success().then_some(()).ok_or_else(complaint))
            .during(|| "make a tap link".into())
    }
}
