//! What a runtime or an operator asks for. Each verb locks its attachment, and gives the answer.

pub(crate) mod add;
pub(crate) mod check;
pub(crate) mod del;
pub(crate) mod gc;
pub(crate) mod repair;
pub(crate) mod status;
pub mod sweep;
