//! The result of the `set` command.

use std::fmt;

use serde::Serialize;

use agentguard_plan::model::finding::Finding;
use agentguard_plan::model::profile::ProfileName;
use agentguard_plan::model::text::count;
use agentguard_pve::id::Vmid;

use crate::change::steps::Steps;
use crate::change::summary::Summary;

/// The policy section that `set` changes.
#[derive(Clone)]
pub enum SetTarget {
    Container(Vmid),
    /// A profile, or the defaults if `None`.
    Shared(Option<ProfileName>),
}

impl fmt::Display for SetTarget {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Container(vmid) => write!(f, "the policy of CT {vmid}"),
            Self::Shared(Some(name)) => write!(f, "the profile {name}"),
            Self::Shared(None) => f.write_str("the default policy"),
        }
    }
}

/// What `set` did to the policy file.
pub enum SetOutcome {
    Refused(Vmid),
    /// The section of an unguarded or nonexistent container was removed.
    SectionRemoved(Vmid),
    Reset(Vmid),
    Adopted(Vmid),
    Copied {
        vmid: Vmid,
        source: Vmid,
    },
    Changed(SetTarget),
    Unchanged(SetTarget),
    Restored {
        settings: usize,
    },
}

/// Whether an error elsewhere in the policy prevents the change from taking effect.
pub enum SetEffect {
    Unhindered,
    Blocked,
    /// The change would be blocked, but this is a dry run.
    WouldBeBlocked,
}

/// The result of `set`.
#[derive(Serialize)]
pub struct SetResult {
    #[serde(skip)]
    pub outcome: SetOutcome,
    #[serde(skip)]
    pub effect: SetEffect,
}

impl Summary for SetResult {
    fn summary(&self) -> String {
        let text = match &self.outcome {
            SetOutcome::Refused(vmid) => format!("CT {vmid} was not changed"),
            SetOutcome::SectionRemoved(vmid) => format!("the policy has no section for CT {vmid}"),
            SetOutcome::Reset(vmid) => format!("CT {vmid} has the default policy"),
            SetOutcome::Adopted(vmid) => format!("[container.{vmid}] belongs to CT {vmid}"),
            SetOutcome::Copied { vmid, source } => {
                format!("CT {vmid} has the policy of CT {source}")
            }
            SetOutcome::Changed(target) => format!("updated {target}"),
            SetOutcome::Unchanged(target) => format!("{target} already says that"),
            SetOutcome::Restored { settings: 0 } => "the policy has lost no settings".into(),
            SetOutcome::Restored { settings } => format!(
                "restored {} of the policy",
                count(*settings as u64, "setting")
            ),
        };
        match self.effect {
            SetEffect::Unhindered => text,
            SetEffect::Blocked => {
                format!("{text}, but it does not take effect until this is also fixed:")
            }
            SetEffect::WouldBeBlocked => {
                "a dry run; nothing was changed, and this would remain to be fixed:".into()
            }
        }
    }
}

impl SetResult {
    /// Returns a result that is qualified if a finding prevents the change from taking effect.
    pub(super) fn checked<P>(steps: &Steps<P>, outcome: SetOutcome) -> Self {
        let effect = match (steps.findings.iter().any(Finding::refuses), steps.dry_run) {
            (false, _) => SetEffect::Unhindered,
            (true, false) => SetEffect::Blocked,
            (true, true) => SetEffect::WouldBeBlocked,
        };
        Self { outcome, effect }
    }
}

impl From<SetOutcome> for SetResult {
    fn from(outcome: SetOutcome) -> Self {
        Self {
            outcome,
            effect: SetEffect::Unhindered,
        }
    }
}
