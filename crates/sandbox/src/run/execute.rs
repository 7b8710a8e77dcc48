//! Runs the command in the copy and monitors the copy's network activity.

use std::io::{IsTerminal, Write};
use std::sync::PoisonError;
use std::sync::mpsc::{self, Sender};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};

use agentguard_guard::node::container::veths;
use agentguard_guard::node::filter::{learned, records};
use agentguard_guestfs::briefing;
use agentguard_plan::model::text::{sanitize, shell_quote};
use agentguard_sys::stdio::Blocking;
use agentguard_sys::{clock, run};

use super::job::RunJob;
use super::output::OutputStream;
use super::report::TrafficBytes;
use super::session::RunSession;
use crate::exec::attach::{Streams, has_terminal};
use crate::exec::{CommandOutcome, Supervision, supervise};

/// The maximum number of denied names to print. The agent chooses the names, and must not be able
/// to flood the terminal.
const MAX_DENIALS_PRINTED: usize = 50;

/// Starts a thread that prints lines on standard error, so that a slow reader cannot delay the time
/// limit.
fn start_printer() -> Result<Sender<String>> {
    let (sender, lines) = mpsc::channel::<String>();
    // The command's terminal is in raw mode.
    let line_end = if has_terminal() && std::io::stderr().is_terminal() {
        "\r\n"
    } else {
        "\n"
    };
    run::background(move || {
        lines.iter().try_for_each(|line| {
            Blocking(std::io::stderr()).write_all((line + line_end).as_bytes())
        })
    })?;
    Ok(sender)
}

/// Samples the learned names and traffic counters, which are lost when the copy stops.
fn sample_network(job: &mut RunJob) {
    let Some(copy) = &job.record.copy else { return };
    let vmid = copy.id.vmid;
    let Some(rules) = records::running(vmid).filter(|rules| rules.id == Some(copy.id)) else {
        return;
    };
    if rules.plan.egress.is_by_name() {
        let admitted = learned::admissions(vmid)
            .into_iter()
            .map(|admission| admission.name.to_string());
        job.report.names.get_or_insert_default().extend(admitted);
    }
    if let Ok((sent @ 1.., received)) = veths::traffic(vmid) {
        job.report.bytes = Some(TrafficBytes { sent, received });
    }
}

impl RunSession<'_> {
    pub fn execute(&mut self, job: &mut RunJob) -> Result<()> {
        let vmid = job.vmid()?;
        // Do not wait for the service, because an agent reads the briefing as soon as it starts.
        briefing::update(vmid);
        let id = job.record.copy_id();
        let printer = self
            .options
            .prints_denials
            .then(start_printer)
            .transpose()?;
        let mut printed = 0;
        let mut on_poll = || {
            sample_network(job);
            for name in job
                .read_log()
                .into_iter()
                .take(MAX_DENIALS_PRINTED - printed)
            {
                printed += 1;
                let entry = shell_quote(&name);
                let line = sanitize(&format!(
                    "agentguard: denied {name}; to allow it for this run: agentguard allow {vmid} {entry}"
                ));
                let mut recorder = self.recorder.lock().unwrap_or_else(PoisonError::into_inner);
                recorder.record(OutputStream::Stderr, format!("{line}\n").as_bytes());
                if let Some(printer) = &printer {
                    let _ = printer.send(line);
                }
            }
        };
        self.since = clock::file_time();
        let started = Instant::now();
        let supervision = Supervision {
            id,
            limit: self.options.limit,
            kill_after_grace: true,
            on_poll: Some(&mut on_poll),
        };
        let signals = self.signals.as_mut().context("the copy was not prepared")?;
        let streams = Streams::Forwarded(Some(self.recorder.clone()));
        let outcome = supervise(vmid, &self.options.command, streams, signals, supervision);
        on_poll();
        job.report.seconds = started.elapsed().as_millis() as f64 / 1000.0;
        let (ending, output) = outcome?;
        self.output = output;
        match ending {
            CommandOutcome::Exited(status) => job.record.status = Some(status),
            CommandOutcome::TimedOut(status) => {
                (job.record.status, job.record.timed_out) = (Some(status), true)
            }
            CommandOutcome::Quarantined => bail!("the copy was quarantined"),
        }
        Ok(())
    }

    /// Waits for the rest of the command's output. Any failure to forward or record it is added to
    /// the job's errors.
    pub fn await_output(&mut self, job: &mut RunJob, timeout: Duration) {
        match self.output.wait(job.record.status.unwrap_or(1), timeout) {
            Ok(status) => job.record.status = job.record.status.and(Some(status)),
            Err(error) => job.add_error(&error),
        }
        if let Some(error) = &self
            .recorder
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .failure
        {
            job.add_error(&anyhow::anyhow!(
                "cannot record the command's output: {error}"
            ));
        }
    }
}
