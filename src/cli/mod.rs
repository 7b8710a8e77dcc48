//! The commands that an admin types.

pub mod args;
mod change;
mod check;
mod create;
mod datacenter;
mod doctor;
mod domains;
mod explain;
mod log;
mod metrics;
mod output;
mod set;
mod snapshots;
mod status;
mod verify;

use std::process::ExitCode;

use anyhow::{Context, Result, anyhow, ensure};
use clap::Parser;
use clap::error::ErrorKind;

use crate::commands::datacenter::trial;
use crate::commands::steps::Steps;
use crate::commands::{self, allow, disable, enable, labels, quarantine, rollback};
use crate::guard::gather;
use crate::judge::facts::has_hookscript;
use crate::model::facts::HOOKSCRIPT;
use crate::node::proxmox::pmxcfs;
use crate::policy::Opening;
use crate::watch;
use args::{Change, Cli, Command, Internal};
use output::{Output, Passed};

pub fn run() -> ExitCode {
    match parse().and_then(|Cli { command, json }| dispatch(command, Output { json })) {
        Ok(Passed(true)) => ExitCode::SUCCESS,
        Ok(Passed(false)) => ExitCode::FAILURE,
        Err(error) => {
            output::complain(&error);
            ExitCode::from(2)
        }
    }
}

/// A bad value gets one line like any other error. Usage and help are clap's to print.
fn parse() -> Result<Cli> {
    Cli::try_parse().map_err(|error| {
        if error.kind() != ErrorKind::ValueValidation {
            error.exit();
        }
        let text = error.to_string();
        anyhow!(
            "{}",
            text.trim_start_matches("error: ").rsplit_once("\n\nFor more").map_or(&*text, |(line, _)| line)
        )
    })
}

fn dispatch(command: Command, out: Output) -> Result<Passed> {
    ensure!(nix::unistd::geteuid().is_root(), "this needs root, like pct; try again with sudo");
    let simple = |Change { vmid, mode }, work: fn(&mut Steps, _) -> _| {
        change::run(mode, out, |steps| work(steps, vmid))
    };
    match command {
        Command::Create(args) => create::run(*args, out),
        Command::Enable { vmids, mode } => change::run_each(&vmids, mode, out, enable::enable),
        Command::Disable(args) => simple(args, disable::disable),
        Command::Status { vmid, prometheus: true } => status::prometheus(vmid),
        Command::Status { vmid, prometheus: false } => status::run(vmid, out),
        Command::Log { history, follow } => log::run(&history, follow, out),
        Command::Domains(history) => domains::run(&history, out),
        Command::Watch => match watch::run()? {},
        Command::Check { vmid } => check::run(vmid, out),
        Command::Verify { vmid, targets } => verify::run(vmid, targets, out),
        Command::Allow(args) => change::run(args.change.mode, out, |steps| {
            allow::allow(steps, args.change.vmid, &args.openings())
        }),
        Command::Revoke(args) => change::run(args.change.mode, out, |steps| {
            allow::revoke(steps, args.change.vmid, &args.openings())
        }),
        Command::Set(args) => set::run(&args, out),
        Command::Explain { vmid, target, inbound } => {
            explain::run(vmid, &target.or(inbound.map(Opening::Inbound)).context("name a target")?, out)
        }
        Command::Snapshot { change: Change { vmid, mode }, base, description } => {
            change::run(mode, out, |steps| {
                commands::snapshots::snapshot(steps, vmid, base, description.as_deref())
            })
        }
        Command::Snapshots { change, clear: true } => simple(change, commands::snapshots::clear),
        Command::Snapshots { change, clear: false } => snapshots::list(change.vmid, out),
        Command::Rollback { change: Change { vmid, mode }, name } => {
            change::run(mode, out, |steps| rollback::rollback(steps, vmid, &name))
        }
        Command::Quarantine(args) => simple(args, quarantine::quarantine),
        Command::Release(args) => simple(args, quarantine::release),
        Command::Datacenter(command) => datacenter::run(command, out),
        Command::Doctor => doctor::run(out),
        Command::Internal(command) => internal(command),
    }
}

fn internal(command: Internal) -> Result<Passed> {
    match command {
        Internal::Snippet => {
            let path = pmxcfs::storages()?.snippet(HOOKSCRIPT).context("the storage `local` has no path")?;
            output::print([path.display()]);
        }
        Internal::Guarded { without_hookscript } => {
            let mut containers = gather::guarded_on(&pmxcfs::node_name()?)?;
            if without_hookscript {
                containers.retain(|container| !has_hookscript(&container.config.next_start()));
            }
            output::print(containers.iter().map(|container| container.vmid));
        }
        Internal::Revert { now } => trial::oversee(now)?,
        Internal::Notes { vmid } => labels::refresh_notes(vmid)?,
        Internal::Lease => watch::notices::parse_in_sandbox()?,
        Internal::Resolver => match watch::dns::resolver::run()? {},
    }
    Ok(Passed(true))
}
