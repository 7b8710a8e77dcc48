//! Confines AI coding agents in Proxmox VE containers.
//!
//! Every operation locks a container, gathers its facts, evaluates them into a plan, and applies
//! the plan. The modules below are listed in layers: a module imports only from its own layer and
//! the layers below it.

mod cli;
mod hook;
mod watch;

mod commands;

mod guard;

mod node;

mod judge;

mod model;
mod policy;
mod pve;
mod render;

mod sys;

#[cfg(any(test, fuzzing))]
#[path = "../fuzz/checks/agentguard.rs"]
pub mod fuzz;
#[cfg(test)]
mod tests;

use std::process::ExitCode;

use clap::CommandFactory;

/// The program's entry point. Proxmox and LXC invoke it as `agentguard VMID PHASE`, and admins with
/// a subcommand.
pub fn main() -> ExitCode {
    let mut words = std::env::args_os()
        .skip(1)
        .map(|word| word.to_string_lossy().into_owned());
    let vmid = words.next().and_then(|word| word.parse().ok());
    let phase = words.next().filter(|word| hook::is_phase(word));
    // A hook invocation has no options. With one, such as `--dry-run` or `--help`, the hook must
    // not run.
    let has_option = words.any(|word| word.starts_with('-'));
    match (vmid, phase) {
        (Some(vmid), Some(phase)) if !has_option => hook::run(vmid, &phase),
        _ => cli::run(),
    }
}

/// Returns the command-line definition, from which the manual pages and shell completions are
/// generated.
pub fn command_line() -> clap::Command {
    cli::args::Cli::command()
}
