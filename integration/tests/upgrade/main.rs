//! Hosts that run a past release move to this one with their containers running.

mod any_release;
mod first_release;
mod journals;
mod output;
mod prober;
mod scene;

use holdfast_integration::tools::Release;

/// Every release that a host may move from. Each is built from the history.
const RELEASES: &[Release] = &[Release::FIRST];

/// Makes four tests of each named `fn(HostOptions)`: one for each back end, and one for the
/// default back end beside iptables-legacy.
macro_rules! on_each_kind_of_host {
    ($($test:ident),+ $(,)?) => {$(
        mod $test {
            use holdfast_integration::{Backend, Flavour, Host};

            #[test]
            fn nftables() {
                super::$test(Host::options());
            }

            #[test]
            fn nftables_beside_iptables_legacy() {
                super::$test(Host::options().flavour(Flavour::Legacy));
            }

            #[test]
            fn iptables_nft() {
                super::$test(Host::options().backend(Backend::IptablesNft));
            }

            #[test]
            fn iptables_legacy() {
                super::$test(Host::options().backend(Backend::IptablesLegacy));
            }
        }
    )+};
}
use on_each_kind_of_host;
