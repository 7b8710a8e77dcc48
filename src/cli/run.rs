//! `agentguard run`. Standard output is reserved for the guest command, so agentguard's own
//! messages go to standard error.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::Args;

use agentguard_admin::change::steps::Steps;
use agentguard_plan::model::text::sanitize;
use agentguard_plan::policy::{AccessEntry, arguments};
use agentguard_pve::id::Vmid;
use agentguard_sandbox::reap;
use agentguard_sandbox::run::detach;
use agentguard_sandbox::run::driver::PreparedRun;
use agentguard_sandbox::run::options::{Mapping, RunOptions};
use agentguard_sandbox::run::overview::{FailedRunReport, RunStarted};
use agentguard_sandbox::run::record::{RunName, RunRecord};
use agentguard_sys::stdio::Blocking;

use super::change::{self, ChangeMode};
use super::clone::CopyAddress;
use super::cp::{MaxSize, guest_path, node_path, split_at_colon};
use super::credentials::redact_arguments;
use super::exec::LoginArgs;
use super::output::{OutputFormat, Stdout, print_to_stderr, write_json};
use super::{run_report, values};

/// The exit status of `exec` and `run` when agentguard itself fails.
pub const EXIT_INTERNAL_ERROR: u8 = 125;
/// The exit status that a shell reports for a process killed by SIGTERM.
const EXIT_TERMINATED: u8 = 143;

#[derive(Args)]
pub struct RunArgs {
    /// The container whose base snapshot is copied
    vmid: Vmid,
    /// The name of the run in `agentguard runs` [default: the container's hostname and the run's
    /// number]
    #[arg(long)]
    name: Option<RunName>,
    /// Run in the background, and return as soon as the command has started
    #[arg(long, short)]
    detach: bool,
    /// Allow this target for this run only, in any form that `agentguard allow` accepts; may be
    /// repeated
    #[arg(long, value_name = "TARGET", value_delimiter = ',', value_parser = arguments::target)]
    allow: Vec<AccessEntry>,
    /// Copy DIR on the node to PATH in the copy before the command starts; the first directory
    /// copied is the default working directory; may be repeated
    #[arg(long, value_name = "DIR:PATH")]
    copy: Vec<OsString>,
    /// Copy PATH in the copy to DIR on the node after the command ends; DIR must be new or empty;
    /// may be repeated
    #[arg(long, value_name = "PATH:DIR")]
    out: Vec<OsString>,
    /// Terminate the command after this time, such as 30m or 2h
    #[arg(long = "for", value_name = "TIME", value_parser = values::duration)]
    limit: Option<Duration>,
    /// Keep the copy instead of destroying it; the copy is restarted after the command ends
    #[arg(long)]
    keep: bool,
    /// Write the full report to this file, as JSON
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
    /// The uploaded task, for `git agentguard`
    #[arg(long, hide = true)]
    git_task: Option<String>,
    #[command(flatten)]
    login: LoginArgs,
    #[command(flatten)]
    address: CopyAddress,
    #[command(flatten)]
    size: MaxSize,
    /// The command and its arguments
    #[arg(trailing_var_arg = true, required = true)]
    command: Vec<OsString>,
}

/// Splits a `--copy` or `--out` value into its two paths. `example` appears in error messages.
fn split_path_pair<'a>(text: &'a OsStr, example: &str) -> Result<(&'a OsStr, &'a OsStr)> {
    let parts =
        split_at_colon(text).filter(|(first, second)| !first.is_empty() && !second.is_empty());
    let (first, second) =
        parts.with_context(|| format!("`{}` needs two paths, as in {example}", text.display()))?;
    ensure!(
        split_at_colon(second).is_none(),
        "`{}` has more than one colon; write it as in {example}",
        text.display()
    );
    Ok((first, second))
}

fn mapping(node: &OsStr, guest: &OsStr) -> Result<Mapping> {
    // Normalize the guest path, because it is compared with others: `/srv/app/` and `/srv/./app`
    // become `/srv/app`.
    Ok(Mapping {
        node: node_path(node)?,
        guest: guest_path(guest)?.components().collect(),
    })
}

fn options(args: &RunArgs, out: OutputFormat) -> Result<RunOptions> {
    let mut inputs = Vec::new();
    for text in &args.copy {
        let (node, guest) = split_path_pair(text, "--copy ./app:/srv/app")?;
        inputs.push(mapping(node, guest)?);
    }
    let mut outputs = Vec::new();
    for text in &args.out {
        let (guest, node) = split_path_pair(text, "--out /srv/app:./result")?;
        outputs.push(mapping(node, guest)?);
    }
    let command = args.login.command(&args.command)?;
    agentguard_admin::secret::refuse_subscription(
        args.vmid,
        command.environment.iter().map(|(_, value)| value),
    )?;
    let mut options = RunOptions {
        git_task: None,
        source: args.vmid,
        name: args.name.clone(),
        command,
        inputs,
        outputs,
        allow: args.allow.clone(),
        prints_denials: !out.json,
        redact: redact_arguments,
        limit: args.limit,
        keep: args.keep,
        addresses: args.address.ip,
        max_bytes: args.size.max_size,
    };
    if let Some(id) = &args.git_task {
        options.add_git_task(id)?;
    }
    let first_directory = options.inputs.iter().find(|input| input.node.is_dir());
    let directory = first_directory.map(|input| input.guest.clone().into());
    options.command.directory = options.command.directory.take().or(directory);
    Ok(options)
}

/// Opens and truncates the report file, so that an earlier report is never mistaken for this run's.
/// The file is not truncated if it is this process's standard output or standard error.
fn open_report(path: &Path) -> std::io::Result<File> {
    let file = File::options().append(true).create(true).open(path)?;
    let report = file.metadata()?;
    let is_same_file = |stream| {
        fs::metadata(stream)
            .is_ok_and(|other| (other.dev(), other.ino()) == (report.dev(), report.ino()))
    };
    if report.is_file()
        && !["/proc/self/fd/1", "/proc/self/fd/2"]
            .into_iter()
            .any(is_same_file)
    {
        file.set_len(0)?;
    }
    Ok(file)
}

/// Reports that the command is about to start. A detached run then lets the launching process exit.
fn announce(record: &RunRecord, is_detached: bool, out: OutputFormat) -> Result<()> {
    let started = RunStarted::of(record)?;
    let vmid = started.vmid;
    let line = format!("{record} has started in CT {vmid}");
    if is_detached {
        let hint = format!(
            "  to follow it: agentguard runs logs {} --follow",
            record.number
        );
        out.show(&started, [line, hint])?;
        return detach::release();
    }
    if !out.json {
        print_to_stderr([format!("agentguard: {line}")]);
    }
    Ok(())
}

pub fn run(args: &RunArgs, out: OutputFormat) -> Result<u8> {
    let options = options(args, out)?;
    if args.detach && !detach::is_detached() {
        let (text, has_started) = detach::launch()?;
        Stdout.write_all(text.as_bytes())?;
        return Ok(if has_started { 0 } else { EXIT_INTERNAL_ERROR });
    }
    let report_path = args
        .report
        .as_ref()
        .map(|path| node_path(path.as_os_str()))
        .transpose()?;
    let cannot_write = |path: &PathBuf| format!("cannot write the report to {}", path.display());
    // Open the file now, so that a bad path fails before any work is done, and so that a file from
    // the guest cannot replace it.
    let open = |path: &PathBuf| open_report(path).with_context(|| cannot_write(path));
    let file = report_path.as_ref().map(open).transpose()?;

    reap::start_without_service();
    let mode = ChangeMode {
        dry_run: false,
        yes: true,
    };
    // Use JSON mode because it suppresses the progress lines.
    let quiet = OutputFormat { json: true };
    let prepared = change::execute(mode, quiet, |steps| {
        PreparedRun::prepare(steps, &options).inspect_err(|error| {
            if let Some(file) = &file {
                let error = sanitize(&redact_arguments(&format!("{error:#}")));
                let _ = write_json(&FailedRunReport::new(args.vmid, error), file);
            }
        })
    })?;
    if !out.json {
        for finding in &prepared.findings {
            let fix = finding
                .fix
                .iter()
                .flat_map(|fix| &fix.steps)
                .map(|line| format!("  fix: {line}"));
            print_to_stderr(
                [format!("agentguard: {}", finding.message)]
                    .into_iter()
                    .chain(fix),
            );
        }
    }
    let run = prepared.result;
    announce(run.record(), args.detach, out)?;
    // Show no progress, because the spinner would overwrite the command's output.
    let (record, report) = run.finish(&mut Steps::silent());

    let written = file
        .zip(report_path.as_ref())
        .map_or(Ok(()), |(file, path)| {
            write_json(&report, file).with_context(|| cannot_write(path))
        });
    if out.json {
        write_json(&report, Blocking(std::io::stderr())).context("cannot write the report")?;
    } else {
        let place = record
            .vmid()
            .map(|vmid| format!(", in CT {vmid}"))
            .unwrap_or_default();
        let headline = format!(
            "agentguard: the command {} after {:.1} s{place}",
            record.describe_outcome(),
            report.seconds
        );
        print_to_stderr(
            [headline]
                .into_iter()
                .chain(run_report::details(&record, &report)),
        );
    }
    written?;
    Ok(match report.status {
        Some(0) if report.timed_out && report.errors.is_empty() => EXIT_TERMINATED,
        Some(status) if report.errors.is_empty() => status,
        _ => EXIT_INTERNAL_ERROR,
    })
}
