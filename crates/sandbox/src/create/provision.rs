//! Provisions a new container: installs an agent, runs the setup script, and allows the domain
//! names that they used.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs::File;
use std::io::{Read, Write};
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

use agentguard_admin::change::steps::Steps;
use agentguard_admin::set::{SectionChange, set};
use agentguard_admin::snapshots::take_base;
use agentguard_guard::gather;
use agentguard_guard::node::filter::learned;
use agentguard_guard::node::log::journal::{self, LogReader, LogStream};
use agentguard_guestfs::briefing;
use agentguard_plan::model::event::Event;
use agentguard_plan::model::finding::{Finding, Id};
use agentguard_plan::model::name::{DnsName, Domain};
use agentguard_plan::model::plan::{Egress, WEB_PORTS};
use agentguard_plan::model::text::{join, sanitize};
use agentguard_plan::policy::{DomainEntry, EffectivePolicy, KeyChange, SnapshotMode};
use agentguard_pve::id::Vmid;
use agentguard_sys::signals::Signals;
use agentguard_sys::{files, sockets};

use super::options::CreateOptions;
use crate::exec::attach::{GuestCommand, Streams};
use crate::exec::{CommandOutcome, OUTPUT_TIMEOUT, Supervision, running_init, supervise};

const INSTALL_AGENT: &str = include_str!("install-agent.sh");
/// Shell code that saves standard input to a file and executes it, so that the script's shebang
/// selects the interpreter.
const RUN_INPUT: &str = r#"file=$(mktemp /root/setup.XXXXXX) && cat >"$file" && chmod +x "$file" || exit
"$file" </dev/null; status=$?; rm -f "$file"; exit $status"#;
const PROVISION_TIMEOUT: Duration = Duration::from_secs(3600);
const MAX_SCRIPT: u64 = 1 << 20;
const MAX_TAIL: usize = 16 << 10;

/// Reads the setup script. Removes a byte order mark and CRLF line endings, and adds a shebang if
/// there is none.
pub fn read_script(path: &Path) -> Result<String> {
    let mut text = String::new();
    File::open(path)
        .and_then(|file| file.take(MAX_SCRIPT + 1).read_to_string(&mut text))
        .with_context(|| format!("cannot read {} as a script in UTF-8", path.display()))?;
    ensure!(
        text.len() as u64 <= MAX_SCRIPT,
        "{} is larger than 1 MiB",
        path.display()
    );
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
    ensure!(!text.trim().is_empty(), "{} is empty", path.display());
    Ok(if text.starts_with("#!") {
        text
    } else {
        format!("#!/bin/sh -e\n{text}")
    })
}

/// A buffer that keeps the last `MAX_TAIL` bytes of a command's output.
#[derive(Clone, Default)]
struct OutputTail(Arc<Mutex<Vec<u8>>>);

impl Write for OutputTail {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        if let Ok(mut kept) = self.0.lock() {
            kept.extend(bytes);
            let excess = kept.len().saturating_sub(MAX_TAIL);
            kept.drain(..excess);
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

impl OutputTail {
    fn last_lines(&self) -> String {
        let text = self
            .0
            .lock()
            .map(|kept| String::from_utf8_lossy(&kept).into_owned())
            .unwrap_or_default();
        let lines: Vec<_> = text
            .lines()
            .map(str::trim)
            .filter(|line| !line.is_empty())
            .collect();
        sanitize(&lines[lines.len().saturating_sub(6)..].join("; "))
    }
}

/// Runs provisioning commands in the guest, and records the names and ports that they use.
struct Provisioner {
    vmid: Vmid,
    signals: Signals,
    names: BTreeSet<DnsName>,
    /// The observed connections to ports other than the web ports.
    ports: BTreeSet<(DnsName, u16)>,
}

impl Provisioner {
    fn run_as(&mut self, user: &str, words: &[&str], input: &str) -> Result<()> {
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
                    tail.last_lines()
                )
            }
            CommandOutcome::TimedOut(_) => {
                bail!(
                    "the command did not finish within an hour: {}",
                    tail.last_lines()
                )
            }
            CommandOutcome::Quarantined => bail!("the container was quarantined"),
        }
    }

    /// Returns the allowlist entries that the provisioning used and the policy does not cover yet.
    fn new_entries(&mut self, policy: &EffectivePolicy) -> Vec<Domain> {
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

/// Changes policy keys as part of `create`. A refusal becomes an error, and all other findings are
/// discarded.
fn set_keys(steps: &mut Steps, vmid: Vmid, changes: Vec<KeyChange>) -> Result<()> {
    let before = steps.findings.len();
    set(steps, vmid, &SectionChange::Keys(changes))?;
    let found = steps.findings.split_off(before);
    match found.iter().find(|finding| finding.refuses()) {
        Some(refusal) => bail!("{}", refusal.message),
        None => Ok(()),
    }
}

/// Sets the policy for the container's first start.
pub fn prepare(steps: &mut Steps, vmid: Vmid, options: &CreateOptions) -> Result<()> {
    let mut changes: Vec<_> = options
        .profile()
        .map(|name| KeyChange::Value("profile", name.into()))
        .into_iter()
        .collect();
    if options.installs() {
        // Disable snapshots for now. The base is taken after the installation.
        changes.extend([
            KeyChange::Value("egress", "learn".into()),
            KeyChange::Value("snapshots", "off".into()),
        ]);
    }
    if changes.is_empty() {
        Ok(())
    } else {
        set_keys(steps, vmid, changes)
    }
}

/// Installs the agent, runs the setup script, and then switches the container to its final policy,
/// `policy`. Returns the names that the installation used, or `None` in a dry run.
pub fn provision(
    steps: &mut Steps,
    vmid: Vmid,
    options: &CreateOptions,
    policy: &EffectivePolicy,
    signals: Signals,
) -> Result<Option<Vec<Domain>>> {
    let mut guest = Provisioner {
        vmid,
        signals,
        names: BTreeSet::new(),
        ports: BTreeSet::new(),
    };
    if let Some(agent) = options.agent {
        steps.run_bare(
            format!("install git and {}, for the user agent", agent.package()),
            || {
                guest.run_as(
                    "root",
                    &["sh", "-c", INSTALL_AGENT, "install", agent.package()],
                    "",
                )?;
                // Only check that the program exists. An agent must not run while all names are
                // allowed.
                guest.run_as(
                    "agent",
                    &[
                        "sh",
                        "-c",
                        r#"command -v "$0" || { echo "$0 is missing"; exit 1; }"#,
                        agent.name(),
                    ],
                    "",
                )
            },
        )?;
    }
    if let Some(script) = &options.setup {
        steps.run_bare("run the setup script", || {
            guest.run_as("root", &["sh", "-c", RUN_INPUT], script)
        })?;
    }
    if steps.dry_run {
        return Ok(None);
    }

    let names = guest.new_entries(policy);
    let mut changes = vec![
        KeyChange::Delete("egress".into()),
        KeyChange::Delete("snapshots".into()),
    ];
    let mut message = format!("the setup used these names: {}", join(&names));
    if policy.egress.is_allowlist() {
        let stored = |entry: &Domain| DomainEntry::Domain(entry.clone()).as_stored();
        changes.push(KeyChange::AddDomains(names.iter().map(stored).collect()));
        message += "; they are now in its allowlist, and an agent can send data to each";
    }
    set_keys(steps, vmid, changes)?;
    if !names.is_empty() {
        steps.findings.push(Finding::note(Id::SetupNames, message));
    }
    steps.run_bare(format!("write {} in the container", briefing::PATH), || {
        briefing::create(vmid)
    })?;
    if policy.snapshots != SnapshotMode::Off {
        let taken = take_base(steps, &gather::container(vmid)?);
        match taken {
            Err(error) if policy.snapshots == SnapshotMode::BestEffort => {
                steps
                    .findings
                    .push(Finding::warn(Id::Step, format!("{error:#}")));
            }
            other => other?,
        }
    }
    Ok(Some(names))
}
