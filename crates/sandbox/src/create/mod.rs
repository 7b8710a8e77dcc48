//! The `create` command. Creates, starts and verifies a new guarded container.

pub mod agent;
mod choose;
mod options;
pub(crate) mod provision;
mod result;

use std::fs::{self, Permissions};
use std::net::Ipv4Addr;
use std::os::unix::fs::PermissionsExt;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};

use agentguard_admin::change::section::drop_section;
use agentguard_admin::change::steps::Steps;
use agentguard_admin::labels::{add_to_notes, remove_line_from_notes};
use agentguard_admin::verify::{Targets, Verification, verify};
use agentguard_guard::admins::AdminAccess;
use agentguard_guard::free_space::require_free_space;
use agentguard_guard::gather;
use agentguard_guard::node::container::{quarantine_flag, solicit, veths};
use agentguard_guard::node::filter::records;
use agentguard_guard::node::host::service;
use agentguard_guard::node::proxmox::pct::{self, option};
use agentguard_guard::node::proxmox::pmxcfs::{self, require_quorum};
use agentguard_guard::state::Location;
use agentguard_guard::warm_up::await_leases;
use agentguard_plan::command;
use agentguard_plan::judge::assess::Assessment;
use agentguard_plan::judge::facts::Node;
use agentguard_plan::judge::{identity, lockout};
use agentguard_plan::model::facts::{HOOKSCRIPT, POLICY_FILE};
use agentguard_plan::model::finding::{Finding, Id, Severity};
use agentguard_plan::model::fix::Fix;
use agentguard_plan::model::name::Domain;
use agentguard_plan::model::profile::ProfileName;
use agentguard_plan::model::text::join;
use agentguard_plan::policy::{EffectivePolicy, Policy, SnapshotMode};
use agentguard_pve::id::Vmid;
use agentguard_sys::signals::Signals;
use agentguard_sys::{files, random};

use crate::copies::record::{CopyRecord, token_line};
use crate::copies::remove::destroy_with_rules;
use crate::copies::store::{CopyClaim, CopyLock};
use crate::exec::{BOOT_TIMEOUT, await_online};
use crate::new_vmid::{VMID_TRIES, reserve_vmid, was_taken};
use crate::platform::SandboxPlatform;
pub use options::CreateOptions;
pub use provision::read_script;
pub use result::{CreateResult, CreatedContainer};

/// The settings chosen for the new container, apart from its VMID.
struct ContainerSpec {
    storage: String,
    nic: String,
    keys: String,
    template: String,
}

fn hostname(options: &CreateOptions, vmid: Vmid) -> String {
    options.hostname.clone().unwrap_or(format!("agent-{vmid}"))
}

fn chosen_profile(policy: &Policy, options: &CreateOptions) -> Result<Option<ProfileName>> {
    let Some(name) = options.profile() else {
        return Ok(None);
    };
    let name = name.parse().map_err(|problem: String| anyhow!(problem))?;
    let is_known = policy.profile_errors(&name).is_some() || !policy.global_errors().is_empty();
    ensure!(
        is_known,
        "there is no profile `{name}`; there are {}",
        join(policy.profile_names())
    );
    Ok(Some(name))
}

/// Returns the policy that the new container will get, or `None` if its start would be refused.
fn check_policy(
    steps: &mut Steps,
    node: &Node,
    vmid: Vmid,
    options: &CreateOptions,
) -> Result<Option<EffectivePolicy>> {
    let policy = &node.policy;
    let hostname = &hostname(options, vmid);
    let profile = chosen_profile(policy, options)?;
    let admins = AdminAccess::discover(node, &[])?;
    let refuses = !policy.lockout_only_warns;
    let mut findings = lockout::judge(
        &gather::firewall(node)?,
        &admins.admins,
        &admins.ssh_ports,
        refuses,
    );
    findings.extend(
        profile
            .iter()
            .flat_map(|name| policy.inherited_errors(vmid, name)),
    );
    if policy.section_id(vmid).is_some() {
        findings.extend_from_slice(policy.global_errors());
        return Ok((!steps.refused_by(findings)).then(|| policy.resolve(None, profile.as_ref())));
    }
    findings.extend(policy.errors(vmid));
    findings.extend(identity::other_hostname(vmid, hostname, policy));
    if steps.refused_by(findings) {
        return Ok(None);
    }
    if policy.has_section(vmid) {
        ensure!(
            profile.is_none() && !options.installs(),
            "the policy has a section [container.{vmid}] already; choose another VMID, or: agentguard set {vmid} --reset"
        );
        let message = format!(
            "the policy has a section [container.{vmid}] without an id, which will apply to the new container"
        );
        let fix = Fix::run(
            "unless you wrote it for this container",
            command!["agentguard", "set", vmid, "--reset"],
        );
        steps.findings.push(
            Finding::warn(Id::InheritedPolicy, message)
                .at(POLICY_FILE, None)
                .fix(fix),
        );
    }
    Ok(Some(policy.resolve(Some(vmid), profile.as_ref())))
}

/// A container that the service removes if this process ends before it has been committed.
struct UncommittedContainer {
    claim: CopyLock,
    token: String,
}

impl UncommittedContainer {
    /// Hands the container over to the administrator, so that the service no longer removes it.
    fn commit(self, steps: &mut Steps) -> Result<()> {
        self.claim.delete_record()?;
        if let Err(error) =
            remove_line_from_notes(steps.platform, self.claim.vmid, &token_line(&self.token))
        {
            let finding = Finding::note(
                Id::Step,
                "the container's Notes still have a line `agentguard copy`, which you can delete",
            );
            steps.findings.push(finding.because(format!("{error:#}")));
        }
        Ok(())
    }
}

/// Runs `pct create`. Returns `None` in a dry run.
fn create_container(
    steps: &mut Steps,
    vmid: Vmid,
    options: &CreateOptions,
    recipe: &ContainerSpec,
) -> Result<Option<UncommittedContainer>> {
    let record = CopyRecord {
        is_installing: options.installs(),
        ..CopyRecord::new(vmid, vmid, random::number()?)
    };
    let ContainerSpec {
        storage,
        nic,
        keys,
        template,
    } = recipe;
    let hostname = hostname(options, vmid);
    let key_file = Location::AuthorizedKeys(vmid).path();
    let mut arguments = vec![
        template.clone(),
        option("unprivileged", 1),
        option("hostname", &hostname),
        option("rootfs", format!("{storage}:{}", options.disk)),
        option("cores", options.cores),
        option("memory", options.memory),
        option("net0", nic),
        option("ssh-public-keys", key_file.display()),
        option("hookscript", HOOKSCRIPT),
        option("tags", "agentguard"),
        option("description", token_line(&record.token)),
    ];
    if !options.features.is_empty() {
        arguments.push(option("features", &options.features));
    }
    arguments.extend(
        options
            .nameserver
            .map(|server| option("nameserver", server)),
    );
    let arguments: Vec<_> = arguments.iter().map(String::as_str).collect();
    steps.run(
        format!("create CT {vmid} ({hostname}) on {storage} from {template}, with {nic}"),
        || {
            files::replace(&key_file, keys.as_bytes())?;
            let claim = CopyLock::within(vmid, Duration::from_secs(60))?
                .context("an earlier copy is still being removed")?;
            claim.save(&record)?;
            let made = claim
                .pct("create", &arguments)
                .or_else(|error| claim.delete_record().and(Err(error)));
            files::remove(&key_file).and(made)?;
            Ok(UncommittedContainer {
                claim,
                token: record.token,
            })
        },
    )
}

/// Creates a guarded container, starts it, provisions it and verifies its confinement.
pub fn create(steps: &mut Steps, options: &CreateOptions) -> Result<CreateResult> {
    let node = gather::node()?;
    require_quorum()?;
    ensure!(
        !options.installs() || service::is_running(),
        "--agent and --setup need the service, which records the names that they use: systemctl start agentguard"
    );
    let (mut vmid, mut _reservation) = reserve_vmid(steps.platform, &node, options.vmid)?;
    let unstarted = |vmid| CreateResult {
        vmid,
        started: false,
        is_refused: true,
        container: None,
        address: None,
        ssh: None,
        verification: Verification::default(),
    };
    let Some(policy) = check_policy(steps, &node, vmid, options)? else {
        return Ok(unstarted(vmid));
    };

    let storages = pct::storages(&node.name)?;
    let needs_snapshots = policy.snapshots == SnapshotMode::Required;
    let storage = choose::pick_storage(
        &node,
        needs_snapshots,
        &storages,
        options.storage.as_deref(),
    )?;
    if needs_snapshots {
        let fix = "choose a smaller --disk, or another --storage";
        require_free_space(
            &node.storages,
            &storage,
            u64::from(options.disk) << 30,
            "the container's snapshots",
            fix,
        )?;
    }
    let recipe = ContainerSpec {
        storage,
        nic: choose::nic(steps, &node, options)?,
        keys: choose::public_keys(options.ssh_keys.as_deref())?,
        template: options
            .template
            .clone()
            .map_or_else(|| choose::pick_template(steps, &storages), Ok)?,
    };
    let mut tries = 1;
    let mut unfinished = loop {
        let error = match create_container(steps, vmid, options, &recipe) {
            Ok(unfinished) => break unfinished,
            Err(error) => error,
        };
        let is_taken = options.vmid.is_none() && was_taken(&error);
        if !is_taken || tries == VMID_TRIES {
            return Err(error);
        }
        (vmid, _reservation) = reserve_vmid(steps.platform, &node, None)?;
        tries += 1;
    };

    let mut created = unstarted(vmid);
    let launched = launch(steps, vmid, options, &policy, &mut unfinished);
    let mut claim = unfinished.map(|unfinished| unfinished.claim);
    let learned = match launched {
        Ok(Launch::Started { learned }) => learned,
        Ok(Launch::Refused) => return undo(steps, &node, vmid, claim).map(|()| created),
        Err(error) if undo(steps, &node, vmid, claim.take()).is_ok() => {
            bail!("{error:#}; CT {vmid} was destroyed again")
        }
        Err(error) => bail!("{error:#}; CT {vmid} remains, until `pct destroy {vmid}`"),
    };
    created.started = !steps.dry_run;
    let snapshots = gather::container(vmid)
        .map(|container| container.config.snapshots)
        .unwrap_or_default();
    created.container = Some(CreatedContainer {
        hostname: hostname(options, vmid),
        storage: recipe.storage,
        template: recipe.template,
        snapshot: snapshots.into_keys().next(),
        learned: learned.map(|names| names.iter().map(Domain::to_string).collect()),
    });
    created.address = steps
        .run("wait for the network", || await_address(vmid))?
        .flatten();
    if !steps.dry_run && created.address.is_none() {
        let fix = Fix::run(
            "check that a DHCP server answers on its bridge, or",
            command![
                "pct",
                "set",
                vmid,
                "--net0",
                "...,ip=ADDRESS/PREFIX,gw=GATEWAY"
            ],
        );
        steps.findings.push(
            Finding::refuse(
                Id::NoAddress,
                "the container is running, but got no address within a minute",
            )
            .fix(fix),
        );
    } else if let Some(targets) = &options.verify {
        created.verification = steps
            .run("verify the container from inside", || {
                verify_after_boot(vmid, targets)
            })?
            .unwrap_or_default();
    }
    let user = if options.agent.is_some() {
        "agent"
    } else {
        "root"
    };
    created.ssh = created
        .address
        .map(|address| format!("ssh {user}@{address}"));
    created.is_refused = steps.findings.iter().any(Finding::refuses);
    Ok(created)
}

/// Destroys the new container and removes its policy section. `before` is the node's state before
/// the container was created.
pub(crate) fn undo<P: SandboxPlatform>(
    steps: &mut Steps<P>,
    before: &Node,
    vmid: Vmid,
    claim: Option<P::Claim>,
) -> Result<()> {
    let platform = steps.platform;
    steps.run_bare("destroy the new container", || {
        ensure!(
            !platform.container(vmid)?.is_quarantined,
            "the container is quarantined"
        );
        destroy_with_rules(platform, vmid)
    })?;
    if platform.policy().section_id(vmid) != before.policy.section_id(vmid) {
        drop_section(steps, vmid)?;
    }
    claim.map_or(Ok(()), |claim| claim.delete_record())
}

/// Makes the root directory of a btrfs subvolume accessible to all users. Proxmox restricts it to
/// root, which breaks every service that runs as another user.
fn fix_root_permissions(vmid: Vmid) -> Result<()> {
    let config = pmxcfs::container(vmid)?.current;
    let volume = config
        .get("rootfs")
        .and_then(|value| value.split(',').next())
        .unwrap_or_default();
    let Some(root) = pmxcfs::storages()?.btrfs_subvolume(volume) else {
        return Ok(());
    };
    fs::set_permissions(&root, Permissions::from_mode(0o755))
        .with_context(|| format!("cannot change the mode of {}", root.display()))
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
    policy: &EffectivePolicy,
    unfinished: &mut Option<UncommittedContainer>,
) -> Result<Launch> {
    // Catch signals, so that Ctrl-C cannot leave the container with the permissive installation
    // policy.
    let signals = options.installs().then(Signals::catch).transpose()?;
    if !steps.dry_run {
        // Clear any quarantine flag left by an earlier container that had this VMID and no id.
        quarantine_flag::clear(vmid, &[])?;
        fix_root_permissions(vmid)?;
        provision::prepare(steps, vmid, options)?;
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
        unfinished
            .take()
            .map_or(Ok(()), |unfinished| unfinished.commit(steps))
    };
    // With nothing to install, the policy is already final and the container may be used as soon as
    // it runs.
    if signals.is_none() {
        commit(steps)?;
    }
    steps.run_bare("start the container", || pct::pct("start", vmid, &[]))?;
    let mut learned = None;
    if let Some(mut signals) = signals {
        steps.run_bare("wait until the container is online", || {
            await_online(vmid, &mut signals)
        })?;
        learned = provision::provision(steps, vmid, options, policy, signals)?;
    }
    commit(steps)?;
    Ok(Launch::Started { learned })
}

/// Waits until the guest uses an address on its NIC, and returns that address.
fn await_address(vmid: Vmid) -> Result<Option<Ipv4Addr>> {
    let stopped =
        || format!("the container stopped unexpectedly; see `journalctl -u pve-container@{vmid}`");
    let record = records::running(vmid).with_context(stopped)?;
    let ((_, veth), init) = veths::of(vmid)?
        .pop()
        .zip(record.init)
        .with_context(stopped)?;
    let claimed = files::poll(BOOT_TIMEOUT, || solicit::claimed_address(init, &veth))?;
    let configured = record.plan.nics.iter().find_map(|nic| nic.address);
    let is_leased = claimed.is_some() && await_leases(&record.plan, init, Duration::from_secs(5))?;
    Ok(if is_leased {
        configured.or(claimed)
    } else {
        None
    })
}

/// Runs `verify`, retrying for a few seconds because the default route appears shortly after the
/// address.
fn verify_after_boot(vmid: Vmid, targets: &Targets) -> Result<Verification> {
    let mut last = Verification::default();
    files::poll(Duration::from_secs(6), || {
        last = verify(vmid, targets)?;
        Ok(last.passed().then_some(()))
    })?;
    Ok(last)
}
