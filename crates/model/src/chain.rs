//! A chain of plugins that has been run on a runtime's behalf, and what to run again.

use std::net::IpAddr;

use cni::{CniResult, Invocation};

#[derive(Clone, Debug, PartialEq)]
pub struct Chain {
    /// The result of the plugins before it.
    pub input: Option<CniResult>,
    pub calls: Vec<Call>,
    /// While calls are to be made again: the last result, whose addresses and MAC should be kept.
    pub former: Option<CniResult>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Call {
    pub configured: Invocation,
    /// What the plugin was given; `None` until it is started.
    pub sent: Option<Invocation>,
    /// `None` until it has succeeded, and again once it is to be run anew.
    pub result: Option<CniResult>,
    /// Whether it is one of ours and ran in our process. Its edits are then in the record.
    pub in_process: bool,
}

impl Chain {
    pub fn new(input: Option<CniResult>, plugins: Vec<Invocation>) -> Self {
        let calls = plugins.into_iter().map(|configured| Call {
            configured,
            sent: None,
            result: None,
            in_process: false,
        });
        Self {
            input,
            calls: calls.collect(),
            former: None,
        }
    }

    /// The same chain, as it would be had it been run with this result and no record kept.
    pub fn presumed(mut self, result: Option<&CniResult>) -> Self {
        for call in &mut self.calls {
            call.sent = Some(call.configured.clone());
            call.result = result.cloned();
        }
        self
    }

    /// The final result, if every call has succeeded.
    pub fn result(&self) -> Option<&CniResult> {
        let mut results = self.calls.iter().map(|call| call.result.as_ref());
        results.try_fold(None, |_, result| result.map(Some))?
    }

    /// The final result that it has or had.
    pub fn latest_result(&self) -> Option<&CniResult> {
        self.result().or(self.former.as_ref())
    }

    /// The result after the first `count` calls, or as far as they came.
    pub fn result_after(&self, count: usize) -> Option<&CniResult> {
        let mut earlier = self.calls.iter().take(count).rev();
        (earlier.find_map(|call| call.result.as_ref())).or(self.input.as_ref())
    }

    /// What a DEL of its plugins is given.
    pub fn result_for_del(&self) -> Option<&CniResult> {
        self.latest_result().or(self.result_after(self.calls.len()))
    }

    /// The first call that a repair has yet to make again.
    pub fn pending(&self) -> Option<&Call> {
        self.former.as_ref()?;
        self.calls.iter().find(|call| call.result.is_none())
    }

    /// A list may have several chains. Each is known by its first plugin, or by being first itself.
    pub fn is_same_as(&self, other: &Self) -> bool {
        let first = |chain: &Self| Some(chain.calls.first()?.configured.plugin.clone());
        first(self) == first(other) || (self.input.is_none() && other.input.is_none())
    }

    /// `CNI_ARGS` is left out: Nomad orders it anew for each call.
    pub fn has_plugins_of(&self, other: &Self) -> bool {
        let mut pairs = self.calls.iter().zip(&other.calls);
        self.calls.len() == other.calls.len()
            && pairs.all(|(one, other)| one.configured.has_input_of(&other.configured))
    }

    /// The place of the call that made the container's interface, if that was one of these.
    pub fn interface_maker(&self, ifname: &str) -> Option<usize> {
        // Results before 0.3.0 name no interfaces.
        let has_interface = |result: &CniResult| {
            let mut addresses = result.ips_of(ifname).map(|ip| ip.address.ip());
            result.inside(ifname).is_some() || addresses.any(|address| !address.is_loopback())
        };
        if self.input.as_ref().is_some_and(has_interface) {
            return None;
        }
        (self.calls.iter()).position(|call| call.result.as_ref().is_some_and(has_interface))
    }

    /// The place of the call that gave the interface this address, if that was one of these.
    pub fn first_to_give(&self, ifname: &str, address: IpAddr) -> Option<usize> {
        let has_it = |result: &CniResult| result.addresses_of(ifname).contains(&address);
        if self.input.as_ref().is_some_and(has_it) {
            return None;
        }
        (self.calls.iter()).position(|call| call.result.as_ref().is_some_and(has_it))
    }

    /// Notes that the calls from `first` on are to be made again, all but the `spared` one.
    pub fn invalidate(&mut self, first: usize, spared: Option<usize>) {
        self.former = self.latest_result().cloned();
        for (place, call) in self.calls.iter_mut().enumerate().skip(first) {
            if Some(place) != spared {
                call.result = None;
            }
        }
    }

    /// For a container that is in a new namespace, where no foreign plugin's work is left.
    pub fn invalidate_foreign(&mut self) {
        let first = self.calls.iter().position(|call| !call.in_process);
        if let (Some(first), Some(_)) = (first, self.latest_result()) {
            self.invalidate(first, None);
        }
    }
}

/// `result`, with the container's interfaces at the path `sandbox`.
pub fn moved_to(result: &CniResult, sandbox: &str) -> CniResult {
    let mut result = result.clone();
    let places = (result.interfaces.iter_mut()).filter_map(|one| one.sandbox.as_mut());
    // A virtual machine's interface has its ID there, and not a path.
    for path in places.filter(|place| place.starts_with('/')) {
        *path = sandbox.into();
    }
    result
}

#[cfg(test)]
mod tests {
    use super::*;

    fn result(ifname: &str) -> CniResult {
        let interface = cni::Interface {
            name: ifname.into(),
            sandbox: Some("/ns".into()),
            ..Default::default()
        };
        CniResult {
            interfaces: vec![interface],
            ..Default::default()
        }
    }

    /// The second of its three calls makes `eth0`.
    fn chain() -> Chain {
        let plugin = |name: &str| Invocation {
            plugin: name.into(),
            search_path: String::new(),
            args: String::new(),
            input: String::new(),
        };
        let mut chain = Chain::new(None, ["before", "maker", "after"].map(plugin).into());
        for (call, ifname) in chain.calls.iter_mut().zip(["lo", "eth0", "eth0"]) {
            call.result = Some(result(ifname));
        }
        chain
    }

    #[test]
    fn the_maker_is_the_first_whose_result_has_the_interface() {
        assert_eq!(chain().interface_maker("eth0"), Some(1));
        let input = Some(result("eth0"));
        assert_eq!(Chain { input, ..chain() }.interface_maker("eth0"), None);
    }

    #[test]
    fn a_chain_that_is_run_again_remembers_its_result_and_can_spare_the_maker() {
        let mut chain = chain();
        assert!(chain.pending().is_none());
        chain.invalidate(0, Some(1));
        let kept = chain.calls.iter().map(|call| call.result.is_some());
        assert!(kept.eq([false, true, false]));
        assert_eq!(chain.result(), None);
        assert_eq!(chain.pending().unwrap().configured.plugin, "before");

        chain.invalidate(1, None);
        assert_eq!(chain.latest_result(), Some(&result("eth0")));
    }

    #[test]
    fn a_first_add_that_was_cut_short_is_not_repairs_to_finish() {
        let mut chain = chain();
        chain.calls[2].result = None;
        chain.invalidate_foreign();
        assert!(chain.pending().is_none());
    }
}
