//! Lends a container one of the host's devices.

#[cfg(test)]
mod tests;

use std::path::{Path, PathBuf};

use cni::json::Field;
use cni::{Args, CniResult, Code, Config, Dns, Result};
use kernel::{Driver, Mac};
use model::{Definition, Device, Edit, Facts, Ipam, Part, Plugin, Standalone, Wiring};

use crate::interface;

pub const DEFINITION: Definition = Definition {
    name: "host-device",
    part: Part::Interface,
    read: |config, args| Ok(Box::new(HostDevice::read(config, args)?)),
    hints: |config| interface::hints(config, Some(Wiring::Standalone(Driver::Device))),
};

pub const KEYS: &[&str] = &[
    "device",
    "dns.domain",
    "dns.nameservers",
    "dns.options",
    "dns.search",
    "hwaddr",
    "ipam",
    "kernelpath",
    "pciBusID",
];

const PCI_BUS: &str = "/sys/bus/pci/devices";
const AUXILIARY_BUS: &str = "/sys/bus/auxiliary/devices";

/// These leave a device to a program, as DPDK needs.
const USER_SPACE_DRIVERS: [&str; 3] = ["vfio-pci", "uio_pci_generic", "igb_uio"];

struct HostDevice {
    /// By any key but `pciBusID`. It wins over the bus, as under the reference.
    named: Option<Device>,
    /// The directories that it may have, by its ID on a bus.
    on_a_bus: Vec<PathBuf>,
    dns: Dns,
    ipam: Ipam,
}

impl HostDevice {
    fn read(config: &Config, args: Option<&Args>) -> Result<Self> {
        let in_sysfs = |path: &str| {
            path.starts_with("/sys/devices/")
                .then(|| Device::At(path.into()))
        };
        let named = (config
            .get("device")
            .text()?
            .map(|name| Device::Named(name.into())))
        .or(config
            .get("hwaddr")
            .parsed("a hardware address", parse_address)?)
        .or(config
            .get("kernelpath")
            .parsed("a path below /sys/devices/", in_sysfs)?);
        let on_a_bus = match directories(
            &config.get("runtimeConfig").get("deviceID"),
            &[PCI_BUS, AUXILIARY_BUS],
        )? {
            given if given.is_empty() => directories(&config.get("pciBusID"), &[PCI_BUS])?,
            given => given,
        };
        // A runtime gives its `deviceID` only with a container.
        if named.is_none() && on_a_bus.is_empty() && args.is_some() {
            return Err(config
                .get("device")
                .invalid("it, or else hwaddr, kernelpath or pciBusID"));
        }
        Ok(Self {
            named,
            on_a_bus,
            dns: Dns::read(&config.get("dns"))?,
            ipam: interface::read_ipam(config, args)?,
        })
    }

    fn device(&self, facts: &Facts) -> Result<Device> {
        for directory in &self.on_a_bus {
            if let Some(details) = facts.host.file(&directory.join("uevent"))? {
                let driver = details
                    .lines()
                    .find_map(|line| line.strip_prefix("DRIVER="));
                if driver.is_some_and(|one| USER_SPACE_DRIVERS.contains(&one)) {
                    return Ok(Device::InUserSpace(directory.clone()));
                }
                return Ok(self.named.clone().unwrap_or(Device::At(directory.clone())));
            }
        }
        let places = &self.on_a_bus;
        (self.named.clone().filter(|_| places.is_empty())).ok_or_else(|| {
            Code::INVALID_CONFIG.because(format_args!(
                "the host has no device at {places:?}: name one that it has"
            ))
        })
    }
}

fn directories(id: &Field, buses: &[&str]) -> Result<Vec<PathBuf>> {
    let on_each = |id: &str| {
        (!id.contains('/')).then(|| buses.iter().map(|bus| Path::new(bus).join(id)).collect())
    };
    Ok(id
        .parsed("a device's ID on its bus", on_each)?
        .unwrap_or_default())
}

/// A MAC, or the longer address of an EUI-64 or InfiniBand link.
fn parse_address(text: &str) -> Option<Device> {
    let is_octet =
        |digits: &str| digits.len() == 2 && digits.chars().all(|one| one.is_ascii_hexdigit());
    let long = text.to_lowercase().replace('-', ":");
    let is_long = long.split(':').all(is_octet) && [8, 20].contains(&long.split(':').count());
    let mac = text.parse::<Mac>().ok().map(String::from);
    mac.or(is_long.then_some(long)).map(Device::Addressed)
}

impl Plugin for HostDevice {
    fn plan(&self, facts: &Facts) -> Result<Vec<Edit>> {
        let device = self.device(facts)?;
        let has_link = !matches!(device, Device::InUserSpace(_));
        let mut edits = interface::standalone(
            Standalone::Device(device),
            [],
            interface::own_grant(&self.ipam, facts),
        );
        // The program that drives it reads its addresses from the result.
        edits.retain(|edit| has_link || matches!(edit, Edit::Make(..) | Edit::Granted(_)));
        Ok(edits)
    }

    fn result(&self, facts: &Facts) -> Result<CniResult> {
        let has_ipam = !matches!(self.ipam, Ipam::None);
        interface::standalone_result(facts, has_ipam.then_some(&self.dns))
    }

    fn ipam(&self) -> &Ipam {
        &self.ipam
    }
}
