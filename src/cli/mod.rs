//! The command-line interface: argument parsing, dispatch and output.

mod api;
pub mod args;
mod change;
mod check;
mod clone;
mod container;
mod cp;
mod create;
mod credentials;
mod datacenter;
mod diff;
mod doctor;
mod domains;
mod exec;
mod explain;
mod git;
mod log;
mod metrics;
mod output;
mod pending;
mod run;
mod run_report;
mod runs;
mod secret;
mod set;
mod snapshots;
mod ssh;
mod status;
mod values;
mod verify;

use std::io::Write;
use std::process::ExitCode;

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::error::ErrorKind;
use clap::{CommandFactory, FromArgMatches, Subcommand};

use agentguard_admin::access::allow;
use agentguard_admin::change::steps::Steps;
use agentguard_admin::change::summary::Summary;
use agentguard_admin::datacenter::trial;
use agentguard_admin::quarantine::freeze;
use agentguard_admin::{disable, enable, labels, rollback};
use agentguard_guard::confinement::restore_rules;
use agentguard_guard::gather;
use agentguard_guard::node::container::lxc;
use agentguard_guard::node::filter::interlock;
use agentguard_guard::node::proxmox::pmxcfs;
use agentguard_plan::judge::facts::has_hookscript;
use agentguard_plan::model::facts::HOOKSCRIPT;
use agentguard_plan::model::text::shell_quote;
use agentguard_plan::policy::AccessEntry;
use agentguard_pve::id::Vmid;
use agentguard_sandbox::copies::followers;
use agentguard_sandbox::run::detach::command_line;
use agentguard_sandbox::{destroy, reap};

use args::{ChangeArgs, Cli, Command, InternalCommand};
use output::{AlreadyReported, OutputFormat, Passed};

/// The exit status that a shell reports for a process killed by SIGPIPE.
const BROKEN_PIPE: u8 = 141;

/// Parses the command line, runs the command, and reports any error.
pub fn run() -> ExitCode {
    // Detect `--json` before parsing, so that a parse error is also reported as JSON.
    let json = command_line()
        .into_iter()
        .take_while(|word| word != "--")
        .any(|word| word == "--json");
    let out = OutputFormat { json };
    let outcome = parse(out).and_then(|cli| dispatch(cli.command, out));
    let outcome = match output::write_failure() {
        None => outcome,
        // The reader, such as `head`, closed the pipe. A command that failed only for that reason
        // exits as if killed by SIGPIPE.
        Some(std::io::ErrorKind::BrokenPipe) => outcome.or_else(|error| {
            if output::is_broken_pipe(&error) {
                Ok(BROKEN_PIPE)
            } else {
                Err(error)
            }
        }),
        Some(failure) => Err(anyhow!("cannot write to standard output: {failure}")),
    };
    match outcome {
        Ok(status) => ExitCode::from(status),
        Err(error) => {
            if !error.is::<AlreadyReported>() {
                out.show_error(&format!("{error:#}"));
                output::print_error(&error);
            }
            ExitCode::from(failure_status())
        }
    }
}

/// Returns the exit status for an error. `exec` and `run` use 125, because lower values belong to
/// the guest command.
fn failure_status() -> u8 {
    let command = command_line()
        .into_iter()
        .skip(1)
        .find(|word| word != "--json");
    if command.is_some_and(|word| word == "exec" || word == "run") {
        run::EXIT_INTERNAL_ERROR
    } else {
        2
    }
}

/// Returns an error message if the command line starts with a VMID, as in `agentguard 101
/// quarantine`. Hook invocations never reach this function.
fn misplaced_vmid() -> Option<String> {
    let words: Vec<_> = command_line()
        .into_iter()
        .skip(1)
        .map(|word| word.to_string_lossy().into_owned())
        .collect();
    let (first, rest) = words.split_first()?;
    let vmid: Vmid = first.parse().ok()?;
    Some(match rest.split_first() {
        Some((command, rest)) if Command::has_subcommand(command) => {
            let rest: String = rest
                .iter()
                .map(|word| format!(" {}", shell_quote(word)))
                .collect();
            format!(
                "nothing was done: the command comes before the VMID, as in: agentguard {command} {vmid}{rest}"
            )
        }
        _ => format!(
            "nothing was done: a command comes before the VMID, as in `agentguard status {vmid}`; `agentguard --help` lists them"
        ),
    })
}

/// Parses the command line. An invalid value is reported on one line like any other error; clap
/// prints usage errors and help.
fn parse(out: OutputFormat) -> Result<Cli> {
    if let Some(problem) = misplaced_vmid() {
        bail!(problem);
    }
    let mut command = container::accept_hostnames(Cli::command());
    let matches = command
        .try_get_matches_from_mut(command_line())
        .map_err(|error| {
            if let Some(refusal) = credentials::refuse_invalid_value(&error) {
                return refusal;
            }
            let original = error.to_string();
            let redacted = credentials::redact_arguments(&original);
            let text = redacted.trim_start_matches("error: ");
            let cause = text
                .rsplit_once("\n\nFor more")
                .map_or(text, |(cause, _)| cause);
            if error.kind() == ErrorKind::ValueValidation {
                return anyhow!("{cause}");
            }
            if !error.use_stderr() {
                error.exit();
            }
            out.show_error(&cause.split_whitespace().collect::<Vec<_>>().join(" "));
            let _ = if redacted == original {
                error.print()
            } else {
                std::io::stderr().write_all(redacted.as_bytes())
            };
            AlreadyReported.into()
        })?;
    credentials::refuse_misplaced(&command, &matches)?;
    Ok(Cli::from_arg_matches(&matches)?)
}

/// Runs a change whose only argument is the container.
fn change_one<T: Summary>(
    args: ChangeArgs,
    out: OutputFormat,
    work: fn(&mut Steps, Vmid) -> Result<T>,
) -> Result<Passed> {
    change::run(args.mode, out, |steps| work(steps, args.vmid))
}

/// Runs a command and returns its exit status.
fn dispatch(command: Command, out: OutputFormat) -> Result<u8> {
    ensure!(agentguard_sys::process::is_root(), container::NEEDS_ROOT);

    let Passed(passed) = match command {
        Command::Run(args) => return run::run(&args, out),
        Command::Exec(args) => return exec::run(&args),
        Command::Runs(command) => runs::run(command, out),
        Command::Cp(args) => cp::run(&args, out),
        Command::Diff(args) => diff::run(&args, out),
        Command::Clone(args) => clone::run(args, out),
        Command::Destroy(args) => change_one(args, out, destroy::destroy),
        Command::Create(args) => create::run(*args, out),
        Command::Rebuild(args) => create::rebuild(*args, out),
        Command::Enable {
            vmids,
            profile,
            mode,
        } => change::run_each(&vmids, mode, out, |steps, vmid| {
            followers::change(steps, vmid, |steps| {
                enable::enable(steps, vmid, profile.as_deref())
            })
        }),
        Command::Disable { vmids, mode } => match vmids[..] {
            [vmid] => change_one(ChangeArgs { vmid, mode }, out, disable::disable),
            _ => change::run_each(&vmids, mode, out, disable::disable),
        },
        Command::Status {
            vmid,
            prometheus: true,
        } => status::prometheus(vmid),
        Command::Status {
            vmid,
            prometheus: false,
        } => status::run(vmid, out),
        Command::Log { history, follow } => log::run(&history, follow, out),
        Command::Domains(args) => domains::run(&args, out),
        Command::Watch => match agentguard_service::run()? {},
        Command::Check { vmid } => check::run(vmid, out),
        Command::Verify { vmid, targets } => verify::run(vmid, targets, out),
        Command::Allow { entries, lifetime } => change::run(entries.change.mode, out, |steps| {
            let vmid = entries.change.vmid;
            followers::change(steps, vmid, |steps| {
                allow::allow_for(steps, vmid, &entries.openings(), lifetime)
            })
        }),
        Command::Pending(args) => pending::run(&args, out),
        Command::Revoke(args) => change::run(args.change.mode, out, |steps| {
            followers::revoke(steps, args.change.vmid, &args.openings())
        }),
        Command::Secret(command) => secret::run(command, out),
        Command::Set(args) => set::run(&args, out),
        Command::Explain {
            vmid,
            target,
            inbound,
        } => explain::run(
            vmid,
            &target
                .or(inbound.map(AccessEntry::Inbound))
                .context("name a target")?,
            out,
        ),
        Command::Snapshot {
            change: ChangeArgs { vmid, mode },
            base,
            description,
        } => change::run(mode, out, |steps| {
            agentguard_admin::snapshots::snapshot(steps, vmid, base, description.as_deref())
        }),
        Command::Snapshots {
            change,
            clear: true,
        } => change_one(change, out, agentguard_admin::snapshots::clear),
        Command::Snapshots {
            change,
            clear: false,
        } => snapshots::list(change.vmid, out),
        Command::Rollback {
            change: ChangeArgs { vmid, mode },
            name,
            keep_snapshots,
        } => change::run(mode, out, |steps| {
            if keep_snapshots {
                rollback::rollback_keeping_snapshots(steps, vmid, &name)
            } else {
                rollback::rollback(steps, vmid, &name)
            }
        }),
        Command::Quarantine(args) => change_one(args, out, followers::quarantine),
        Command::Release(args) => change_one(args, out, followers::release),
        Command::Datacenter(command) => datacenter::run(command, out),
        Command::SshConfig(args) => ssh::config(args, out),
        Command::Doctor => doctor::run(out),
        Command::Internal(command) => internal(command, out),
    }?;
    Ok(u8::from(!passed))
}

fn internal(command: InternalCommand, out: OutputFormat) -> Result<Passed> {
    match command {
        InternalCommand::Api(command) => api::run(command)?,
        InternalCommand::Git(command) => git::run(command)?,
        InternalCommand::Snippet => {
            let path = pmxcfs::storages()?
                .snippet(HOOKSCRIPT)
                .context("the storage `local` has no path")?;
            output::print([path.display()]);
        }
        InternalCommand::Guarded { without_hookscript } => {
            let mut containers = gather::guarded_on(&pmxcfs::node_name()?)?;
            if without_hookscript {
                containers.retain(|container| !has_hookscript(&container.config.next_start()));
            }
            output::print(containers.iter().map(|container| container.vmid));
        }
        InternalCommand::Revert { now } => trial::monitor_trial(now)?,
        InternalCommand::Notes { vmid } => labels::refresh_notes(vmid)?,
        InternalCommand::Confine { vmid } if lxc::running().contains(&vmid) => restore_rules(vmid)?,
        InternalCommand::Confine { .. } => {}
        InternalCommand::Briefing { vmid } => agentguard_guestfs::briefing::update(vmid),
        InternalCommand::Snapshots { vmids } => {
            agentguard_admin::snapshot_interval::take_due(&vmids)
        }
        InternalCommand::Freeze { vmid } => freeze::freeze_again(vmid)?,
        InternalCommand::Files { order } => agentguard_guestfs::worker_main::run(&order)?,
        InternalCommand::Interlock { veth } => interlock::attach_to_hot_plugged(&veth)?,
        InternalCommand::Migrate => agentguard_admin::migration::migrate()?,
        InternalCommand::RemovePlaceholders { vmid, pid } => {
            let init = lxc::Init::of(pid).context("the container's init process has exited")?;
            agentguard_guestfs::placeholders::update_guest(vmid, init, Default::default());
        }
        InternalCommand::Reap => {
            return change::run(
                change::ChangeMode {
                    dry_run: false,
                    yes: true,
                },
                out,
                reap::reap,
            );
        }
        InternalCommand::Proxy { vmid } => agentguard_service::supervisor::run(vmid)?,
        InternalCommand::Ssh(command) => ssh::run(command)?,
        InternalCommand::Lease => agentguard_service::notices::parse_in_sandbox()?,
        InternalCommand::Resolver => match agentguard_service::dns::resolver::run()? {},
    }
    Ok(Passed(true))
}
