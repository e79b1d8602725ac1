//! Blocking netlink: requests are built with the packet crates' types or a [`Writer`], and
//! replies are read through [`Attributes`].

mod attributes;
mod events;
mod socket;
mod subscription;
mod writer;

pub use attributes::Attributes;
pub(crate) use attributes::number_at;
pub use events::{Changes, Events};
pub use socket::{Request, Socket};
pub use subscription::Subscription;
pub use writer::Writer;
