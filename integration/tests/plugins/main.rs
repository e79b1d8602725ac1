//! `ptp`, `macvlan`, `ipvlan`, `static`, `tuning`, `bandwidth` and `sbr`.

mod bandwidth;
mod lists;
mod mtu;
mod others;
mod promises;
mod ptp;
mod sbr;
mod stacked;
mod steps;
mod takeover;
mod tuning;
