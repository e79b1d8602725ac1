//! Other plugins' work on an interface that has been made again. Only the runtime's cache knows of
//! those that ran outside a `checkpoint`.

use cni::Invocation;
use model::Record;
use plugins::BUILTINS;

use crate::adopt::cache;
use crate::cli::Places;

/// Says what is lost, if anything is known to be.
pub fn lost_work(record: &Record) -> Option<String> {
    let call = cache::call_of(&record.id, &Places::usual())?;
    let wrapped = Vec::from_iter(record.chains.iter().flat_map(|chain| &chain.calls));
    let is_lost = |plugin: &&Invocation| {
        BUILTINS.iter().all(|own| own.name != plugin.plugin)
            && (wrapped.iter()).all(|call| call.configured.plugin != plugin.plugin)
    };
    let lost = Vec::from_iter(call.plugins.iter().filter(is_lost).map(|one| &*one.plugin));
    (!lost.is_empty()).then(|| {
        format!(
            "its new interface lacks the work of {}: restart the container, and use checkpoint",
            lost.join(" and ")
        )
    })
}
