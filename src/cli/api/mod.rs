//! `agentguard internal api`: the results that the Proxmox plugin's routes return.
//!
//! Each is printed as `{"data": RESULT}`. The plugin requires the same version of this package, so
//! the arguments can change freely, but the results are the documented API.

mod validate;
mod views;

use anyhow::{Context, Result};
use clap::Subcommand;
use serde::Serialize;

use agentguard_admin::check::check;
use agentguard_admin::policy_overview::{EntryOverview, PolicyOverview};
use agentguard_plan::judge::snapshots::BASE;
use agentguard_plan::model::entries::Inbound;
use agentguard_plan::policy::{AccessEntry, arguments};
use agentguard_pve::id::Vmid;

use super::output::{Stdout, write_json};

#[derive(Subcommand)]
pub enum ApiCommand {
    /// List this node's guarded containers
    List,
    /// Show whether a container is guarded, and its status
    Status { vmid: Vmid },
    /// Check whether a container would be allowed to start
    Check { vmid: Vmid },
    /// Print the newest entries of a container's log
    Log {
        vmid: Vmid,
        #[arg(long)]
        kind: Option<String>,
        #[arg(long, default_value_t = 500)]
        limit: usize,
        /// Include the text of the entries about runs, which contains their commands
        #[arg(long)]
        runs: bool,
    },
    /// List a container's pending targets
    Pending { vmid: Vmid },
    /// Show a container's policy
    Policy { vmid: Vmid },
    /// Compare a container with one of its snapshots
    Diff {
        vmid: Vmid,
        #[arg(long, default_value = BASE)]
        from: String,
    },
    /// List a container's runs, without their commands
    Runs { vmid: Vmid },
    /// Show one of a container's runs
    Run { vmid: Vmid, run: u64 },
    /// Print the end of the output of one of a container's runs
    Output { vmid: Vmid, run: u64 },
    /// Show the kind and the canonical form of an entry
    Entry {
        #[arg(long, value_parser = arguments::target)]
        target: Option<AccessEntry>,
        #[arg(long, value_parser = arguments::inbound)]
        inbound: Option<Inbound>,
    },
    /// Print the error, if any, for each of a route's parameters
    Validate {
        route: String,
        #[arg(value_name = "NAME=VALUE")]
        parameters: Vec<String>,
    },
}

fn show(data: impl Serialize) -> Result<()> {
    #[derive(Serialize)]
    struct Response<T> {
        data: T,
    }
    write_json(&Response { data }, Stdout)
}

pub fn run(command: ApiCommand) -> Result<()> {
    match command {
        ApiCommand::List => show(views::list()?),
        ApiCommand::Status { vmid } => show(views::status(vmid)?),
        ApiCommand::Check { vmid } => show(views::StartCheck::from(check(vmid)?)),
        ApiCommand::Log {
            vmid,
            kind,
            limit,
            runs,
        } => show(views::log(vmid, kind.as_deref(), limit, runs)?),
        ApiCommand::Pending { vmid } => show(views::pending(vmid)?),
        ApiCommand::Policy { vmid } => show(PolicyOverview::read(vmid)?),
        ApiCommand::Diff { vmid, from } => show(views::diff(vmid, &from)?),
        ApiCommand::Runs { vmid } => show(views::runs(vmid)?),
        ApiCommand::Run { vmid, run } => show(views::run(vmid, run)?),
        ApiCommand::Output { vmid, run } => show(views::output(vmid, run)?),
        ApiCommand::Entry { target, inbound } => {
            let entry = target.or(inbound.map(AccessEntry::Inbound));
            show(EntryOverview::from(&entry.context("name an entry")?))
        }
        ApiCommand::Validate { route, parameters } => show(validate::errors(&route, &parameters)),
    }
}
