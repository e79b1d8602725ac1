//! A container's interface that has no end on the host.

use std::fmt;
use std::path::PathBuf;

use cni::LinkName;
use kernel::{Driver, Link, Stacking, TapOptions};

use crate::Side;

#[derive(Clone, Debug, PartialEq)]
pub enum Standalone {
    Stacked(Stacked),
    Dummy,
    Tap(TapOptions),
    /// One of the host's, which gets it back.
    Device(Device),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Stacked {
    pub parent: LinkName,
    pub parent_side: Side,
    pub stacking: Stacking,
    pub broadcast_queue: Option<u32>,
}

/// How a device is found on the host.
#[derive(Clone, Debug, PartialEq)]
pub enum Device {
    /// By its name, or an alternative one.
    Named(String),
    /// By its hardware address, as `ip link` prints it.
    Addressed(String),
    /// By its directory in `/sys`.
    At(PathBuf),
    /// A program drives the one in this directory, so it has no link.
    InUserSpace(PathBuf),
}

impl Standalone {
    pub fn driver(&self) -> Driver {
        match self {
            Self::Stacked(stacked) => stacked.stacking.driver(),
            Self::Dummy => Driver::Dummy,
            Self::Tap(_) => Driver::Tap,
            Self::Device(_) => Driver::Device,
        }
    }

    pub fn stacked(&self) -> Option<&Stacked> {
        match self {
            Self::Stacked(stacked) => Some(stacked),
            _ => None,
        }
    }

    pub fn is_met_by(&self, link: &Link) -> bool {
        let stacking = self.stacked().map(|one| one.stacking);
        self.driver().could_have_made(link) && stacking.is_none_or(|one| link.stacking == Some(one))
    }

    /// Without what can change while the link exists.
    pub(crate) fn shape(&self) -> Self {
        match self.clone() {
            Self::Stacked(stacked) => Self::Stacked(Stacked {
                broadcast_queue: None,
                ..stacked
            }),
            other => other,
        }
    }
}

impl fmt::Display for Standalone {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Stacked(one) => write!(f, "{} on {}", one.stacking, one.parent),
            Self::Dummy => f.write_str("dummy link"),
            Self::Tap(_) => f.write_str("tap link"),
            Self::Device(device) => write!(f, "device {device}"),
        }
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Named(text) | Self::Addressed(text) => f.write_str(text),
            Self::At(path) | Self::InUserSpace(path) => path.display().fmt(f),
        }
    }
}
