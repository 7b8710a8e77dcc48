//! `agentguard ssh-config`, and the internal commands that its block runs.

use anyhow::Result;
use clap::{Args, Subcommand};

use agentguard_sandbox::ssh::client_config::{self, NodeLogin};
use agentguard_sandbox::ssh::host::SandboxHost;
use agentguard_sandbox::ssh::{self, SshRequest};

use super::output::{self, OutputFormat, Passed};

#[derive(Args)]
pub struct SshConfigArgs {
    /// How your machine logs in to this node, as you would give it to ssh; a user other than root
    /// needs sudo without a password [default: root at this node's name]
    #[arg(long, value_name = "USER@NODE")]
    via: Option<NodeLogin>,
}

#[derive(Args)]
pub struct RequestArgs {
    /// HOSTNAME.agentguard or VMID.agentguard
    host: SandboxHost,
    /// The request comes from another node, and must not be forwarded again
    #[arg(long)]
    forwarded: bool,
}

impl From<RequestArgs> for SshRequest {
    fn from(args: RequestArgs) -> Self {
        Self {
            host: args.host,
            is_forwarded: args.forwarded,
        }
    }
}

#[derive(Subcommand)]
pub enum SshCommand {
    /// Connect standard input and output to a sandbox's SSH server
    Proxy(RequestArgs),
    /// Print a sandbox's host keys in the known_hosts format
    KnownHosts {
        #[command(flatten)]
        request: RequestArgs,
        /// The user that the client logs in as
        #[arg(long)]
        user: String,
    },
}

pub fn config(args: SshConfigArgs, out: OutputFormat) -> Result<Passed> {
    let result = client_config::generate(args.via)?;
    out.show(&result, [result.config.clone()])?;
    Ok(Passed(true))
}

pub fn run(command: SshCommand) -> Result<()> {
    match command {
        SshCommand::Proxy(request) => ssh::proxy(&request.into(), |vmid| {
            output::print_to_stderr([format!("agentguard: starting CT {vmid}")]);
        }),
        SshCommand::KnownHosts { request, user } => {
            output::print(ssh::known_hosts(&request.into(), &user)?);
            Ok(())
        }
    }
}
