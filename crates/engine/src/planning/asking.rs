//! Asking a foreign plugin for what it gave before.

use cni::json::{self, Field};
use cni::{CniResult, Invocation};
use serde_json::{Value, json};

/// The same call, asking its IPAM for the addresses of `former` and its plugin for
/// the MAC. `None` where there is nobody to ask, or the caller has asked already.
pub(crate) fn asking_for(
    plugin: &Invocation,
    former: &CniResult,
    ifname: &str,
) -> Option<Invocation> {
    let config = plugin.config().ok()?;
    let ipam = config.get("ipam");
    // One that is told its addresses would take the request in their place, and lose their gateways.
    if ipam.get("type").text().ok()?.is_none() || ipam.get("addresses").is_set() {
        return None;
    }
    let args = config.get("args");
    let cni = args.get("cni");
    let asked = cni.get("ips").is_set()
        || config.get("runtimeConfig").get("ips").is_set()
        || cni::Args(plugin.args.clone()).get("IP").is_some();
    let addresses = former.addresses_of(ifname);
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
