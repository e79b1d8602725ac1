//! Asking one of our plugins what should exist.

pub(crate) mod asking;
pub(crate) mod backend;
pub(crate) mod facts;
pub mod needs;
pub mod request;
pub mod survey;
