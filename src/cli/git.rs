//! `agentguard internal git`: the node's side of the script `git-agentguard`.

use std::fs::File;
use std::io;

use anyhow::{Context, Result};
use clap::Subcommand;

use agentguard_sandbox::run::git::delivery;
use agentguard_sandbox::run::git::task::{GitTask, TaskOrigin};
use agentguard_sys::stdio::Blocking;

use super::output::{Stdout, print, print_to_stderr};

/// The version of these commands and their output. The script refuses any other.
const PROTOCOL: u32 = 1;

fn object_id(text: &str) -> Result<String, String> {
    if [0, 40, 64].contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_hexdigit()) {
        Ok(text.into())
    } else {
        Err("expected the id of a git object".into())
    }
}

#[derive(Subcommand)]
pub enum GitCommand {
    /// Print the version of the exchange
    Protocol,
    /// Store the pack on standard input as a new task, and print the task's id
    Upload {
        #[arg(long, value_parser = object_id)]
        head: String,
        #[arg(long, value_parser = object_id)]
        snapshot: String,
        #[arg(long, value_parser = object_id)]
        previous: String,
        #[arg(long, value_parser = object_id)]
        repository: String,
        #[arg(long)]
        user_name: String,
        #[arg(long)]
        user_email: String,
    },
    /// Send SIGINT to a task's run
    Interrupt { task: String },
    /// Wait for a run to end, and print its task, state, name and previous commit
    Describe {
        run: String,
        #[arg(long, value_parser = object_id)]
        repository: String,
    },
    /// Print a task's result
    Download { task: String },
    /// Delete a result that has been fetched
    Acknowledge { task: String },
}

pub fn run(command: GitCommand) -> Result<()> {
    match command {
        GitCommand::Protocol => print([PROTOCOL]),
        GitCommand::Upload {
            head,
            snapshot,
            previous,
            repository,
            user_name,
            user_email,
        } => {
            let origin = TaskOrigin {
                head,
                snapshot,
                previous: Some(previous).filter(|id| !id.is_empty()),
                repository,
                user_name,
                user_email,
            };
            print([GitTask::upload(origin, Blocking(io::stdin()))?.id]);
        }
        GitCommand::Interrupt { task } => delivery::interrupt(&task)?,
        GitCommand::Describe { run, repository } => {
            let result = delivery::await_result(&run, &repository, |record| {
                print_to_stderr([format!("agentguard: waiting for {record} to end")]);
            })?;
            print([result]);
        }
        GitCommand::Download { task } => {
            let result = File::open(GitTask::load(&task)?.result());
            io::copy(&mut result.context("cannot open the result")?, &mut Stdout)?;
        }
        GitCommand::Acknowledge { task } => delivery::acknowledge(&task)?,
    }
    Ok(())
}
