//! The hook entry point, `agentguard VMID PHASE`, which Proxmox and LXC invoke.

mod invocation;

pub use invocation::Invocation;

use std::io::Write;
use std::process::ExitCode;

use anyhow::{Context, Result};

use agentguard_guard::node::container::lxc::{self, Init};
use agentguard_guard::node::container::refusal;
use agentguard_guard::node::filter::records;
use agentguard_guard::node::log::{journal, mail, syslog};
use agentguard_guard::node::proxmox::ha;
use agentguard_guard::{chain, lifecycle};
use agentguard_plan::judge::ha::recovery_command;
use agentguard_plan::model::event::{EventKind, refusal_reasons};
use agentguard_plan::model::finding::{Finding, Id, Severity, Verdict, report};
use agentguard_plan::model::text::{sanitize, sanitize_for_log};
use agentguard_pve::id::Vmid;

/// Returns whether `word` has the form of a hook phase, including phases that a later Proxmox
/// version may add.
fn is_phase(word: &str) -> bool {
    let event = word
        .strip_prefix("pre-")
        .or(word.strip_prefix("post-"))
        .unwrap_or_default();
    word == "start-host"
        || (!event.is_empty() && event.bytes().all(|b| b.is_ascii_lowercase() || b == b'-'))
}

/// Runs one hook phase for a container, and returns the hook's exit status.
fn run(vmid: Vmid, phase: &str) -> ExitCode {
    let succeeded = match phase {
        // The chained script has invoked agentguard with the same phase. The outer hook process
        // does the work.
        _ if chain::waiting_phase(vmid).as_deref() == Some(phase) => true,
        "pre-start" => pre_start(vmid),
        "start-host" => start_host(vmid),
        "post-start" => post_start(vmid),
        "pre-stop" => chain(vmid, phase),
        "post-stop" => post_stop(vmid),
        // A later Proxmox may add phases.
        _ => report_outcome(
            vmid,
            Ok(format!(
                "needs no action in the phase {phase}, which this version does not know"
            )),
        ),
    };
    if succeeded {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    }
}

/// Writes a report to syslog, and returns it formatted for the task log.
fn log(vmid: Vmid, severity: Severity, headline: &str, findings: &[Finding]) -> String {
    let lines: Vec<_> = report(headline, findings)
        .iter()
        .map(|line| sanitize_for_log(line))
        .collect();
    let details = lines
        .iter()
        .skip(1)
        .map(|line| format!("CT {vmid}: {}", line.trim()));
    syslog::write(severity, lines.first().cloned().into_iter().chain(details));
    format!("agentguard: {}\n", lines.join("\n"))
}

/// Writes a report to syslog and to standard output, which Proxmox copies into the task log. Write
/// errors are ignored, so that the hook finishes even if Proxmox has closed the pipe.
fn log_and_print(vmid: Vmid, severity: Severity, headline: &str, findings: &[Finding]) {
    let _ = std::io::stdout().write_all(log(vmid, severity, headline, findings).as_bytes());
}

fn highest_severity(findings: &[Finding]) -> Severity {
    findings
        .iter()
        .map(|finding| finding.severity)
        .min()
        .unwrap_or(Severity::Note)
}

/// Converts an error into a refusal. Any error that prevents the checks from running refuses the
/// start.
fn error_findings(vmid: Vmid, error: &anyhow::Error) -> Vec<Finding> {
    vec![
        Finding::refuse(Id::Error, format!("{error:#}")).fix(format!(
            "fix this error, then run `agentguard check {vmid}`"
        )),
    ]
}

fn refusal_headline(vmid: Vmid) -> String {
    format!("refusing to start CT {vmid}")
}

/// Records a refusal in the container's log, and for the command that requested the start.
fn record_refusal(vmid: Vmid, findings: &[Finding]) {
    journal::record(vmid, EventKind::Refusal, &refusal_reasons(findings));
    // If this fails, the start is still refused, and the command reports the error from `pct`.
    let _ = refusal::store(vmid, findings);
}

/// Mails a refusal if HA manages the container. Nobody reads the task log of an HA start: HA
/// retries, relocates the container, and then gives up.
fn mail_if_under_ha(vmid: Vmid, findings: &[Finding]) {
    if matches!(ha::resource(vmid), Ok(Some(_))) {
        let line = format!(
            "CT {vmid}: refused to start under HA: {}; if HA gives up, correct that and run: {}",
            refusal_reasons(findings),
            recovery_command(vmid)
        );
        mail::enqueue(&format!("ct{vmid}-refused"), &line);
    }
}

fn pre_start(vmid: Vmid) -> bool {
    let findings = lifecycle::pre_start(vmid).unwrap_or_else(|error| error_findings(vmid, &error));
    let starts = Verdict::of(&findings) == Verdict::Start;
    let headline = if starts {
        format!("CT {vmid} may start")
    } else {
        refusal_headline(vmid)
    };
    // Omit notes from a refusal, so that its reasons stand out.
    let findings: Vec<_> = findings
        .into_iter()
        .filter(|finding| starts || finding.severity != Severity::Note)
        .collect();
    log_and_print(vmid, highest_severity(&findings), &headline, &findings);
    if let Some(taken) = findings
        .iter()
        .find(|finding| finding.id == Id::SnapshotTaken)
    {
        journal::record(vmid, EventKind::Snapshot, &taken.message);
    }
    if !starts {
        record_refusal(vmid, &findings);
        mail_if_under_ha(vmid, &findings);
    }
    starts
}

fn start_host(vmid: Vmid) -> bool {
    let init = std::env::var("LXC_PID")
        .ok()
        .and_then(|pid| Init::of(pid.parse().ok()?));
    let has_task_log = records::is_starting(vmid);
    let outcome = init
        .context("cannot find the container's init process from LXC_PID")
        .and_then(|init| lifecycle::start_host(vmid, init));
    let Some(mut findings) = outcome.unwrap_or_else(|error| Some(error_findings(vmid, &error)))
    else {
        return true;
    };
    if Verdict::of(&findings) == Verdict::Refuse {
        findings.retain(Finding::refuses);
        record_refusal(vmid, &findings);
        if !has_task_log {
            let line = format!(
                "CT {vmid}: refused to start, and stays down: {}",
                refusal_reasons(&findings)
            );
            mail::enqueue(&format!("ct{vmid}-refused"), &line);
        } else {
            mail_if_under_ha(vmid, &findings);
        }
        let text = log(vmid, Severity::Refuse, &refusal_headline(vmid), &findings);
        if init.is_none_or(|init| init.write_monitor_stderr(&text).is_err()) {
            eprint!("{text}");
        }
        return false;
    }
    let _ = refusal::clear(vmid);
    log(
        vmid,
        highest_severity(&findings),
        &format!("CT {vmid} passed the checks of its process and its filter"),
        &findings,
    );
    let warnings = findings
        .iter()
        .filter(|finding| finding.severity == Severity::Warn)
        .flat_map(|finding| {
            [sanitize(&finding.message)]
                .into_iter()
                .chain(finding.details())
        });
    let text: String = warnings
        .map(|line| format!("agentguard: {}\n", sanitize_for_log(&line)))
        .collect();
    if !text.is_empty() {
        let _ = lxc::add_task_warnings(vmid, &text);
    }
    true
}

/// Logs the outcome of a phase, and returns whether it succeeded.
fn report_outcome(vmid: Vmid, outcome: Result<String>) -> bool {
    match &outcome {
        Ok(text) => log_and_print(vmid, Severity::Note, &format!("CT {vmid} {text}"), &[]),
        Err(error) => log_and_print(
            vmid,
            Severity::Refuse,
            &format!("CT {vmid}: {error:#}"),
            &[],
        ),
    }
    outcome.is_ok()
}

fn chain(vmid: Vmid, phase: &str) -> bool {
    chain::run(vmid, phase).map_or_else(|error| report_outcome(vmid, Err(error)), |()| true)
}

fn post_start(vmid: Vmid) -> bool {
    let summary = lifecycle::post_start(vmid).map(|plan| match plan {
        Some(plan) => format!("is confined: unprivileged; {}", plan.summary()),
        None => "has already stopped again".into(),
    });
    report_outcome(vmid, summary) && chain(vmid, "post-start")
}

fn post_stop(vmid: Vmid) -> bool {
    // Run the chained script before the teardown: if the policy is broken, only the saved record
    // names the script.
    let chained = chain(vmid, "post-stop");
    report_outcome(
        vmid,
        lifecycle::post_stop(vmid).map(|blocked| format!("stopped; {blocked}")),
    ) && chained
}
