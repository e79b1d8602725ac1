//! A list of plugins, run on a runtime's behalf. Each call's input and result are recorded.
//!
//! Neighbouring plugins of ours run in this process, as one transaction. Foreign ones are programs:
//! they say what has drifted through CHECK, and are repaired by DEL and ADD.

pub(crate) mod add;
pub(crate) mod delete;
pub mod replay;
mod run;
pub mod verify;

use cni::Invocation;
use model::{Chain, Definition};

use crate::Result;
use crate::host::store;

/// The plugins that this program can run in its own process.
pub type Builtins = &'static [&'static Definition];

/// What a runtime asks for.
pub struct List {
    /// The plugin that runs the others. The final result is recorded under its name.
    pub name: &'static str,
    pub plugins: Vec<Invocation>,
    /// Whether CHECK is to repair.
    pub repair: bool,
    pub builtins: Builtins,
}

fn definition_of(plugin: &Invocation, builtins: Builtins) -> Option<&'static Definition> {
    builtins
        .iter()
        .copied()
        .find(|one| one.name == plugin.plugin)
}

/// The definition to use in place of the plugin's file. Fails if there is no file.
fn own_definition(plugin: &Invocation, builtins: Builtins) -> Result<Option<&'static Definition>> {
    match definition_of(plugin, builtins) {
        Some(definition) => Ok(store::is_our_program(plugin)?.then_some(definition)),
        None => Ok(plugin.locate().map(|_| None)?),
    }
}

fn recognise_own_calls(chain: &mut Chain, builtins: Builtins) -> Result<()> {
    for call in &mut chain.calls {
        call.in_process = own_definition(&call.configured, builtins)?.is_some();
    }
    Ok(())
}

/// Makes a recorded chain's calls our own where their files have since become ours. They are then
/// adopted, as they would be without a chain around them. Returns whether there were any.
fn take_over(chain: &mut Chain, builtins: Builtins) -> bool {
    let mut has_changed = false;
    for call in chain.calls.iter_mut().filter(|call| !call.in_process) {
        // A file that is missing is reported when it is to be run.
        call.in_process = matches!(own_definition(&call.configured, builtins), Ok(Some(_)));
        has_changed |= call.in_process;
    }
    has_changed
}

/// The place of the recorded chain that `chain` stands for, or else the next free one.
fn slot_of(recorded: &[Chain], chain: &Chain) -> usize {
    let found = recorded.iter().position(|other| other.is_same_as(chain));
    found.unwrap_or(recorded.len())
}
