//! The `datacenter enable` and `datacenter confirm` commands, and the service that reverts an
//! unconfirmed trial.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use serde::Serialize;

use agentguard_guard::gather;
use agentguard_guard::node::host::sessions::{ShellOrigin, TcpSockets};
use agentguard_guard::node::host::systemd;
use agentguard_guard::node::log::{mail, syslog};
use agentguard_guard::node::proxmox::peers;
use agentguard_guard::node::proxmox::pmxcfs::{self, require_quorum};
use agentguard_plan::command;
use agentguard_plan::model::finding::{Finding, Id, Severity};
use agentguard_plan::model::fix::Fix;
use agentguard_pve::firewall::{CLUSTER_FW, edit};
use agentguard_sys::{clock, files};

use super::allow::CLUSTER_FW_LOCK;
use super::preflight::assess;
use super::trial_record::{self, REVERT_UNIT, Trial, TrialActivation};
use crate::change::steps::Steps;
use crate::change::summary::Summary;

/// How long to wait for the rules. The Proxmox firewall daemons check the `enable` option every 10
/// s.
const APPLY_TIMEOUT: Duration = Duration::from_secs(50);

/// Sets the `enable` option in `cluster.fw`. This does not use `pvesh`, which rewrites the whole
/// file and drops comments and lines that it cannot parse.
fn set_enable_option(value: Option<u64>) -> Result<bool> {
    pmxcfs::edit(CLUSTER_FW, CLUSTER_FW_LOCK, |old| {
        if old.is_none() {
            // Fail if /etc/pve is not mounted. The file would only appear to be missing, and the
            // firewall to be off.
            pmxcfs::node_name()?;
        }
        Ok(edit::set_enable(old.unwrap_or_default(), value)?.or(old.map(Vec::from)))
    })
}

/// The state in which a command left the datacenter firewall.
pub enum TrialOutcome {
    AlreadyOn,
    Refused,
    ConfirmedMeanwhile,
    Expired,
    OffWithoutTrial,
    Confirmed,
    OnTrial { deadline: i64 },
    NotConfirmed { deadline: i64 },
    OnWithoutTrial { in_cluster: bool },
}

/// The result of `datacenter enable` or `datacenter confirm`.
#[derive(Serialize)]
pub struct TrialResult {
    #[serde(skip)]
    pub outcome: TrialOutcome,
}

impl Summary for TrialResult {
    fn summary(&self) -> String {
        match self.outcome {
            TrialOutcome::AlreadyOn => "the datacenter firewall is on already".into(),
            TrialOutcome::Refused => "the datacenter firewall stays off".into(),
            TrialOutcome::ConfirmedMeanwhile => {
                "the datacenter firewall is on, and confirmed".into()
            }
            TrialOutcome::Expired => "the datacenter firewall is off again".into(),
            TrialOutcome::OffWithoutTrial => "the datacenter firewall is not on trial".into(),
            TrialOutcome::Confirmed => "the datacenter firewall stays on".into(),
            TrialOutcome::OnTrial { deadline } => format!(
                "the datacenter firewall is on; {}",
                how_to_confirm(deadline)
            ),
            TrialOutcome::NotConfirmed { deadline } => {
                format!("not confirmed; {}", how_to_confirm(deadline))
            }
            TrialOutcome::OnWithoutTrial { in_cluster: false } => {
                "the datacenter firewall is on, and not on trial".into()
            }
            TrialOutcome::OnWithoutTrial { in_cluster: true } => {
                "the datacenter firewall is on, and not on trial on this node; \
                 if you began a trial on another node, confirm it there"
                    .into()
            }
        }
    }
}

impl From<TrialOutcome> for TrialResult {
    fn from(outcome: TrialOutcome) -> Self {
        Self { outcome }
    }
}

fn how_to_confirm(deadline: i64) -> String {
    let left = (deadline - clock::now()).max(0);
    format!(
        "it will be disabled again in {left} s, unless you open a NEW connection and run: agentguard datacenter confirm"
    )
}

/// Enables the datacenter firewall on trial. It is disabled again unless confirmed within
/// `seconds`.
pub fn enable(steps: &mut Steps, seconds: u64) -> Result<TrialResult> {
    let node = gather::node()?;
    require_quorum()?;
    let lock = trial_record::lock()?;
    if let Some(trial) = trial_record::trial()? {
        bail!(
            "the datacenter firewall is on trial already; {}",
            how_to_confirm(trial.deadline)
        );
    }
    let was = edit::enable_value(&files::read(CLUSTER_FW)?.unwrap_or_default());
    if was == Some(1) {
        return Ok(TrialOutcome::AlreadyOn.into());
    }
    steps.findings.extend(assess(&node)?);
    if steps.findings.iter().any(Finding::refuses) {
        return Ok(TrialOutcome::Refused.into());
    }
    ensure!(
        systemd::is_enabled(REVERT_UNIT),
        "nothing would disable the firewall again after a reboot; first run: systemctl enable {REVERT_UNIT}"
    );
    ensure!(
        !trial_record::running_daemons().is_empty(),
        "no firewall daemon runs here, so the rules cannot be tested; first run: systemctl start pve-firewall"
    );

    let deadline = clock::now().saturating_add_unsigned(seconds);
    let trial = Trial {
        deadline,
        seconds,
        was: was.map(|_| 0),
        active: None,
        stopped: Vec::new(),
    };
    steps.run(
        format!("have {REVERT_UNIT} disable the firewall after {seconds} s"),
        || {
            trial_record::save(&trial)?;
            systemd::systemctl(&["restart", REVERT_UNIT])
                .inspect_err(|_| drop(trial_record::remove()))
        },
    )?;
    steps.run(format!("set enable: 1 in {CLUSTER_FW}"), || {
        set_enable_option(Some(1))
    })?;
    drop(lock);
    steps.try_run(
        "wait for Proxmox to load the rules",
        "see `pve-firewall status`",
        await_rules,
    );
    if !steps.dry_run && trial_record::trial()?.is_none() {
        if gather::firewall(&node)?.enabled() {
            return Ok(TrialOutcome::ConfirmedMeanwhile.into());
        }
        let finding = Finding::refuse(Id::NoTrial, "the trial ended before it could be confirmed");
        steps
            .findings
            .push(finding.fix("see `pve-firewall status`, or use a longer --timeout"));
        return Ok(TrialOutcome::Expired.into());
    }
    Ok(TrialOutcome::OnTrial { deadline }.into())
}

/// Waits until Proxmox has loaded the rules or the trial has ended.
fn await_rules() -> Result<()> {
    let is_settled = || {
        Ok(trial_record::trial()?
            .is_none_or(|trial| trial.active.is_some())
            .then_some(()))
    };
    files::poll(APPLY_TIMEOUT, is_settled)?
        .context("the rules are not loaded, so you cannot confirm yet")
}

/// Ends the trial and keeps the firewall enabled, if the caller's connection proves that the node
/// is still reachable.
pub fn confirm(steps: &mut Steps) -> Result<TrialResult> {
    let node = gather::node()?;
    let _lock = trial_record::lock()?;
    let Some(trial) = trial_record::trial()? else {
        if gather::firewall(&node)?.enabled() {
            return Ok(TrialOutcome::OnWithoutTrial {
                in_cluster: peers::members()?.len() > 1,
            }
            .into());
        }
        let finding = Finding::refuse(
            Id::NoTrial,
            "the datacenter firewall is off; if it was on trial, the time ran out",
        );
        steps
            .findings
            .push(finding.fix(command!["agentguard", "datacenter", "enable"]));
        return Ok(TrialOutcome::OffWithoutTrial.into());
    };
    let active = trial
        .active
        .as_ref()
        .filter(|active| active.boot == trial_record::boot_id());
    let objection = match (active, TcpSockets::read().shell_origin()) {
        _ if !trial.stopped.is_empty() => Some("the trial has ended"),
        (None, _) => Some("Proxmox has not loaded the rules yet"),
        (_, None) => Some("this shell has no network connection, as on the console or in tmux"),
        (Some(active), Some(ShellOrigin::Direct(from) | ShellOrigin::WebShell(from)))
            if active.connections.contains(&from) =>
        {
            Some(
                "this connection is older than the rules, and they do not block established connections",
            )
        }
        (_, Some(ShellOrigin::Direct(from))) if node.environment.is_in_cluster(from.ip()) => {
            Some("this connection comes from the cluster itself, which the rules always allow")
        }
        _ => None,
    };
    if let Some(objection) = objection {
        let finding = Finding::refuse(
            Id::Unproven,
            "this session does not prove that you can still connect",
        )
        .because(objection);
        steps.findings.push(finding.fix(Fix::run(
            "from your own machine",
            command![
                "ssh",
                format!("root@{}", node.name),
                "agentguard",
                "datacenter",
                "confirm"
            ],
        )));
        return Ok(TrialOutcome::NotConfirmed {
            deadline: trial.deadline,
        }
        .into());
    }
    steps.run("cancel the automatic switch-off", trial_record::remove)?;
    Ok(TrialOutcome::Confirmed.into())
}

fn revert(mut trial: Trial) -> Result<()> {
    if let Err(error) = set_enable_option(trial.was) {
        // The new rules may have caused the loss of quorum, so stop the firewall daemons. systemd
        // restarts the unit until the file can be written.
        let daemons = trial_record::running_daemons();
        trial.stopped.extend(daemons.iter().cloned());
        trial_record::save(&trial)?;
        return trial_record::control_daemons("stop", &daemons).and(Err(error));
    }
    trial_record::control_daemons("start", &trial.stopped)?;
    trial_record::remove()?;
    let text = "nobody confirmed the datacenter firewall in time, so it is off again";
    syslog::write(Severity::Warn, [text.into()]);
    mail::enqueue("datacenter", text);
    Ok(())
}

/// The main loop of the revert unit. Reverts the trial at its deadline, and returns once the trial
/// has ended.
pub fn monitor_trial(immediately: bool) -> Result<()> {
    let started = Instant::now();
    loop {
        let lock = trial_record::lock()?;
        let Some(trial) = trial_record::trial()? else {
            return Ok(());
        };
        // Check the elapsed time too, because the system clock may be set back.
        if immediately
            || clock::now() >= trial.deadline
            || started.elapsed().as_secs() >= trial.seconds
        {
            return revert(trial);
        }
        let is_unrecorded = trial
            .active
            .as_ref()
            .is_none_or(|active| active.boot != trial_record::boot_id());

        if is_unrecorded && trial_record::is_applied() {
            let connections = TcpSockets::read()
                .established()
                .map(|socket| socket.remote)
                .collect();
            trial_record::save(&Trial {
                active: Some(TrialActivation {
                    boot: trial_record::boot_id(),
                    connections,
                }),
                ..trial
            })?;
        }
        drop(lock);
        std::thread::sleep(Duration::from_millis(500));
    }
}
