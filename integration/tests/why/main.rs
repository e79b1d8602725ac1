//! `holdfast why`. Each cause is staged on a real kernel, and real packets show that it does its harm.

mod causes;
mod firewalls;
mod harmless;
mod healthy;
mod outbound;
mod support;
mod waiting;
