//! The `agentguard` command line. It parses arguments, calls the crates in `crates/`, and prints
//! their results as text or JSON. See `docs/architecture.md`.

mod cli;

use std::process::ExitCode;

use clap::CommandFactory;

/// Runs the program. `agentguard VMID PHASE` is handled in the same way as by `agentguard-hook`.
pub fn main() -> ExitCode {
    match agentguard_hook::Invocation::from_args() {
        Some(invocation) => invocation.run(),
        None => cli::run(),
    }
}

/// Returns the command line definition, from which manual pages and completions are generated.
pub fn command_line() -> clap::Command {
    cli::args::Cli::command()
}
