//! The `set` and `domains --apply` commands, including their effect on a container's followers.

use anyhow::{Result, bail, ensure};
use serde::Serialize;

use agentguard_admin::change::steps::Steps;
use agentguard_admin::change::summary::Summary;
use agentguard_admin::domains::DomainReview;
use agentguard_admin::set::result::{SetOutcome, SetResult, SetTarget};
use agentguard_admin::set::shared::set_shared;
use agentguard_admin::set::{self, SectionChange};
use agentguard_plan::model::name::DnsName;
use agentguard_plan::model::text::count;

use crate::copies::followers;

/// Changes a section of the policy, and applies the change to the containers that it affects.
pub fn change_section(
    steps: &mut Steps,
    target: &SetTarget,
    change: &SectionChange,
) -> Result<SetResult> {
    match (target, change) {
        (&SetTarget::Container(vmid), _) => {
            followers::change(steps, vmid, |steps| set::set(steps, vmid, change))
        }
        (SetTarget::Shared(profile), SectionChange::Keys(changes)) => {
            set_shared(steps, profile.as_ref(), changes)
        }
        (SetTarget::Shared(_), _) => bail!(
            "--adopt, --reset and --copy-from need a VMID; for `defaults` or a profile use --delete KEY"
        ),
    }
}

/// The result of `domains --apply`.
#[derive(Serialize)]
pub struct DomainsApplied {
    pub learned: Vec<DnsName>,
    #[serde(skip)]
    pub change: SetResult,
}

impl Summary for DomainsApplied {
    fn summary(&self) -> String {
        self.change.summary()
    }
}

/// Adds the learned names to the container's allowlist. Calls `announce` before it asks for
/// confirmation, so that the caller can show the names.
pub fn apply_domains(
    steps: &mut Steps,
    review: &DomainReview,
    announce: impl FnOnce(),
) -> Result<DomainsApplied> {
    let vmid = review.vmid;
    ensure!(review.has_records, review.no_records_message());
    let applied = |change| DomainsApplied {
        learned: review.learned.clone(),
        change,
    };
    if steps.refused_by(review.overflow_finding()) {
        return Ok(applied(SetOutcome::Refused(vmid).into()));
    }
    announce();
    let names = count(review.learned.len() as u64, "new name");
    steps.confirm(&format!("CT {vmid} chose {names}, and can send data to each. Add them to its `domains`, and block every name that its policy does not list?"))?;
    change_section(steps, &SetTarget::Container(vmid), &review.section_change()).map(applied)
}
