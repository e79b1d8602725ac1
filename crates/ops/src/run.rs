//! Whether a command changes anything.

use engine::attachment::Attachment;
use engine::{Host, Result};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Run {
    /// Changes nothing, and takes no attachment's lock.
    Dry,
    Real,
}

impl Run {
    pub(crate) fn open<'h>(self, host: &'h Host, id: &cni::AttachmentId) -> Result<Attachment<'h>> {
        match self {
            Self::Dry => Attachment::peek(host, id).readable(),
            Self::Real => Attachment::lock(host, id)?.readable(),
        }
    }
}
