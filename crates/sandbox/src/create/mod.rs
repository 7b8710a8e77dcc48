//! The `create` command. Creates, starts and verifies a new guarded container.

mod choose;
pub(crate) mod container;
mod install;
mod network;
mod options;
mod policy;
mod provision;
mod provisioner;
pub(crate) mod recipe;
mod result;
mod setup_script;

use anyhow::{Context, Result, anyhow, ensure};

use agentguard_admin::change::steps::Steps;
use agentguard_admin::labels::add_to_notes;
use agentguard_guard::gather;
use agentguard_guard::node::container::{lxc, quarantine_flag};
use agentguard_guard::node::host::service;
use agentguard_guard::node::proxmox::pmxcfs::require_quorum;
use agentguard_guard::node::proxmox::{pct, policy_store};
use agentguard_plan::judge::assess::Assessment;
use agentguard_plan::judge::facts::Node;
use agentguard_plan::judge::identity::Identity;
use agentguard_plan::model::finding::{Finding, Id, Severity};
use agentguard_plan::model::name::Domain;
use agentguard_pve::id::Vmid;
use agentguard_pve::property::Nic;
use agentguard_sys::signals::Signals;

use crate::exec::await_online;
use crate::exec::boot::await_boot;
use crate::hostname;
use crate::new_vmid::{VMID_TRIES, reserve_vmid, was_taken};
pub use choose::public_keys;
use container::{UncommittedContainer, create_container, fix_root_permissions, shut_down, undo};
pub use options::{CreateOptions, Predecessor, RequestedSettings, SettingsSource};
use policy::NewPolicy;
use recipe::Recipe;
pub use result::{CreateResult, CreatedContainer};
pub use setup_script::read_script;

/// Creates a guarded container, starts it, provisions it and verifies its confinement.
///
/// A container that replaces another is kept only if it passes all checks.
pub fn create(steps: &mut Steps, options: &CreateOptions) -> Result<CreateResult> {
    let node = gather::node()?;
    require_quorum()?;
    ensure!(
        !options.installs() || service::is_running(),
        "--agent and --setup need the service, which records the names that they use: systemctl start agentguard"
    );
    let (mut vmid, mut _reservation) = reserve_vmid(steps.platform, &node, options.vmid)?;
    if options.predecessor().is_none() {
        hostname::require_unused(steps.platform, &options.hostname_for(vmid))?;
    }
    let Some(policy) = NewPolicy::choose(steps, &node, vmid, options)? else {
        return Ok(CreateResult::refused(vmid));
    };
    let spec = choose::container_spec(steps, &node, options, policy.effective.snapshots)?;
    let mut tries = 1;
    let mut uncommitted = loop {
        let error = match create_container(steps, vmid, options, &spec) {
            Ok(uncommitted) => break uncommitted,
            Err(error) => error,
        };
        let is_taken = options.vmid.is_none() && was_taken(&error);
        if !is_taken || tries == VMID_TRIES {
            return Err(error);
        }
        (vmid, _reservation) = reserve_vmid(steps.platform, &node, None)?;
        tries += 1;
    };

    let mut created = CreateResult::refused(vmid);
    let learned = match launch(steps, vmid, options, &policy, &mut uncommitted) {
        Ok(Launch::Started { learned }) => learned,
        Ok(Launch::Refused) => {
            let claim = uncommitted.map(|container| container.claim);
            return undo(steps, &node, vmid, claim).map(|()| created);
        }
        Err(error) => return Err(abort(steps, &node, vmid, uncommitted, &error)),
    };
    created.started = !steps.dry_run;
    let snapshots = gather::container(vmid)
        .map(|container| container.config.snapshots)
        .unwrap_or_default();
    created.container = Some(CreatedContainer {
        hostname: options.hostname_for(vmid),
        storage: spec.storage,
        template: spec.template,
        snapshot: snapshots.into_keys().next(),
        learned: learned.map(|names| names.iter().map(Domain::to_string).collect()),
    });
    let checked = network::check(steps, &mut created, options.verify.as_ref());
    created.is_refused = steps.findings.iter().any(Finding::refuses);
    // Only a replacement is still uncommitted here. It needs its recipe, because the old one is
    // about to be deleted.
    if let Some(replacement) = uncommitted {
        let working = checked.and_then(|()| created.require_working(&steps.findings));
        match working.and_then(|()| save_recipe(vmid, options)) {
            Ok(()) => replacement.commit(steps)?,
            Err(error) => return Err(abort(steps, &node, vmid, Some(replacement), &error)),
        }
    } else {
        if created.started
            && let Err(error) = save_recipe(vmid, options)
        {
            let message = "could not record the options, so `rebuild` cannot repeat them";
            let warning = Finding::warn(Id::Step, message).because(format!("{error:#}"));
            steps.findings.push(warning);
        }
        checked?;
    }
    if created.started {
        created.describe_access(options, &identity(vmid)?.policy.listed_secrets());
    }
    Ok(created)
}

/// Destroys the new container after a failure. Returns `error`, extended with the outcome.
fn abort(
    steps: &mut Steps,
    before: &Node,
    vmid: Vmid,
    uncommitted: Option<UncommittedContainer>,
    error: &anyhow::Error,
) -> anyhow::Error {
    let claim = uncommitted.map(|container| container.claim);
    match undo(steps, before, vmid, claim) {
        Ok(()) => anyhow!("{error:#}; CT {vmid} was destroyed again"),
        Err(_) => anyhow!("{error:#}; CT {vmid} remains, until `pct destroy {vmid}`"),
    }
}

fn identity(vmid: Vmid) -> Result<Identity> {
    Ok(Identity::of(
        &gather::container(vmid)?,
        &policy_store::policy(),
    ))
}

fn save_recipe(vmid: Vmid, options: &CreateOptions) -> Result<()> {
    let id = identity(vmid)?.known_id();
    Recipe::new(id.context("the container has no id")?, options).save()
}

/// The outcome of the first start.
enum Launch {
    Refused,
    Started {
        /// The names that the installation used, if there was one.
        learned: Option<Vec<Domain>>,
    },
}

/// Starts and provisions the new container.
fn launch(
    steps: &mut Steps,
    vmid: Vmid,
    options: &CreateOptions,
    policy: &NewPolicy,
    uncommitted: &mut Option<UncommittedContainer>,
) -> Result<Launch> {
    // Catch signals, so that Ctrl-C cannot leave the container with the permissive installation
    // policy.
    let signals = options.installs().then(Signals::catch).transpose()?;
    if !steps.dry_run {
        // Clear any quarantine flag left by an earlier container that had this VMID and no id.
        quarantine_flag::clear(vmid, &[])?;
        fix_root_permissions(vmid)?;
        policy.write_initial(steps, vmid, options)?;
        let node = &gather::node()?;
        let container = gather::container(vmid)?;
        let start = gather::start_facts(node, &container);
        let findings =
            Assessment::of_start(node, &container, &container.config.current, &start).findings;
        let matters = |finding: &Finding| finding.severity != Severity::Note;
        steps.findings.extend(findings.into_iter().filter(matters));
        if steps.findings.iter().any(Finding::refuses) {
            return Ok(Launch::Refused);
        }
        add_to_notes(steps, vmid);
    }
    let mut commit = |steps: &mut Steps| {
        uncommitted
            .take_if(|_| options.predecessor().is_none())
            .map_or(Ok(()), |container| container.commit(steps))
    };
    // With nothing to install, the policy is already final and the container may be used as soon as
    // it runs.
    if signals.is_none() {
        commit(steps)?;
    }
    // Two running containers cannot share a static address.
    if let Some(Predecessor { container: old, .. }) = options.predecessor()
        && lxc::running().contains(&old.vmid)
        && Nic::all_in(&old.config.current).any(|nic| nic.address.is_some())
    {
        shut_down(steps, old.vmid)?;
    }
    steps.run_bare("start the container", || pct::start_with_diagnosis(vmid))?;
    let mut learned = None;
    if let Some(mut signals) = signals {
        steps.run_bare("wait until the container is online", || {
            await_online(vmid, &mut signals)
        })?;
        // A guest that is slow to start one of its services can still be provisioned.
        steps.run_bare("wait until it has booted", || {
            await_boot(vmid, None, &mut signals)
        })?;
        learned = provision::provision(steps, vmid, options, policy, signals)?;
    }
    commit(steps)?;
    Ok(Launch::Started { learned })
}
