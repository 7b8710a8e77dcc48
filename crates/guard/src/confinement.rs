//! Ensures that a running container is confined before a command is started in it.

use anyhow::{Context, Result, bail, ensure};

use agentguard_plan::judge::assess::invalidates_plan;
use agentguard_plan::judge::facts::Container;
use agentguard_plan::judge::{isolation, process};
use agentguard_plan::model::event::refusal_reasons;
use agentguard_plan::model::facts::InitProcess;
use agentguard_plan::model::finding::{Finding, Id};
use agentguard_plan::policy::Waiver;
use agentguard_pve::id::Vmid;

use crate::node::container::lxc::Init;
use crate::node::container::veths;
use crate::node::filter::inspect;
use crate::node::filter::records::{self, RulesetLock};
use crate::node::netlink::nftables::Nftables;
use crate::permit::{Facts, LockedContainer};
use crate::{apply, gather};

/// Returns whether the container's recorded rules are loaded in the kernel and cover all of its
/// NICs.
fn has_rules(vmid: Vmid) -> Result<bool> {
    let _ruleset = RulesetLock::take()?;
    let Some(record) = records::running(vmid) else {
        return Ok(false);
    };
    Ok(record.veths == veths::indexes(&veths::of(vmid)?)
        && inspect::is_active(&mut Nftables::open()?, &record)?)
}

/// Returns the waivers for a running container. If the policy is broken, the admin's waivers are
/// unknown, so every setting that can be waived counts as waived while the last good rules are
/// active.
fn waivers(container: &Container, listed: Vec<Waiver>, policy_faults: &[Finding]) -> Vec<Waiver> {
    let is_broken = policy_faults
        .iter()
        .any(|fault| matches!(fault.id, Id::Policy | Id::PolicyTruncated));
    if !is_broken || container.active_rules.is_none() {
        return listed;
    }
    let entries = container.config.current.entries();
    entries
        .map(|entry| Waiver {
            key: entry.key.clone(),
            value: entry.value.clone(),
        })
        .collect()
}

/// Returns the isolation findings that no firewall rule can compensate for.
///
/// A container that received the hookscript while running has not passed the start checks, and a
/// device or a mount point can be added at any time.
fn isolation_violations(
    facts: &Facts,
    init: Init,
    policy_faults: &[Finding],
) -> Result<Vec<Finding>> {
    let container = facts.container();
    let waivers = waivers(
        facts.container(),
        facts.identity().policy.waive,
        policy_faults,
    );
    let mut findings = isolation::judge(
        facts.node(),
        container.vmid,
        &container.config.current,
        &waivers,
    );
    let process = InitProcess {
        outside: Vec::new(),
        ..init.inspect(container.vmid)?
    };
    findings.extend(process::judge(container.vmid, &process, &waivers));
    findings.retain(Finding::refuses);
    Ok(findings)
}

/// Applies the current plan to a running container, and fails unless the container is then
/// confined.
fn confine(locked: &LockedContainer, init: Init) -> Result<()> {
    let vmid = locked.lock.vmid;
    let facts = Facts::gather(locked)?;
    gather::require_guarded(facts.container())?;
    ensure!(
        !facts.container().is_quarantined,
        "the container is quarantined"
    );
    let (mut findings, permit) = facts.judge_change(&[]);
    findings.retain(invalidates_plan);
    apply::enforce(&permit)?;
    if facts.container().active_rules.is_none() {
        ensure!(
            findings.is_empty(),
            "the container has no last good rules, and {}",
            refusal_reasons(&findings)
        );
        apply::write_firewall(&permit)?;
    }
    let faults = isolation_violations(&facts, init, &findings)?;
    ensure!(
        faults.is_empty(),
        refusal_reasons(&[findings, faults].concat())
    );
    if let Some((_, veth)) = veths::of(vmid)?
        .iter()
        .find(|(_, veth)| process::escapes_filter(veth))
    {
        bail!(
            "{} is not attached to a Linux bridge, so it cannot be filtered",
            veth.name
        );
    }
    ensure!(
        has_rules(vmid)?,
        "the container's kernel rules were changed or removed again right after they were loaded"
    );
    Ok(())
}

/// Loads the container's rules if they are missing or outdated, and calls `start` only if the
/// container is then confined.
///
/// `start` runs under the container's lock, which is released when `start` returns. The guest
/// command may not have begun by then, and the lock does not prevent a ruleset flush, `pct set` or
/// a later `disable`.
pub fn when_confined<T>(vmid: Vmid, start: impl FnOnce(Init) -> Result<T>) -> Result<T> {
    let locked = LockedContainer::take(vmid)?;
    let init = locked
        .init
        .with_context(|| format!("CT {vmid} is not running; first run: pct start {vmid}"))?;
    confine(&locked, init).with_context(|| {
        format!(
            "the command was not started, because CT {vmid} is not confined (see `agentguard check {vmid}`)"
        )
    })?;
    start(init)
}

/// Loads the container's rules if they are missing. Without them, waiting for the container's
/// network may never finish.
pub fn restore_rules(vmid: Vmid) -> Result<()> {
    if has_rules(vmid)? {
        Ok(())
    } else {
        when_confined(vmid, |_| Ok(()))
    }
}

#[cfg(test)]
mod tests {
    use agentguard_plan::judge::approve;
    use agentguard_plan::testing::facts::{GUARDED, OWN_MARK, container, node, running};

    use super::*;

    fn is_refused(config: &str, policy: &str) -> bool {
        let container = Container {
            active_rules: running("").active_rules,
            ..container(&format!("{GUARDED}{config}"), OWN_MARK)
        };
        let node = node(policy);
        let waivers = waivers(
            &container,
            Vec::new(),
            &approve::change(&node, &container, &[]).0,
        );
        isolation::judge(&node, container.vmid, &container.config.current, &waivers)
            .iter()
            .any(Finding::refuses)
    }

    #[test]
    fn a_broken_policy_skips_only_the_checks_that_can_be_waived() {
        for line in ["dev0: /dev/dri/renderD128\n", "mp0: /srv,mp=/srv\n"] {
            assert!(
                is_refused(line, "") && !is_refused(line, "not TOML"),
                "{line}"
            );
        }
        assert!(is_refused("unprivileged: 0\n", "not TOML"));
    }
}
