//! The datacenter firewall's switch on trial: the record of the trial, and the daemons that obey the switch.

use std::fs;
use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use agentguard_guard::node::host::systemd;
use agentguard_guard::node::paths::{LIB, RUN};
use agentguard_sys::files::{self, Lock, private_dir};
use agentguard_sys::run;

/// Runs while there is a record, at boot too, and switches the firewall off again when its time is up.
pub const REVERT_UNIT: &str = "agentguard-revert.service";
const RECORD: &str = "/var/lib/agentguard/trial.json";
const DAEMONS: [&str; 2] = ["pve-firewall.service", "proxmox-firewall.service"];

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Trial {
    /// Seconds since the epoch.
    pub deadline: i64,
    pub seconds: u64,
    /// The `enable` option before the trial.
    pub was: Option<u64>,
    /// Set once the rules are in the kernel.
    pub active: Option<Active>,
    /// The daemons that were stopped because `cluster.fw` could not be written.
    #[serde(default)]
    pub stopped: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Active {
    pub boot: String,
    /// The far ends of the connections that were open by then. They prove nothing, since the rules let them be.
    pub connections: Vec<SocketAddr>,
}

pub fn boot_id() -> String {
    fs::read_to_string("/proc/sys/kernel/random/boot_id")
        .unwrap_or_default()
        .trim()
        .into()
}

/// Decides between a confirmation and the revert.
pub fn lock() -> Result<Lock> {
    let lock = Lock::take(
        &private_dir(RUN)?.join("trial.lock"),
        Duration::from_secs(90),
    )?;
    lock.context("another agentguard is still switching the datacenter firewall; try again")
}

/// A damaged record is a trial whose time is up.
pub fn trial() -> Result<Option<Trial>> {
    let expired = Trial {
        deadline: 0,
        seconds: 0,
        was: Some(0),
        active: None,
        stopped: Vec::new(),
    };
    Ok(files::read(RECORD)?.map(|bytes| serde_json::from_slice(&bytes).unwrap_or(expired)))
}

pub fn save(trial: &Trial) -> Result<()> {
    let directory = private_dir(LIB)?;
    files::replace(RECORD, &serde_json::to_vec(trial)?)?;
    // It has to be there after a power cut, as the switch will be.
    Ok(fs::File::open(directory)?.sync_all()?)
}

pub fn forget() -> Result<()> {
    files::remove(RECORD)
}

/// Whether a daemon has loaded the rules. `pve-firewall status` alone would not do: it may see changes to make
/// for ever, both with the rules in force and when they cannot be loaded.
pub fn is_applied() -> bool {
    let output = |program: &str, arguments: &[&str]| {
        run::succeed(
            run::system(program).args(arguments),
            "",
            Duration::from_secs(20),
        )
        .unwrap_or_default()
    };
    let says = |program, arguments, line| output(program, arguments).lines().any(|own| own == line);
    let is_hooked = |program| says(program, &["-t", "filter"], "-A INPUT -j PVEFW-INPUT");
    // proxmox-firewall first loads a skeleton that accepts all. This chain gets the policy with the real rules.
    output(
        "nft",
        &["list", "chain", "inet", "proxmox-firewall", "cluster-in"],
    )
    .contains("\n\t\t")
        || ["iptables-save", "ip6tables-save"]
            .into_iter()
            .all(is_hooked)
        || says("pve-firewall", &["status"], "Status: enabled/running")
}

/// Those that run. Each takes its rules out of the kernel when it is stopped.
pub fn daemons() -> Vec<String> {
    DAEMONS
        .into_iter()
        .filter(|unit| systemd::is_active(unit))
        .map(String::from)
        .collect()
}

/// Starts or stops those of the units that are Proxmox's firewall daemons.
pub fn order(verb: &str, units: &[String]) -> Result<()> {
    let mut known = units.iter().filter(|unit| DAEMONS.contains(&unit.as_str()));
    known.try_for_each(|unit| systemd::systemctl(&[verb, unit]).map(drop))
}
