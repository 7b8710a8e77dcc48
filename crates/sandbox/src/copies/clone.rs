//! The `clone` command. Chooses the state to copy and the method (linked or full).

use std::collections::BTreeSet;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::Serialize;

use agentguard_admin::change::lock::require_changeable;
use agentguard_admin::change::steps::Steps;
use agentguard_admin::change::summary::Summary;
use agentguard_plan::command;
use agentguard_plan::judge::assess::{Assessment, invalidates_plan};
use agentguard_plan::judge::facts::{Container, Node};
use agentguard_plan::judge::snapshots::{BASE, is_complete};
use agentguard_plan::model::event::refusal_reasons;
use agentguard_plan::model::finding::{Finding, Id};
use agentguard_pve::id::Vmid;

use super::make::{CopyOptions, CopyOrigin, CopyOutcome, CopyPurpose, make};
use super::method::{CloneMethod, changed_since, method, settings, static_addresses};
use super::platform::CopyPlatform;
use super::remove::{base_of, remove_old_templates};
use super::store::CopyClaim;
use crate::hostname;

/// Returns the state to copy: the template itself, or else the container's base snapshot.
fn origin_of(source: &Container) -> Result<CopyOrigin> {
    let vmid = source.vmid;
    if source.is_template() {
        return Ok(CopyOrigin {
            vmid,
            snapshot: None,
            state: source.config.current.clone(),
        });
    }
    let Some(base) = source
        .config
        .snapshots
        .get(BASE)
        .filter(|base| is_complete(base))
    else {
        bail!(
            "CT {vmid} has no base snapshot to copy; to take one: agentguard snapshot {vmid} --base"
        );
    };
    Ok(CopyOrigin {
        vmid,
        snapshot: Some(BASE.into()),
        state: base.clone(),
    })
}

/// Fails early if the copy could not be created or would be refused at start.
fn require_copyable(
    platform: &impl CopyPlatform,
    node: &Node,
    source: &Container,
    origin: &CopyOrigin,
    options: &CopyOptions,
) -> Result<()> {
    let vmid = source.vmid;
    require_changeable(platform, source)?;
    if let Some(name) = &options.hostname {
        hostname::require_unused(platform, name)?;
    }
    ensure!(
        !source.is_quarantined,
        "CT {vmid} is quarantined; first run: agentguard release {vmid}"
    );
    let mut findings = Assessment::of_network(node, source, &origin.state).findings;
    findings.retain(invalidates_plan);
    ensure!(
        findings.is_empty(),
        "a copy would not start: {}; see `agentguard check {vmid}`",
        refusal_reasons(&findings)
    );
    settings(&origin.state, |_| None, options.addresses, &BTreeSet::new())
        .map(drop)
        .map_err(|problem| anyhow!(problem))
}

/// Returns the template for the source's current base, creating it if necessary. Returns `None` in
/// a dry run if the template does not exist yet.
fn template_for(
    steps: &mut Steps<impl CopyPlatform>,
    node: &Node,
    source: &Container,
    base: &CopyOrigin,
) -> Result<Option<CopyOrigin>> {
    let platform = steps.platform;
    let wanted = base_of(source);
    let as_origin = |vmid| {
        anyhow::Ok(CopyOrigin {
            vmid,
            snapshot: None,
            state: platform.config(vmid)?.current,
        })
    };
    for record in platform
        .copy_records()
        .iter()
        .filter(|it| it.source == source.vmid && it.template_of == Some(wanted))
    {
        if let Ok(template) = as_origin(record.vmid)
            && record.matches_config(&template.state)
        {
            return Ok(Some(template));
        }
    }
    remove_old_templates(steps)?;
    platform.require_space_for_full(node, &base.state)?;
    let options = CopyOptions {
        purpose: CopyPurpose::Template,
        ..CopyOptions::default()
    };
    let Some(mut copy) = make(steps, source, base, true, &options)?.copy else {
        return Ok(None);
    };
    let vmid = copy.claim.vmid();
    let convert = || {
        copy.claim.pct("template", &[])?;
        copy.record.template_of = Some(wanted);
        copy.claim.save(&copy.record)
    };
    match steps.run_bare(
        format!("make CT {vmid} the template for linked copies"),
        convert,
    ) {
        Ok(_) => as_origin(vmid).map(Some),
        Err(error) => Err(copy.abort(steps, &error)),
    }
}

/// Creates a stopped copy of the container's base.
pub fn create_copy<P: CopyPlatform>(
    steps: &mut Steps<P>,
    vmid: Vmid,
    options: &CopyOptions,
) -> Result<CopyOutcome<P>> {
    let platform = steps.platform;
    platform.guarded_container(vmid)?;
    // `pct clone` locks its source and fails if the source is already locked, so clones are
    // serialized.
    let _lock = platform.lock_source(vmid)?;
    let node = platform.node()?;
    let source = platform.guarded_container(vmid)?;
    let base = origin_of(&source)?;
    require_copyable(platform, &node, &source, &base, options)?;
    if options.addresses.is_none() && static_addresses(&base.state).next().is_some() {
        let message = format!(
            "CT {vmid} has a static address, so the copy uses DHCP; --ip gives it one of its own"
        );
        steps.findings.push(Finding::note(Id::CopyAddress, message));
    }
    if let Some(key) = changed_since(&base.state, &source.config.current) {
        let message = format!(
            "CT {vmid} has a different `{key}` than its base; the copy uses the value from the base"
        );
        let fix = command!["agentguard", "snapshot", vmid, "--base"];
        steps
            .findings
            .push(Finding::warn(Id::OldBase, message).key(key).fix(fix));
    }
    let method = method(&base.state, &node.storages);
    if method != CloneMethod::Full {
        platform.require_space_for_linked(&node, &base.state)?;
    }
    match method {
        CloneMethod::Linked => make(steps, &source, &base, false, options),
        CloneMethod::ThroughTemplate => {
            let template = template_for(steps, &node, &source, &base)?;
            make(steps, &source, &template.unwrap_or(base), false, options)
        }
        CloneMethod::Full => {
            platform.require_space_for_full(&node, &base.state)?;
            let message =
                "its storage cannot link a copy to a snapshot, so all of its data is copied";
            steps.findings.push(Finding::note(Id::FullCopy, message));
            make(steps, &source, &base, true, options)
        }
    }
}

/// The result of `clone`.
#[derive(Serialize)]
pub struct CloneResult {
    pub vmid: Vmid,
    pub linked: bool,
    /// `None` in a dry run.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hostname: Option<String>,
    #[serde(skip)]
    pub source: Vmid,
    #[serde(skip)]
    pub is_from_template: bool,
}

impl Summary for CloneResult {
    fn summary(&self) -> String {
        let Self { vmid, source, .. } = self;
        let Some(hostname) = &self.hostname else {
            return format!("CT {source} can be copied");
        };
        let what = if self.is_from_template {
            "the template"
        } else {
            "the base of"
        };
        format!(
            "CT {vmid} ({hostname}) is a guarded copy of {what} CT {source}; to start it: pct start {vmid}"
        )
    }
}

/// Creates a permanent guarded copy of `source`.
pub fn clone(
    steps: &mut Steps<impl CopyPlatform>,
    source: Vmid,
    options: &CopyOptions,
) -> Result<CloneResult> {
    let platform = steps.platform;
    let CopyOutcome {
        vmid,
        is_linked,
        copy,
    } = create_copy(steps, source, options)?;
    let planned = CloneResult {
        vmid,
        linked: is_linked,
        hostname: None,
        source,
        is_from_template: false,
    };
    let Some(copy) = copy else {
        return Ok(planned);
    };
    copy.claim.delete_record()?;
    let config = platform.config(vmid)?;
    let hostname = config
        .current
        .get("hostname")
        .context("the copy has no hostname")?;
    Ok(CloneResult {
        hostname: Some(hostname.into()),
        is_from_template: platform.container(source)?.is_template(),
        ..planned
    })
}
