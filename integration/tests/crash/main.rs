//! No kill, power cut, bad disk or stampede loses or leaks anything.
//! `docs/crash-testing.md` describes the rigs.

mod bad_disks;
mod damage;
mod disk;
mod fixtures;
mod kill;
mod kill_adjusted;
mod kill_flows;
mod kill_handover;
mod kill_ipam;
mod kill_upgrade;
mod limits;
mod model;
mod power_cut;
mod scene;
mod stampede;
mod stuck;
mod sweep;
mod text;
mod tracer;
