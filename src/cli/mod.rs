//! The commands that an admin types.

pub mod args;
mod check;
mod datacenter;
mod output;
mod verify;

use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use clap::Parser;

use crate::guard::gather;
use crate::model::facts::HOOKSCRIPT;
use crate::model::text::plain;
use crate::node::pmxcfs;
use args::{Cli, Command, Internal};
use output::{Output, Passed};

pub fn run() -> ExitCode {
    let Cli { command, json } = Cli::parse();
    match dispatch(command, Output { json }) {
        Ok(Passed(true)) => ExitCode::SUCCESS,
        Ok(Passed(false)) => ExitCode::FAILURE,
        Err(error) => {
            output::complain(&format!("agentguard: {}", plain(&format!("{error:#}"))));
            ExitCode::from(2)
        }
    }
}

fn dispatch(command: Command, out: Output) -> Result<Passed> {
    ensure!(nix::unistd::geteuid().is_root(), "this needs root, like pct; try again with sudo");
    match command {
        Command::Check { vmid } => check::run(vmid, out),
        Command::Verify(args) => verify::run(args.vmid, args.targets, out),
        Command::Datacenter(command) => datacenter::run(command, out),
        Command::Internal(command) => internal(command),
    }
}

fn internal(command: Internal) -> Result<Passed> {
    match command {
        Internal::Snippet => {
            let path = pmxcfs::storages()?.snippet(HOOKSCRIPT).context("the storage `local` has no path")?;
            output::print([path.display()]);
        }
        Internal::Guarded => {
            output::print(gather::guarded(&pmxcfs::node_name()?)?.iter().map(|container| container.vmid))
        }
    }
    Ok(Passed(true))
}
