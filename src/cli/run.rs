//! `agentguard run`. Standard output is the command's, so all else goes to standard error.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::Args;
use serde_json::json;

use agentguard_admin::change::steps::Steps;
use agentguard_plan::model::text::plain;
use agentguard_plan::policy::{Opening, typed};
use agentguard_pve::id::Vmid;
use agentguard_sandbox::reap;
use agentguard_sandbox::run::detach;
use agentguard_sandbox::run::driver::Run;
use agentguard_sandbox::run::options::{Mapping, RunOptions};
use agentguard_sandbox::run::record::{RunName, RunRecord};
use agentguard_sys::stdio::Blocking;

use super::change::{self, Mode};
use super::clone::CopyAddress;
use super::cp::{MaxSize, guest_path, node_path, split_at_colon};
use super::credentials::redact_arguments;
use super::exec::Login;
use super::output::{Output, Stdout, print_to_stderr, write_json};
use super::{run_report, values};

/// The exit status of `exec` and `run` for a failure of their own.
pub const OWN_FAILURE: u8 = 125;
/// As if SIGTERM had ended it.
const TERMINATED: u8 = 143;

#[derive(Args)]
pub struct RunArgs {
    /// The container whose base is copied
    vmid: Vmid,
    /// A name for `agentguard runs` [default: the container's hostname and the run's number]
    #[arg(long)]
    name: Option<RunName>,
    /// Return when the command has started, and leave the run in the background
    #[arg(long, short)]
    detach: bool,
    /// Allow this target for this run only, in any form that `agentguard allow` takes; may be repeated
    #[arg(long, value_name = "TARGET", value_delimiter = ',', value_parser = typed::target)]
    allow: Vec<Opening>,
    /// Copy this from the node before the command, which starts in the first such directory
    #[arg(long, value_name = "DIR:PATH")]
    copy: Vec<OsString>,
    /// Copy this to the node afterwards; DIR must be new or empty
    #[arg(long, value_name = "PATH:DIR")]
    out: Vec<OsString>,
    /// End the command after this time, such as 30m or 2h
    #[arg(long = "for", value_name = "TIME", value_parser = values::duration)]
    limit: Option<Duration>,
    /// Keep the copy; it is restarted when the command has ended
    #[arg(long)]
    keep: bool,
    /// Write the whole report there, as JSON
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
    #[command(flatten)]
    login: Login,
    #[command(flatten)]
    address: CopyAddress,
    #[command(flatten)]
    size: MaxSize,
    #[arg(trailing_var_arg = true, required = true)]
    command: Vec<OsString>,
}

fn two_paths<'a>(text: &'a OsStr, example: &str) -> Result<(&'a OsStr, &'a OsStr)> {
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
    // The guest's path is compared with others, so `/srv/app/` and `/srv/./app` become `/srv/app`.
    Ok(Mapping {
        node: node_path(node)?,
        guest: guest_path(guest)?.components().collect(),
    })
}

fn options(args: &RunArgs, out: Output) -> Result<RunOptions> {
    let mut inputs = Vec::new();
    for text in &args.copy {
        let (node, guest) = two_paths(text, "--copy ./app:/srv/app")?;
        inputs.push(mapping(node, guest)?);
    }
    let mut outputs = Vec::new();
    for text in &args.out {
        let (guest, node) = two_paths(text, "--out /srv/app:./result")?;
        outputs.push(mapping(node, guest)?);
    }
    let mut command = args.login.command(&args.command)?;
    let first_directory = inputs.iter().find(|input| input.node.is_dir());
    command.directory = command
        .directory
        .or(first_directory.map(|input| input.guest.clone().into()));
    Ok(RunOptions {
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
    })
}

/// Empty from now on, so that an earlier report never passes for this run's. But our own output stays whole.
fn open_report(path: &Path) -> std::io::Result<File> {
    let file = File::options().append(true).create(true).open(path)?;
    let own = file.metadata()?;
    let is_it = |stream| {
        fs::metadata(stream).is_ok_and(|it| (it.dev(), it.ino()) == (own.dev(), own.ino()))
    };
    if own.is_file()
        && !["/proc/self/fd/1", "/proc/self/fd/2"]
            .into_iter()
            .any(is_it)
    {
        file.set_len(0)?;
    }
    Ok(file)
}

/// Says that the command is about to start. A detached run then lets its caller return.
fn announce(record: &RunRecord, is_detached: bool, out: Output) -> Result<()> {
    let vmid = record.vmid().context("the run has no copy")?;
    let line = format!("{record} has started in CT {vmid}");
    if is_detached {
        let hint = format!(
            "  to follow it: agentguard runs logs {} --follow",
            record.number
        );
        out.show(
            json!({ "ok": true, "run": record.number, "name": record.name, "vmid": vmid }),
            [line, hint],
        )?;
        return detach::release();
    }
    if !out.json {
        print_to_stderr([format!("agentguard: {line}")]);
    }
    Ok(())
}

pub fn run(args: &RunArgs, out: Output) -> Result<u8> {
    let options = options(args, out)?;
    if args.detach && !detach::is_detached() {
        let (text, has_started) = detach::launch()?;
        Stdout.write_all(text.as_bytes())?;
        return Ok(if has_started { 0 } else { OWN_FAILURE });
    }
    let report_path = args
        .report
        .as_ref()
        .map(|path| node_path(path.as_os_str()))
        .transpose()?;
    let cannot_write = |path: &PathBuf| format!("cannot write the report to {}", path.display());
    // Now, so that a wrong path costs no work, and so that no file from the guest can take its place.
    let open = |path: &PathBuf| open_report(path).with_context(|| cannot_write(path));
    let file = report_path.as_ref().map(open).transpose()?;

    reap::start_without_service();
    let mode = Mode {
        dry_run: false,
        yes: true,
    };
    // Under --json, no step is printed.
    let quiet = Output { json: true };
    let prepared = change::make(mode, quiet, |steps| {
        Run::prepare(steps, &options).inspect_err(|error| {
            if let Some(file) = &file {
                let errors = [plain(&redact_arguments(&format!("{error:#}")))];
                let _ = write_json(
                    &json!({ "source": args.vmid, "status": null, "errors": errors }),
                    file,
                );
            }
        })
    })?;
    if !out.json {
        for finding in &prepared.findings {
            let fix = finding
                .fix
                .iter()
                .flat_map(|fix| fix.lines())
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
    // The spinner would draw over the command's output.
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
            record.ending(),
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
        Some(0) if report.timed_out && report.errors.is_empty() => TERMINATED,
        Some(status) if report.errors.is_empty() => status,
        _ => OWN_FAILURE,
    })
}
