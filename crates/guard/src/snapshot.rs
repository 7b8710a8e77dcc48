//! Takes the snapshot that precedes a start.

use agentguard_plan::judge::snapshots::{BASE, BASE_DESCRIPTION, description, skipped_finding};
use agentguard_plan::model::event::EventKind;
use agentguard_plan::model::finding::{Finding, Id};
use agentguard_plan::model::text::join;
use agentguard_pve::id::Vmid;

use crate::free_space::reclaim_space;
use crate::node::log::{journal, mail};
use crate::node::proxmox::snapshots::{self, SnapshotFailure};
use crate::permit::{Facts, Permit};

fn deletion_warning(error: &str) -> Finding {
    Finding::warn(Id::Prune, format!("could not delete {error}")).fix("the next start tries again")
}

fn storage_fix(vmid: Vmid, name: &str, reason: &str) -> String {
    // The storage tools report a name conflict only in their error text.
    if reason.contains("already exists") {
        format!(
            "the storage has a snapshot {name} that the config lacks; remove it there, as with `zfs destroy`"
        )
    } else {
        format!("check the storage with `pvesm status` and `pct snapshot {vmid} test`")
    }
}

/// Takes the planned snapshot and prunes old ones. If any returned finding is a refusal, the
/// container must not start.
pub fn take(permit: &Permit, facts: &Facts) -> Vec<Finding> {
    let vmid = facts.container().vmid;
    let config = &facts.container().config;
    let plan = permit.approved().snapshots();
    let Some(name) = &plan.take else {
        return Vec::new();
    };
    let mode = permit.identity().policy.snapshots;
    let mut findings = Vec::new();

    let mut deleted = Vec::new();
    let shortage = reclaim_space(config, &facts.node().storages, &plan.prune, |old| {
        let outcome = snapshots::delete(vmid, old);
        match &outcome {
            Ok(()) => deleted.push(old.to_owned()),
            Err(error) => findings.push(deletion_warning(&format!("{old}: {error:#}"))),
        }
        Ok(outcome.is_ok())
    });
    if !deleted.is_empty() {
        let message = format!("deleted {} to free space on the storage", join(&deleted));
        journal::record(vmid, EventKind::Snapshot, &message);
        findings.push(Finding::note(Id::RoomMade, message));
    }
    let skip_reason = match shortage {
        Ok(None) => None,
        Ok(Some(shortage)) => Some((shortage.reason(), shortage.fix(vmid))),
        Err(error) => Some((
            format!("{error:#}"),
            "check the storage with `pvesm status`".into(),
        )),
    };
    if let Some((reason, fix)) = skip_reason {
        // Send mail, because a warning in the task log is easily missed, especially when the node
        // boots.
        let text =
            format!("no snapshot was taken for this start: {reason}; see `agentguard doctor`");
        mail::alert(
            &format!("ct{vmid}-storage"),
            &[vmid],
            EventKind::Snapshot,
            &text,
        );
        findings.push(skipped_finding(vmid, config, mode, &reason, fix, true));
        return findings;
    }

    let text = if name == BASE {
        BASE_DESCRIPTION
    } else {
        "before a start"
    };
    let expired: Vec<_> = plan
        .prune
        .iter()
        .filter(|old| !deleted.contains(old))
        .cloned()
        .collect();
    let outcome = snapshots::take(
        vmid,
        name,
        &description(text, permit.approved().id()),
        &expired,
    );
    findings.push(match outcome.failure {
        Some(SnapshotFailure {
            reason,
            is_temporary,
        }) => skipped_finding(
            vmid,
            config,
            mode,
            &reason,
            storage_fix(vmid, name, &reason),
            is_temporary,
        ),
        None if outcome.pruned.is_empty() => {
            Finding::note(Id::SnapshotTaken, format!("took snapshot {name}"))
        }
        None => {
            let message = format!(
                "took snapshot {name}, and deleted {}",
                join(&outcome.pruned)
            );
            Finding::note(Id::SnapshotTaken, message)
        }
    });
    findings.extend(
        outcome
            .prune_errors
            .iter()
            .map(|error| deletion_warning(error)),
    );
    findings
}
