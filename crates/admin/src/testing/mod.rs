//! A node in memory, against which tests run the commands.
#![allow(
    clippy::unwrap_used,
    clippy::panic,
    reason = "only tests use this module"
)]

mod lock;
mod pct;
mod platform;

use std::cell::{RefCell, RefMut};
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use anyhow::{Result, ensure};
use serde::Serialize;

use agentguard_plan::model::finding::Id;
use agentguard_plan::testing::facts::container;
pub use agentguard_plan::testing::facts::{GUARDED, OWN_MARK};
pub use agentguard_plan::testing::samples::{id, vmid};
use agentguard_pve::container::Config;
use agentguard_pve::ha::HaResource;
use agentguard_pve::id::Vmid;

use crate::change::steps::{Operator, Steps};

/// A policy section that belongs to the container of [`FakeNode::guarded`].
pub const OWN_SECTION: &str = "[container.101]\nid = '101-000000000001'\negress = 'none'\n";

/// Everything that the node stores. Tests change it to arrange a situation.
#[derive(Default)]
pub struct FakeState {
    pub configs: BTreeMap<Vmid, Config>,
    pub firewalls: BTreeMap<Vmid, Vec<u8>>,
    pub policy: String,
    pub running: BTreeSet<Vmid>,
    pub quarantine_flags: BTreeSet<Vmid>,
    pub ha: BTreeMap<Vmid, HaResource>,
    /// The snapshots of the only ZFS volume, oldest first.
    pub zfs_snapshots: Vec<String>,
    /// The serialized records of copies, whose type belongs to the sandbox crate.
    pub copy_records: BTreeMap<Vmid, serde_json::Value>,
    pub lacks_quorum: bool,
    pub is_replicating: bool,
    /// Whether the state of the firewall layers is unreadable.
    pub hides_network: bool,
    /// Whether the operator answers no.
    pub declines: bool,
    /// A change that someone else makes while the operator is being asked.
    pub during_confirmation: Option<fn(&mut FakeState)>,
    /// A change that someone else makes just before a container's lock is granted.
    pub before_lock: Option<fn(&mut FakeState)>,
    /// A change that someone else makes just before `pct clone` runs.
    pub before_clone: Option<fn(&mut FakeState)>,
    pub lacks_space: bool,
    pub questions: Vec<String>,
    pub journal: Vec<String>,
    calls: Vec<String>,
    failing: Vec<String>,
    locked: BTreeSet<Vmid>,
}

impl FakeState {
    /// Sets a key in the config of CT 101.
    pub fn set(&mut self, key: &str, value: &str) {
        self.configs
            .get_mut(&vmid())
            .unwrap()
            .current
            .set(key, Some(value));
    }
}

/// A node that records every call that would change a real one, and applies its obvious effect.
#[derive(Clone, Default)]
pub struct FakeNode(Rc<RefCell<FakeState>>);

impl FakeNode {
    /// Returns a node with a stopped CT 101 that has this config and no mark.
    pub fn with_config(config: &str) -> Self {
        let node = Self::default();
        node.add(vmid(), config);
        node
    }

    /// Returns a node with a stopped, guarded CT 101. `extra` is appended to its config.
    pub fn guarded(extra: &str) -> Self {
        let node = Self::with_config(&format!("{GUARDED}{extra}"));
        let firewall = container("", OWN_MARK).firewall.unwrap();
        node.state().firewalls.insert(vmid(), firewall);
        node
    }

    pub fn add(&self, vmid: Vmid, config: &str) {
        self.state()
            .configs
            .insert(vmid, Config::parse(config.as_bytes()));
    }

    pub fn state(&self) -> RefMut<'_, FakeState> {
        self.0.borrow_mut()
    }

    pub fn steps(&self) -> Steps<'_, Self> {
        Steps::new(self, false, self)
    }

    pub fn dry_run(&self) -> Steps<'_, Self> {
        Steps::new(self, true, self)
    }

    /// Makes every call that starts with `prefix` fail without an effect.
    pub fn fail(&self, prefix: &str) {
        self.state().failing.push(prefix.into());
    }

    /// Records a call, and fails if the test has asked for that.
    pub fn call(&self, call: impl Into<String>) -> Result<()> {
        let call = call.into();
        let mut state = self.state();
        let fails = state.failing.iter().any(|prefix| call.starts_with(prefix));
        state.calls.push(call);
        ensure!(!fails, "injected failure");
        Ok(())
    }

    /// Returns the calls so far, including those that failed.
    pub fn calls(&self) -> Vec<String> {
        self.state().calls.clone()
    }

    /// Asserts that a command failed with a message that contains `reason`, and changed nothing.
    #[track_caller]
    pub fn assert_refused<T>(&self, outcome: Result<T>, reason: &str) {
        let message = error(outcome);
        assert!(message.contains(reason), "{message}");
        self.assert_unchanged();
    }

    #[track_caller]
    pub fn assert_unchanged(&self) {
        assert_eq!(self.calls(), [""; 0]);
        assert_eq!(self.state().journal, [""; 0]);
    }
}

impl Operator for FakeNode {
    fn show_progress(&self, _: &str) {}

    fn show_done(&self, _: &str) {}

    fn confirm(&self, question: &str) -> Result<()> {
        let mut state = self.state();
        state.questions.push(question.into());
        if let Some(change) = state.during_confirmation.take() {
            change(&mut state);
        }
        ensure!(!state.declines, "declined");
        Ok(())
    }
}

/// Returns the message of a command that must have failed.
#[track_caller]
pub fn error<T>(outcome: Result<T>) -> String {
    format!("{:#}", outcome.map(drop).unwrap_err())
}

pub fn json(result: &impl Serialize) -> String {
    serde_json::to_string(result).unwrap()
}

pub fn finding_ids(steps: &Steps<FakeNode>) -> Vec<Id> {
    steps.findings.iter().map(|finding| finding.id).collect()
}
