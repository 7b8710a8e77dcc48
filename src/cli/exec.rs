//! `agentguard exec`

use std::ffi::OsString;

use anyhow::{Context, Result, ensure};
use clap::Args;

use agentguard_admin::secret;
use agentguard_pve::id::Vmid;
use agentguard_sandbox::exec::attach::GuestCommand;
use agentguard_sandbox::exec::exec;

use super::cp::guest_path;

#[derive(Args)]
pub struct LoginArgs {
    /// The user to run the command as [default: agent if that user exists, otherwise root]
    #[arg(long, short)]
    user: Option<String>,
    /// The working directory in the container
    #[arg(long, short, value_name = "PATH")]
    workdir: Option<OsString>,
    /// Set an environment variable; NAME alone copies the value from the current environment, which
    /// keeps a key out of `ps` output
    #[arg(long, short, value_name = "NAME[=VALUE]")]
    env: Vec<String>,
}

#[derive(Args)]
pub struct ExecArgs {
    /// The container's VMID or hostname
    vmid: Vmid,
    #[command(flatten)]
    login: LoginArgs,
    /// The command and its arguments [default: the user's shell]
    #[arg(trailing_var_arg = true)]
    command: Vec<OsString>,
}

/// Parses an `--env` value into the variable's name and value.
fn parse_variable(text: &str) -> Result<(String, OsString)> {
    let (name, value) = match text.split_once('=') {
        Some((name, value)) => (name, Some(value.into())),
        None => (text, std::env::var_os(text)),
    };
    let is_name = name.starts_with(|c: char| !c.is_ascii_digit())
        && name
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
    // Do not quote the text in the error, because it may be a key that was given without `NAME=`.
    ensure!(
        is_name,
        "--env takes NAME or NAME=VALUE, and a name has only letters, digits and _"
    );
    let unset = || {
        format!(
            "--env {name}: that variable is not set here; export it, and under sudo use `sudo -E`"
        )
    };
    Ok((name.into(), value.with_context(unset)?))
}

impl LoginArgs {
    /// Builds the command to run in the guest from these options and the argument list.
    pub fn command(&self, words: &[OsString]) -> Result<GuestCommand> {
        // The guest would echo an unknown user name, which may be a pasted key.
        let is_name = |user: &String| user.len() <= 32 && !user.contains([':', '/']);
        ensure!(
            self.user.iter().all(is_name),
            "--user takes a user's name or number, of at most 32 characters"
        );
        Ok(GuestCommand {
            user: self.user.clone(),
            skips_profile: false,
            directory: self
                .workdir
                .as_deref()
                .map(guest_path)
                .transpose()?
                .map(Into::into),
            environment: self
                .env
                .iter()
                .map(|text| parse_variable(text))
                .collect::<Result<_>>()?,
            argv: words.into(),
        })
    }
}

pub fn run(args: &ExecArgs) -> Result<u8> {
    let command = args.login.command(&args.command)?;
    secret::refuse_subscription(
        args.vmid,
        command.environment.iter().map(|(_, value)| value),
    )?;
    exec(args.vmid, &command)
}
