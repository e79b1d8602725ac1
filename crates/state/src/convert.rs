//! Declares a type on disk beside its counterpart in memory.
//!
//! The conversions name every field and variant. So a change to a type in memory stops the build,
//! and whoever made it has to convert by hand, or start a new format.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr};
use std::path::PathBuf;

use cni::LinkName;
use ipnetwork::IpNetwork;
use kernel::Mac;
use netfilter::ChainName;

pub(crate) trait Convert<T> {
    fn convert(self) -> T;
}

impl<A: Convert<B>, B> Convert<Vec<B>> for Vec<A> {
    fn convert(self) -> Vec<B> {
        self.into_iter().map(A::convert).collect()
    }
}

impl<A: Convert<B>, B> Convert<Option<B>> for Option<A> {
    fn convert(self) -> Option<B> {
        self.map(A::convert)
    }
}

macro_rules! same_on_disk {
    ($($Type:ty),* $(,)?) => {$(
        impl Convert<$Type> for $Type {
            fn convert(self) -> Self {
                self
            }
        }
    )*};
}

same_on_disk!(bool, u8, u16, u32, u64, usize, i32, (u16, u16), String, BTreeMap<String, String>);
// These are their usual text.
same_on_disk!(
    PathBuf, IpAddr, Ipv4Addr, IpNetwork, Mac, LinkName, ChainName
);

macro_rules! disk_struct {
    ($Disk:ident = $Memory:ty { $($(#[$attribute:meta])* $field:ident: $Field:ty),* $(,)? }) => {
        #[derive(Clone, serde::Serialize, serde::Deserialize)]
        #[serde(deny_unknown_fields)]
        pub(crate) struct $Disk {
            $($(#[$attribute])* pub $field: $Field),*
        }

        impl Convert<$Memory> for $Disk {
            fn convert(self) -> $Memory {
                type Memory = $Memory;
                Memory { $($field: self.$field.convert()),* }
            }
        }

        impl Convert<$Disk> for $Memory {
            fn convert(self) -> $Disk {
                $Disk { $($field: self.$field.convert()),* }
            }
        }
    };
}

/// The values of a variant are given names, as in `Bit(bit: u8)`.
macro_rules! disk_enum {
    ($Disk:ident = $Memory:ty {
        $($(#[$attribute:meta])* $Variant:ident
            $(($($value:ident: $Value:ty),*))?
            $({$($field:ident: $Field:ty),*})?
        ),* $(,)?
    }) => {
        #[derive(Clone, serde::Serialize, serde::Deserialize)]
        #[serde(rename_all = "snake_case", deny_unknown_fields)]
        pub(crate) enum $Disk {
            $($(#[$attribute])* $Variant $(($($Value),*))? $({$($field: $Field),*})?),*
        }

        impl Convert<$Memory> for $Disk {
            fn convert(self) -> $Memory {
                type Memory = $Memory;
                match self {$(
                    Self::$Variant $(($($value),*))? $({$($field),*})? =>
                        Memory::$Variant $(($($value.convert()),*))? $({$($field: $field.convert()),*})?
                ),*}
            }
        }

        impl Convert<$Disk> for $Memory {
            fn convert(self) -> $Disk {
                match self {$(
                    Self::$Variant $(($($value),*))? $({$($field),*})? =>
                        $Disk::$Variant $(($($value.convert()),*))? $({$($field: $field.convert()),*})?
                ),*}
            }
        }
    };
}
