//! Keeping the metrics current. No failure here ends `watch`, since healing matters more.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result};
use journal::if_present;

use super::http::Server;
use super::worker::Worker;
use crate::cli::Watch;
use crate::metrics;
use crate::output::Recurring;

/// `None` unless metrics were asked for. The worker gathers them whenever it is sent the time of the
/// last look. If either thread is stuck, that time grows old where Prometheus can see it.
pub fn start(options: &Watch) -> Result<Option<Worker<u64>>> {
    let path = options.metrics_file.clone();
    let server = options.metrics_listen.map(Server::start).transpose()?;
    if path.is_none() && server.is_none() {
        return Ok(None);
    }
    let mut failure = Recurring::default();
    let export = move |last_look| {
        let host = crate::open_host()?;
        let text = metrics::text(&host, Some(last_look)).context("cannot gather the metrics")?;
        if let Some(server) = &server {
            server.publish(&text);
        }
        let Some(path) = &path else {
            return Ok(());
        };
        replace(path, &text).with_context(|| format!("cannot write the metrics to {path:?}"))
    };
    let work = move |last_look| {
        failure.report(export(last_look));
        None
    };
    Worker::start("metrics", work).map(Some)
}

/// A reader sees the old text or the new. The collector passes over the draft, as it is no `.prom`.
fn replace(path: &Path, text: &str) -> io::Result<()> {
    let draft = path.with_added_extension("draft");
    // The directory may be another user's, so a link in the draft's place is not followed.
    if_present(fs::remove_file(&draft))?;
    let mut file = File::create_new(&draft)?;
    file.set_permissions(Permissions::from_mode(0o644))?;
    file.write_all(text.as_bytes())?;
    fs::rename(&draft, path)
}
