//! Confines AI coding agents in Proxmox VE containers.
//!
//! Lock a container, gather its facts, judge them, apply the plan. A module imports only from its own group and
//! the groups below it.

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

/// The whole program. Proxmox and LXC call it as `agentguard VMID PHASE`, and admins with a command.
pub fn main() -> ExitCode {
    let mut words = std::env::args_os()
        .skip(1)
        .map(|word| word.to_string_lossy().into_owned());
    let vmid = words.next().and_then(|word| word.parse().ok());
    let phase = words.next().filter(|word| hook::is_phase(word));
    // A hook takes no option, and must not do its work under `--dry-run` or `--help`.
    let has_option = words.any(|word| word.starts_with('-'));
    match (vmid, phase) {
        (Some(vmid), Some(phase)) if !has_option => hook::run(vmid, &phase),
        _ => cli::run(),
    }
}

/// The command line, from which the package's manual pages and completions are generated.
pub fn command_line() -> clap::Command {
    cli::args::Cli::command()
}
