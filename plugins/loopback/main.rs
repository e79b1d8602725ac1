//! Brings up a container's `lo`. It keeps no record: the link ends with the namespace.

use std::process::ExitCode;

use attachment::Host;
use cni::{CniResult, Code, Config, Interface, IpConfig, Plugin, Result, Target};
use kernel::{Family, LOOPBACK_INDEX, Link, LinkChange, RouteSocket};

struct Loopback;

impl Plugin for Loopback {
    const NAME: &str = "loopback";

    fn add(config: &Config, target: &Target) -> Result<CniResult> {
        let (previous, namespace) = (config.previous()?, target.namespace()?);
        let (stack, mut ips) = (namespace.route_socket(), Vec::new());
        let link = loopback(stack)?;
        for family in Family::BOTH {
            if let Some(address) = stack
                .addresses_on(&link, family)?
                .iter()
                .find(|address| !address.ip().is_loopback())
            {
                return Err(Code::OTHER.because(format_args!(
                    "the loopback interface has the non-loopback address {address}: remove it"
                )));
            }
        }
        // The kernel adds the addresses as the link comes up.
        stack.change(&link, LinkChange::Up)?;
        for family in Family::BOTH {
            let first = stack.addresses_on(&link, family)?.first().copied();
            ips.extend(first.map(|address| IpConfig {
                address,
                gateway: None,
                interface: Some(0),
            }));
        }
        let interface = Interface {
            name: link.name,
            mac: Some(link.mac.to_string()),
            sandbox: Some(target.sandbox.clone()),
            ..Interface::default()
        };
        Ok(previous.unwrap_or(CniResult {
            interfaces: vec![interface],
            ips,
            ..CniResult::default()
        }))
    }

    fn check(_: &Config, target: &Target) -> Result<()> {
        let namespace = target.namespace()?;
        let link = loopback(namespace.route_socket())?;
        if link.up {
            Ok(())
        } else if Host::open()?.repairs(target) {
            Ok(namespace.route_socket().change(&link, LinkChange::Up)?)
        } else {
            Err(Code::OTHER.because("the loopback interface lo is down"))
        }
    }

    /// Another network may still serve the container, or the path may by now be another
    /// container's.
    fn del(_: &Config, target: &Target) -> Result<()> {
        let Some(namespace) = target.find_namespace()? else {
            return Ok(());
        };
        // Some kernels put idle tunnel links, such as tunl0, in every namespace.
        let in_use =
            |link: &Link| link.index != LOOPBACK_INDEX && (link.up || link.mac.is_assignable());
        if !namespace.route_socket().links()?.iter().any(in_use) {
            namespace
                .route_socket()
                .change(&loopback(namespace.route_socket())?, LinkChange::Down)?;
        }
        Ok(())
    }

    fn gc(_: &Config) -> Result<()> {
        Ok(())
    }

    fn status(_: &Config) -> Result<()> {
        Ok(())
    }
}

fn loopback(stack: &RouteSocket) -> Result<Link> {
    stack
        .link_at(LOOPBACK_INDEX)?
        .ok_or_else(|| Code::OTHER.because("the network namespace has no loopback interface"))
}

fn main() -> ExitCode {
    cni::serve::<Loopback>()
}
