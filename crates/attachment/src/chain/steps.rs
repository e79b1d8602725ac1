//! A recorded chain, and the calls that need nothing else.

use cni::json::{self, Field};
use cni::{CniResult, Invocation, Target, Verb};
use serde_json::{Value, json};

use crate::error::Failures;
use crate::{Chain, Result, Step};

impl Chain {
    pub(super) fn new(input: Option<CniResult>, plugins: Vec<Invocation>) -> Self {
        let steps = plugins.into_iter().map(|configured| Step {
            configured,
            sent: None,
            result: None,
        });
        Self {
            input,
            steps: steps.collect(),
            former: None,
        }
    }

    /// A chain that may have been run without a record of it.
    pub(super) fn presumed(plugins: Vec<Invocation>, result: Option<&CniResult>) -> Self {
        let steps = plugins.into_iter().map(|plugin| Step {
            sent: Some(plugin.clone()),
            configured: plugin,
            result: result.cloned(),
        });
        Self {
            input: None,
            steps: steps.collect(),
            former: None,
        }
    }

    /// The final result, once every plugin has run.
    pub fn result(&self) -> Option<&CniResult> {
        self.steps.last()?.result.as_ref()
    }

    /// The result after the first `count` plugins, or as far as they came.
    pub(super) fn result_after(&self, count: usize) -> Option<&CniResult> {
        self.steps
            .iter()
            .take(count)
            .rev()
            .find_map(|step| step.result.as_ref())
            .or(self.input.as_ref())
    }

    /// A list may have several `checkpoint`s. Each is known by its first plugin, or by being first
    /// itself.
    pub(super) fn is_same_as(&self, other: &Self) -> bool {
        let first = |chain: &Self| {
            chain
                .steps
                .first()
                .map(|step| step.configured.plugin.clone())
        };
        first(self) == first(other) || (self.input.is_none() && other.input.is_none())
    }

    /// `CNI_ARGS` is left out: Nomad orders it anew for each call.
    pub(super) fn has_plugins_of(&self, other: &Self) -> bool {
        let inputs = |chain: &Self| {
            chain
                .steps
                .iter()
                .map(|step| step.configured.input.clone())
                .collect::<Vec<_>>()
        };
        inputs(self) == inputs(other)
    }

    /// DEL of the plugins from `first` on, in reverse. Each is reached although another fails.
    pub(super) fn undo(&self, first: usize, target: &Target) -> Result<()> {
        let mut failures = Failures::default();
        for plugin in self
            .steps
            .iter()
            .skip(first)
            .rev()
            .filter_map(|step| step.sent.as_ref())
        {
            let previous = self.result_after(self.steps.len()).filter(|_| {
                plugin
                    .config()
                    .is_ok_and(|config| config.version >= cni::Version::CHECK)
            });
            failures.keep(plugin.call(Verb::Del, Some(target), previous));
        }
        failures.into_result()
    }

    /// The first plugin whose CHECK fails, and its error.
    pub(super) fn check(
        &self,
        target: &Target,
        result: &CniResult,
        environment: &[(&str, &str)],
    ) -> Option<(usize, cni::Error)> {
        let result = moved_to(result, &target.sandbox);
        let mut plugins = self
            .steps
            .iter()
            .filter_map(|step| step.sent.as_ref())
            .enumerate();
        plugins.find_map(|(number, plugin)| {
            Some((
                number,
                plugin
                    .call_with(Verb::Check, Some(target), Some(&result), environment)
                    .err()?,
            ))
        })
    }
}

pub(super) fn moved_to(result: &CniResult, sandbox: &str) -> CniResult {
    let mut result = result.clone();
    // A virtual machine's interface has its ID there, and not a path.
    let paths = result
        .interfaces
        .iter_mut()
        .filter_map(|interface| interface.sandbox.as_mut())
        .filter(|path| path.starts_with('/'));
    paths.for_each(|path| *path = sandbox.into());
    result
}

/// The same call, asking its IPAM for the addresses of `former` and its plugin for
/// the MAC. `None` where there is nobody to ask, or the caller has asked already.
pub(crate) fn asking_for(
    plugin: &Invocation,
    former: &CniResult,
    ifname: &str,
) -> Option<Invocation> {
    let config = plugin.config().ok()?;
    // `static` would take the request in place of its own addresses and gateways.
    config
        .get("ipam")
        .get("type")
        .text()
        .ok()?
        .filter(|&ipam| ipam != "static")?;
    let (args, cni) = (config.get("args"), config.get("args").get("cni"));
    let asked = cni.get("ips").is_set()
        || config.get("runtimeConfig").get("ips").is_set()
        || cni::Args(plugin.args.clone()).get("IP").is_some();
    let addresses: Vec<_> = former.ips_of(ifname).map(|ip| ip.address.ip()).collect();
    if asked || addresses.is_empty() {
        return None;
    }
    let object = |field: &Field| field.raw().cloned().unwrap_or(json!({}));
    let (mut document, mut outer, mut inner) =
        (config.document.clone(), object(&args), object(&cni));
    json::set(&mut inner, "ips", json!(addresses));
    if !cni.get("mac").is_set() && cni::Args(plugin.args.clone()).get("MAC").is_none() {
        json::set(
            &mut inner,
            "mac",
            former
                .inside(ifname)
                .map_or(Value::Null, |inside| json!(inside.mac)),
        );
    }
    json::set(&mut outer, "cni", inner);
    json::set(&mut document, "args", outer);
    Some(Invocation {
        input: document.to_string(),
        ..plugin.clone()
    })
}
