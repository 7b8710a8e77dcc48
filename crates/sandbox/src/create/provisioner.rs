//! Runs installation commands in a new container, and records the names that they use.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::time::Duration;

use anyhow::{Result, bail};

use agentguard_admin::change::steps::{Operator, Steps};
use agentguard_guard::node::filter::learned;
use agentguard_guard::node::log::journal::{self, LogReader, LogStream};
use agentguard_plan::model::event::Event;
use agentguard_plan::model::name::{DnsName, Domain};
use agentguard_plan::model::plan::{Egress, WEB_PORTS};
use agentguard_plan::policy::EffectivePolicy;
use agentguard_pve::id::Vmid;
use agentguard_sys::signals::Signals;
use agentguard_sys::{files, sockets};

use crate::exec::attach::{GuestCommand, Streams};
use crate::exec::tail::OutputTail;
use crate::exec::{CommandOutcome, OUTPUT_TIMEOUT, Supervision, running_init, supervise};

const PROVISION_TIMEOUT: Duration = Duration::from_secs(3600);
/// The number of output lines that an error quotes.
const ERROR_LINES: usize = 6;

/// Runs provisioning commands in the guest, and records the names and ports that they use.
pub struct Provisioner<'a> {
    vmid: Vmid,
    signals: Signals,
    operator: &'a dyn Operator,
    /// The step under way, for the progress display.
    step: String,
    names: BTreeSet<DnsName>,
    /// The observed connections to ports other than the web ports.
    ports: BTreeSet<(DnsName, u16)>,
}

impl<'a> Provisioner<'a> {
    pub fn new(vmid: Vmid, signals: Signals, operator: &'a dyn Operator) -> Self {
        Self {
            vmid,
            signals,
            operator,
            step: String::new(),
            names: BTreeSet::new(),
            ports: BTreeSet::new(),
        }
    }

    /// Runs `work` as one step. The progress display shows the last line of its output.
    pub fn step(
        &mut self,
        steps: &mut Steps,
        what: impl Into<String>,
        work: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        self.step = what.into();
        steps.run_bare(self.step.clone(), || work(self)).map(drop)
    }

    /// Runs shell code with these arguments.
    pub fn run_script(&mut self, user: &str, script: &str, arguments: &[&str]) -> Result<()> {
        self.run_as(user, &[&["sh", "-c", script, "sh"], arguments].concat(), "")
    }

    /// Runs a command with `input` as its standard input, and fails unless it succeeds.
    pub fn run_as(&mut self, user: &str, words: &[&str], input: &str) -> Result<()> {
        let vmid = self.vmid;
        let words = words.iter().map(OsString::from).collect();
        let job = GuestCommand {
            user: Some(user.into()),
            argv: words,
            ..GuestCommand::default()
        };
        let tail = OutputTail::default();
        let streams = Streams::Scripted(input.into(), Box::new(tail.clone()));
        let init = running_init(vmid)?;
        let mut on_poll = || {
            let line = tail.last_lines(1);
            if !line.is_empty() {
                self.operator
                    .show_progress(&format!("{}: {line}", self.step));
            }
            let admissions = learned::admissions(vmid);
            self.names
                .extend(admissions.iter().map(|admission| admission.name.clone()));
            let table = files::read_text(init.proc_file("net/tcp")).unwrap_or_default();
            for peer in sockets::peers(&table).filter(|peer| !WEB_PORTS.contains(&peer.port())) {
                let named = admissions
                    .iter()
                    .filter(|admission| admission.address == peer.ip());
                self.ports
                    .extend(named.map(|admission| (admission.name.clone(), peer.port())));
            }
        };
        let supervision = Supervision {
            id: None,
            limit: Some(PROVISION_TIMEOUT),
            kill_after_grace: true,
            on_poll: Some(&mut on_poll),
        };
        let (ending, mut output) = supervise(vmid, &job, streams, &mut self.signals, supervision)?;
        output.wait(0, OUTPUT_TIMEOUT)?;
        on_poll();
        match ending {
            CommandOutcome::Exited(0) => Ok(()),
            CommandOutcome::Exited(status) => {
                bail!(
                    "the command exited with status {status}: {}",
                    tail.last_lines(ERROR_LINES)
                )
            }
            CommandOutcome::TimedOut(_) => {
                bail!(
                    "the command did not finish within an hour: {}",
                    tail.last_lines(ERROR_LINES)
                )
            }
            CommandOutcome::Quarantined => bail!("the container was quarantined"),
        }
    }

    /// Returns the allowlist entries that the provisioning used and the policy does not cover yet.
    pub fn new_entries(&mut self, policy: &EffectivePolicy) -> Vec<Domain> {
        let owner = journal::last_owner(self.vmid);
        let mut events = LogReader::new(self.vmid, &[LogStream::Learned]).read();
        events.retain(|event| owner.is_some_and(|owner| owner.owns(event)));
        self.names
            .extend(events.iter().filter_map(Event::learned_name));
        let mut entries: Vec<_> = self.names.iter().cloned().map(Domain::Exact).collect();
        if policy.egress == Egress::Strict {
            let on_port = |(name, port): &(DnsName, u16)| {
                Domain::WithPort(Box::new(Domain::Exact(name.clone())), *port)
            };
            entries.extend(self.ports.iter().map(on_port));
        }
        let listed = policy.all_domains();
        entries.retain(|entry| !listed.iter().any(|domain| domain.covers(entry)));
        entries
    }
}
