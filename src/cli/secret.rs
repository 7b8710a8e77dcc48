//! `agentguard secret`

use std::io::{IsTerminal, Read};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use clap::{Args, Subcommand};

use agentguard_admin::secret;
use agentguard_plan::model::secret::{Secret, SecretName};
use agentguard_plan::model::text::join;
use agentguard_plan::policy::secrets::{self, SecretOptions};
use agentguard_sys::run;

use super::change::{self, ChangeMode};
use super::output::{OutputFormat, Passed, table};

const MAX_VALUE: u64 = 8192;
const INPUT_TIMEOUT: Duration = Duration::from_secs(300);

#[derive(Subcommand)]
pub enum SecretCommand {
    /// Store an API key, read from a prompt or from standard input
    ///
    /// The secrets anthropic, openai, gemini and github have built-in hosts, paths, headers and
    /// environment variables. Any other secret requires --host, and either --header or --basic. If
    /// the secret exists and no options are given, only its value is replaced.
    Set(Box<SetSecretArgs>),
    /// List the secrets with their hosts and containers; values are never shown
    List,
    /// Remove a secret; further requests that use it are refused
    Remove {
        /// The name of the secret
        name: String,
        #[command(flatten)]
        mode: ChangeMode,
    },
}

#[derive(Args)]
pub struct SetSecretArgs {
    /// The name of the secret
    name: String,
    /// Collects extra arguments, because clap's error would print them and they may be a key.
    #[arg(hide = true)]
    stray: Vec<String>,
    /// A host to which the secret may be sent, over HTTPS
    #[arg(long, value_name = "NAME[:PORT]", value_delimiter = ',')]
    host: Vec<String>,
    /// The IP address of a host on the LAN [default: the address that its name currently resolves
    /// to]
    #[arg(long, value_name = "ADDR")]
    address: Option<String>,
    /// A PEM file with the server's private CA or self-signed certificate; given alone, it keeps the
    /// secret's other options [default: the CAs that the node trusts]
    #[arg(long, value_name = "FILE")]
    ca: Option<PathBuf>,
    /// The HTTP header that carries the secret, such as 'Authorization: Bearer {}'
    #[arg(long, value_name = "NAME: TEXT")]
    header: Option<String>,
    /// Send the secret as this user's password, using HTTP Basic authentication
    #[arg(long, value_name = "USER", conflicts_with = "header")]
    basic: Option<String>,
    /// An environment variable that is set to a placeholder for the secret in the container
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    env: Vec<String>,
    /// A URL path that the secret applies to, such as '/api/v1/*'; only a trailing * matches a /
    /// [default: the built-in paths, or all paths with --host]
    #[arg(long, value_name = "PATH", value_delimiter = ',')]
    path: Vec<String>,
    /// An HTTP method that is allowed on those paths; for a git secret, this requires --path
    /// [default: all]
    #[arg(long, value_name = "METHOD", value_delimiter = ',')]
    method: Vec<String>,
    /// A git repository that the container may clone and fetch
    #[arg(long, value_name = "OWNER/NAME", value_delimiter = ',')]
    repo: Vec<String>,
    /// The branches that the container may push to, such as 'agent/*' [default: none if --repo is
    /// given]
    #[arg(long, value_name = "PATTERN", value_delimiter = ',')]
    branches: Vec<String>,
    #[command(flatten)]
    mode: ChangeMode,
}

fn name(text: &str) -> Result<SecretName> {
    text.parse().map_err(|problem: String| anyhow!(problem))
}

fn read_value(name: &SecretName, secret: &Secret) -> Result<String> {
    let text = if std::io::stdin().is_terminal() {
        rpassword::prompt_password(format!("Value of {name} (not shown): "))?
    } else {
        let read = || std::io::read_to_string(std::io::stdin().take(MAX_VALUE + 1));
        run::with_timeout(INPUT_TIMEOUT, read)?
            .context("cannot read the value as UTF-8 from standard input")?
    };
    ensure!(
        text.len() as u64 <= MAX_VALUE,
        "the value is longer than {MAX_VALUE} bytes; give only the key"
    );
    Ok(secrets::value(secret, &text)
        .map_err(|problem| anyhow!("{problem}; nothing was stored"))?
        .into())
}

fn set(args: SetSecretArgs, out: OutputFormat) -> Result<Passed> {
    ensure!(
        args.stray.is_empty(),
        "this command takes one name, and reads the value from a prompt or standard input; if you typed a key, it is now in your shell's history"
    );
    let name = name(&args.name)?;
    // Parse the address here, because clap's error would quote the value, which may be a key.
    let address = args.address.map(|text| text.trim().parse()).transpose();
    let address =
        address.map_err(|_| anyhow!("write --address as an IPv4 address, such as 192.168.1.20"))?;
    let description = SecretOptions {
        hosts: args.host,
        address,
        header: args.header,
        basic_user: args.basic,
        variables: args.env,
        paths: args.path,
        methods: args.method,
        repositories: args.repo,
        branches: args.branches,
    };
    let described = secret::describe(&name, &description, args.ca.as_deref())?;
    let value = if args.mode.dry_run {
        String::new()
    } else {
        read_value(&name, &described)?
    };
    change::run(args.mode, out, |steps| {
        secret::set(steps, &name, &described, &value)
    })
}

fn list(out: OutputFormat) -> Result<Passed> {
    let list = secret::list()?;
    let row = |secret: &secret::ListedSecret| {
        [
            secret.name.to_string(),
            join(secret.definition.routes.iter().map(|route| &route.host)),
            join(&secret.definition.variables),
            secret.definition.git_limits().unwrap_or("-".into()),
            join(&secret.containers),
        ]
    };
    let lines = if list.secrets.is_empty() {
        vec!["No secret is set; see `agentguard secret set --help`".into()]
    } else {
        table(
            ["NAME", "HOSTS", "VARIABLES", "GIT", "CONTAINERS"],
            list.secrets.iter().map(row),
        )
    };
    out.show(&list, lines)?;
    Ok(Passed(true))
}

pub fn run(command: SecretCommand, out: OutputFormat) -> Result<Passed> {
    match command {
        SecretCommand::Set(args) => set(*args, out),
        SecretCommand::List => list(out),
        SecretCommand::Remove { name: text, mode } => {
            change::run(mode, out, |steps| secret::remove(steps, &name(&text)?))
        }
    }
}
