//! Stores the state of a datacenter firewall trial, and controls Proxmox's firewall daemons.

use std::fs;
use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use agentguard_guard::node::host::systemd;
use agentguard_guard::state::{DamagedFile, Location, Lock, LockGuard};
use agentguard_sys::run;

/// The unit that disables the firewall again when the trial expires. It runs whenever a record
/// exists, including at boot.
pub const REVERT_UNIT: &str = "agentguard-revert.service";

const DAEMONS: [&str; 2] = ["pve-firewall.service", "proxmox-firewall.service"];

/// The record of a trial, during which the datacenter firewall is enabled until confirmed or
/// reverted.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Trial {
    /// The expiry time, in seconds since the epoch.
    pub deadline: i64,
    pub seconds: u64,
    /// The `enable` option before the trial.
    pub was: Option<u64>,
    /// Set once the rules are in the kernel.
    pub active: Option<TrialActivation>,
    /// The daemons that were stopped because `cluster.fw` could not be written.
    #[serde(default)]
    pub stopped: Vec<String>,
}

/// The state of the node when the trial's rules were loaded.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TrialActivation {
    pub boot: String,
    /// The remote ends of the connections that were already open. The rules do not affect these, so
    /// they do not prove that access still works.
    pub connections: Vec<SocketAddr>,
}

pub fn boot_id() -> String {
    fs::read_to_string("/proc/sys/kernel/random/boot_id")
        .unwrap_or_default()
        .trim()
        .into()
}

/// Takes the lock that serializes confirming and reverting a trial.
pub fn lock() -> Result<LockGuard> {
    let lock = Lock::Trial.take(Duration::from_secs(90))?;
    lock.context("another agentguard process is still switching the datacenter firewall; try again")
}

/// Returns the current trial, if any. A damaged record is treated as an expired trial.
pub fn trial() -> Result<Option<Trial>> {
    let expired = Trial {
        deadline: 0,
        seconds: 0,
        was: Some(0),
        active: None,
        stopped: Vec::new(),
    };
    match Location::Trial.read() {
        Err(error) if error.is::<DamagedFile>() => Ok(Some(expired)),
        result => result,
    }
}

pub fn save(trial: &Trial) -> Result<()> {
    let directory = Location::PersistentDir.create_dir()?;
    Location::Trial.write(trial)?;
    // The record must survive a power failure, because the firewall's `enable` option will.
    Ok(fs::File::open(directory)?.sync_all()?)
}

pub fn remove() -> Result<()> {
    Location::Trial.remove()
}

/// Returns true if a firewall daemon has loaded the rules.
///
/// `pve-firewall status` alone is not enough. It can report pending changes indefinitely, both when
/// the rules are active and when they cannot be loaded.
pub fn is_applied() -> bool {
    let output = |program: &str, arguments: &[&str]| {
        run::check_output(
            run::system(program).args(arguments),
            "",
            Duration::from_secs(20),
        )
        .unwrap_or_default()
    };
    let has_line = |program, arguments, line| {
        output(program, arguments)
            .lines()
            .any(|actual| actual == line)
    };
    let is_hooked = |program| has_line(program, &["-t", "filter"], "-A INPUT -j PVEFW-INPUT");
    // proxmox-firewall first loads a skeleton that accepts everything. This chain is filled only
    // with the real rules.
    output(
        "nft",
        &["list", "chain", "inet", "proxmox-firewall", "cluster-in"],
    )
    .contains("\n\t\t")
        || ["iptables-save", "ip6tables-save"]
            .into_iter()
            .all(is_hooked)
        || has_line("pve-firewall", &["status"], "Status: enabled/running")
}

/// Returns the firewall daemons that are running. Each removes its rules from the kernel when it is
/// stopped.
pub fn running_daemons() -> Vec<String> {
    DAEMONS
        .into_iter()
        .filter(|unit| systemd::is_active(unit))
        .map(String::from)
        .collect()
}

/// Runs `systemctl VERB` on each of the units that is a Proxmox firewall daemon.
pub fn control_daemons(verb: &str, units: &[String]) -> Result<()> {
    let mut known = units.iter().filter(|unit| DAEMONS.contains(&unit.as_str()));
    known.try_for_each(|unit| systemd::systemctl(&[verb, unit]).map(drop))
}
