use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use cni::{Code, Dns, Result};

/// More than any real file, and a bound on a path such as `/dev/zero`.
const SIZE_LIMIT: u64 = 1 << 20;

pub(crate) fn read(path: &Path) -> Result<Dns> {
    let mut bytes = Vec::new();
    let mut read = || {
        // Opening a pipe would block.
        if std::os::unix::fs::FileTypeExt::is_fifo(&path.metadata()?.file_type()) {
            return Err(io::Error::other("it is a pipe"));
        }
        File::open(path)?.take(SIZE_LIMIT).read_to_end(&mut bytes)
    };
    read().map_err(|error| {
        Code::IO_FAILURE.because(format_args!(
            "cannot read ipam.resolvConf {path:?}: {error}"
        ))
    })?;
    Ok(parse(&String::from_utf8_lossy(&bytes)))
}

fn parse(text: &str) -> Dns {
    let mut dns = Dns::default();
    for line in text.trim_start_matches('\u{feff}').lines() {
        let mut words = line.split_whitespace().map(String::from);
        match words.next().as_deref() {
            Some("nameserver") => dns.nameservers.extend(words.next()),
            Some("domain") => dns.domain = words.next().or(dns.domain),
            Some("search") => dns.search.extend(words),
            Some("options") => dns.options.extend(words),
            _ => {}
        }
    }
    dns
}
