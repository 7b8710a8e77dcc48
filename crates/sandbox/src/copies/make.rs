//! Creates one copy with `pct clone`, and gives it the source's policy and a new identity.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};

use agentguard_admin::change::steps::Steps;
use agentguard_admin::platform::LocalNode;
use agentguard_admin::set::{self, SectionChange};
use agentguard_guard::held_lock::HeldLock;
use agentguard_guard::node::proxmox::pct::{option, set_options};
use agentguard_guard::permit::Facts;
use agentguard_guestfs::view::NewCopy;
use agentguard_plan::judge::facts::{Container, Node};
use agentguard_plan::judge::identity::Identity;
use agentguard_plan::model::finding::{Finding, Id};
use agentguard_plan::model::text::join;
use agentguard_plan::policy::KeyChange;
use agentguard_pve::container::{ConfigEntry, ConfigSection};
use agentguard_pve::id::Vmid;
use agentguard_pve::property::{Nic, properties};
use agentguard_sys::random;

use super::address_range::AddressRange;
use super::identity::CopyIdentity;
use super::method::{self, static_addresses};
use super::platform::CopyPlatform;
use super::record::CopyRecord;
use super::remove::remove;
use super::store::CopyClaim;
use crate::new_vmid::{VMID_TRIES, reserve_vmid, was_taken};

/// The container state that `pct clone` copies from.
#[derive(Clone)]
pub struct CopyOrigin {
    pub vmid: Vmid,
    /// The snapshot to copy, or `None` if the origin is a template.
    pub snapshot: Option<String>,
    /// The container's config in that state.
    pub state: ConfigSection,
}

/// What a copy is created for.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum CopyPurpose {
    #[default]
    Sandbox,
    /// The copy of a run, which takes no snapshot when it starts.
    Run,
    Template,
}

/// Options for a new copy. Fields that are `None` are chosen automatically.
#[derive(Clone, Default)]
pub struct CopyOptions {
    pub purpose: CopyPurpose,
    pub vmid: Option<Vmid>,
    pub hostname: Option<String>,
    pub addresses: Option<AddressRange>,
}

/// A newly created copy. Unless the creating command keeps it, that command or else the service
/// removes it.
pub struct ContainerCopy<P: CopyPlatform = LocalNode> {
    pub claim: P::Claim,
    pub record: CopyRecord,
    pub origin: CopyOrigin,
    identity: CopyIdentity,
}

/// A copy that was created, or that a dry run would create.
pub struct CopyOutcome<P: CopyPlatform> {
    pub vmid: Vmid,
    pub is_linked: bool,
    /// `None` in a dry run.
    pub copy: Option<ContainerCopy<P>>,
}

/// Chooses the copy's MAC addresses and saves its record, which reserves them until they are in the
/// copy's config.
fn reserve_identity<P: CopyPlatform>(
    platform: &P,
    node: &Node,
    claim: &P::Claim,
    record: &mut CopyRecord,
) -> Result<CopyIdentity> {
    let _lock = platform.lock_addresses()?;
    // Read the records before the configs: a record is only removed once its container's config has
    // the addresses.
    let reserved = platform
        .copy_records()
        .into_iter()
        .filter_map(|record| record.slot)
        .collect();
    let configs = platform.all_configs()?;
    let sections = configs.iter().flat_map(|(_, config)| {
        [&config.current, &config.pending]
            .into_iter()
            .chain(config.snapshots.values())
    });
    let taken = sections.flat_map(Nic::all_in).map(|nic| nic.mac).collect();
    let seed = format!("{} {}", node.name, platform.machine_id()?);
    let identity =
        CopyIdentity::first_free(&seed, &platform.datacenter_config()?, &reserved, &taken)
            .context("no MAC address is free; check `mac_prefix` in /etc/pve/datacenter.cfg")?;
    record.slot = Some(identity.slot);
    claim.save(record)?;
    Ok(identity)
}

impl<P: CopyPlatform> ContainerCopy<P> {
    /// Writes the copy's policy section, if it needs one.
    fn write_policy(
        &mut self,
        steps: &mut Steps<P>,
        source: Vmid,
        purpose: CopyPurpose,
    ) -> Result<()> {
        let platform = steps.platform;
        let policy = platform.policy();
        let source_section = Identity::of(&platform.container(source)?, &policy).section();
        let mut changes: Vec<_> = source_section
            .filter(|vmid| policy.has_section(*vmid))
            .map(SectionChange::CopyFrom)
            .into_iter()
            .collect();
        if purpose == CopyPurpose::Run {
            changes.push(SectionChange::Keys(vec![KeyChange::Value(
                "snapshots",
                "off".into(),
            )]));
        }
        let locked = platform.lock_container(self.claim.vmid())?;
        for change in changes {
            let facts = Facts::gather(&locked)?;
            let id = Some(facts.judge_id_assignment().identity().id);
            if self.record.id != id {
                self.record.id = id;
                self.claim.save(&self.record)?;
            }
            set::write(steps, &facts, &change)?;
        }
        // A copy without a section has no id yet. Ids are otherwise assigned at start, but a
        // template is never started.
        if purpose == CopyPurpose::Template {
            HeldLock::write_firewall(&Facts::gather(&locked)?.judge_id_assignment())?;
        }
        Ok(())
    }

    fn clone_volumes(
        &mut self,
        platform: &P,
        source: &Container,
        is_full: bool,
        options: &CopyOptions,
    ) -> Result<()> {
        let vmid = self.claim.vmid();
        let (suffix, text) = match options.purpose {
            CopyPurpose::Sandbox => (vmid.to_string(), "A copy of"),
            CopyPurpose::Run => (
                format!("run-{vmid}"),
                "Made by `agentguard run`, as a copy of",
            ),
            CopyPurpose::Template => (
                "base".into(),
                "agentguard links copies to this template. It holds the base of",
            ),
        };
        let hostname = options
            .hostname
            .clone()
            .unwrap_or(method::hostname(&source.config.current, &suffix));
        let arguments = [
            option("full", u8::from(is_full)),
            option("hostname", hostname),
            option(
                "description",
                self.record.notes(&format!("{text} CT {}.", source.vmid)),
            ),
        ];
        let CopyOrigin {
            vmid: from,
            snapshot,
            state,
        } = &self.origin;
        // Proxmox assigns the addresses in the alphabetical order of the keys.
        let mut nics: Vec<_> = state
            .numbered("net")
            .filter_map(|entry| Some((entry, Nic::parse(entry).ok()?)))
            .collect();
        nics.sort_by_key(|(entry, _)| &entry.key);
        let macs: Vec<_> = nics
            .iter()
            .filter_map(|(_, nic)| self.identity.mac(nic.index))
            .collect();
        let name_of = |entry: &ConfigEntry| {
            Some(
                properties(&entry.value, None)
                    .ok()?
                    .get("name")?
                    .to_string(),
            )
        };
        let interfaces = nics
            .iter()
            .filter_map(|(entry, nic)| Some((name_of(entry)?, self.identity.mac(nic.index)?)));

        let new = NewCopy {
            source: *from,
            snapshot: snapshot.as_deref(),
            vmid,
            macs: &macs,
            options: &arguments,
        };
        self.record.removed_logins =
            platform.clone_container(&self.claim, &new, state, interfaces)?;
        // Use the source's current firewall file, because a template's file dates from when it was
        // created.
        platform.replace_firewall_file(vmid, source.firewall.as_deref())?;
        // Clear any quarantine flag left by an earlier container that had this VMID and no id.
        platform.clear_quarantine_flag(vmid, &[])
    }

    fn change_settings(
        &self,
        platform: &P,
        node: &Node,
        addresses: Option<AddressRange>,
    ) -> Result<()> {
        let mut taken = BTreeSet::new();
        let mut _lock = None;
        if addresses.is_some() {
            _lock = Some(platform.lock_addresses()?);
            taken.extend(node.environment.local_ipv4_addresses());
            taken.extend(
                platform
                    .all_configs()?
                    .iter()
                    .flat_map(|(_, config)| static_addresses(&config.current)),
            );
        }
        let config = platform.config(self.claim.vmid())?;
        let changes = method::settings(
            &config.current,
            |nic| self.identity.mac(nic),
            addresses,
            &taken,
        )
        .map_err(|problem| anyhow!(problem))?;
        if changes.is_empty() {
            return Ok(());
        }
        self.claim.pct(
            "set",
            &set_options(&changes)
                .iter()
                .map(String::as_str)
                .collect::<Vec<_>>(),
        )
    }

    /// Removes the copy after a failure. Returns `error`, extended with the reason if the copy
    /// could not be removed.
    pub fn abort(self, steps: &mut Steps<P>, error: &anyhow::Error) -> anyhow::Error {
        let vmid = self.claim.vmid();
        match remove(steps, self.claim) {
            Ok(None) => anyhow!("{error:#}"),
            Ok(Some(reason)) => anyhow!("{error:#}; the copy, CT {vmid}, is kept: {reason}"),
            Err(cause) => {
                anyhow!(
                    "{error:#}; the service will remove CT {vmid}, because the cleanup also failed: {cause:#}"
                )
            }
        }
    }
}

fn login_warning(source: Vmid, logins: &[String]) -> Option<Finding> {
    if logins.is_empty() {
        return None;
    }
    let message = format!(
        "the copy is not signed in, because sharing a login would sign CT {source} out: {}",
        join(logins)
    );
    let fix = "sign in again in the copy, or give it an API key or a long-lived token";
    Some(Finding::warn(Id::CopyLogin, message).fix(fix))
}

fn make_once<P: CopyPlatform>(
    steps: &mut Steps<P>,
    source: &Container,
    origin: &CopyOrigin,
    is_full: bool,
    options: &CopyOptions,
) -> Result<CopyOutcome<P>> {
    let platform = steps.platform;
    let node = platform.node()?;
    let (vmid, _reservation) = reserve_vmid(platform, &node, options.vmid)?;
    ensure!(
        !node.policy.has_section(vmid),
        "the policy has a section for an earlier CT {vmid}; to remove it: agentguard set {vmid} --reset"
    );
    let kind = if is_full { "full" } else { "linked" };
    let what = format!("make CT {vmid}, a {kind} copy of CT {}", origin.vmid);
    let outcome = |copy| CopyOutcome {
        vmid,
        is_linked: !is_full,
        copy,
    };
    if steps.dry_run {
        return steps.run(what, || Ok(())).map(|_| outcome(None));
    }
    let claim = platform
        .claim_copy(vmid, Duration::from_secs(60))?
        .context("an earlier copy is still being removed")?;
    let mut record = CopyRecord::new(vmid, origin.vmid, random::number()?);
    let identity = reserve_identity(platform, &node, &claim, &mut record)?;
    let mut copy = ContainerCopy::<P> {
        claim,
        record,
        origin: origin.clone(),
        identity,
    };
    let build = || {
        steps.run_bare(what, || {
            copy.clone_volumes(platform, source, is_full, options)?;
            copy.change_settings(platform, &node, options.addresses)
        })?;
        if options.purpose != CopyPurpose::Template {
            // The logins are already missing if the origin is one of agentguard's templates.
            let template = platform.copy_record(origin.vmid);
            let mut logins = template.map(|it| it.removed_logins).unwrap_or_default();
            logins.extend_from_slice(&copy.record.removed_logins);
            steps.findings.extend(login_warning(source.vmid, &logins));
        }
        copy.write_policy(steps, source.vmid, options.purpose)
    };
    match build() {
        Ok(()) => Ok(outcome(Some(copy))),
        Err(error) => Err(copy.abort(steps, &error)),
    }
}

/// Creates a copy, retrying if an automatically chosen VMID is taken.
/// On failure, the partial copy is removed.
pub(super) fn make<P: CopyPlatform>(
    steps: &mut Steps<P>,
    source: &Container,
    origin: &CopyOrigin,
    is_full: bool,
    options: &CopyOptions,
) -> Result<CopyOutcome<P>> {
    for _ in 1..VMID_TRIES {
        match make_once(steps, source, origin, is_full, options) {
            Err(error) if options.vmid.is_none() && was_taken(&error) => {}
            outcome => return outcome,
        }
    }
    make_once(steps, source, origin, is_full, options)
}
