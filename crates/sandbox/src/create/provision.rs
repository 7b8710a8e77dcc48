//! Provisions a running container: installs agents, runs the setup script, switches to the final
//! policy, and takes the base snapshot.

use anyhow::Result;

use agentguard_admin::change::steps::Steps;
use agentguard_admin::snapshots::take_base;
use agentguard_guard::gather;
use agentguard_guestfs::briefing;
use agentguard_plan::command;
use agentguard_plan::model::finding::{Finding, Id};
use agentguard_plan::model::fix::Fix;
use agentguard_plan::model::name::Domain;
use agentguard_plan::model::plan::Egress;
use agentguard_plan::model::text::{join, join_commas};
use agentguard_plan::policy::SnapshotMode;
use agentguard_pve::id::Vmid;
use agentguard_sys::signals::Signals;

use super::install::{check_agents, check_package_managers, install_agents, refer_to_briefing};
use super::options::CreateOptions;
use super::policy::NewPolicy;
use super::provisioner::Provisioner;
use super::setup_script::RUN_INPUT;

fn names_finding(vmid: Vmid, names: &[Domain], egress: Egress, are_added: bool) -> Finding {
    let used = format!("the setup used these names: {}", join(names));
    if are_added {
        let added = "they are now in its allowlist, and an agent can send data to each";
        return Finding::note(Id::SetupNames, format!("{used}; {added}"));
    }
    let finding = Finding::note(Id::SetupNames, used);
    if !egress.is_allowlist() {
        return finding;
    }
    finding.fix(Fix::run(
        "the policy is unchanged and does not list them; to allow them",
        command!["agentguard", "allow", vmid, join_commas(names)],
    ))
}

fn take_first_base(steps: &mut Steps, vmid: Vmid, mode: SnapshotMode) -> Result<()> {
    if mode == SnapshotMode::Off {
        return Ok(());
    }
    match take_base(steps, &gather::container(vmid)?) {
        Err(error) if mode == SnapshotMode::BestEffort => {
            let warning = Finding::warn(Id::Step, format!("{error:#}"));
            steps.findings.push(warning);
            Ok(())
        }
        other => other,
    }
}

/// Provisions the container. Returns the names that the installation used and the policy did not
/// list, or `None` in a dry run.
pub fn provision(
    steps: &mut Steps,
    vmid: Vmid,
    options: &CreateOptions,
    policy: &NewPolicy,
    signals: Signals,
) -> Result<Option<Vec<Domain>>> {
    let guest = &mut Provisioner::new(vmid, signals, steps.operator());
    let agents = &options.agents;
    install_agents(steps, guest, agents, &options.hostname_for(vmid))?;
    if let Some(script) = &options.setup {
        guest.step(steps, "run the setup script", |guest| {
            guest.run_as("root", &["sh", "-c", RUN_INPUT], script)
        })?;
    }
    // This follows the setup script, which may have configured other repositories.
    check_package_managers(steps, guest, agents, "contact the package repositories")?;
    if steps.dry_run {
        return Ok(None);
    }

    let egress = policy.effective.egress;
    let names = guest.new_entries(&policy.with_written_keys(vmid));
    // A rebuild keeps the policy, from which the administrator may have removed a repository.
    let is_new = options.predecessor().is_none();
    let adds_names = is_new && egress.is_allowlist();
    policy.write_final(steps, vmid, if adds_names { &names } else { &[] })?;
    if !names.is_empty() {
        let finding = names_finding(vmid, &names, egress, adds_names);
        steps.findings.push(finding);
    }
    let what = format!("write {} in the container", briefing::PATH);
    guest.step(steps, what, |guest| {
        briefing::create(vmid)?;
        refer_to_briefing(guest, agents)
    })?;

    // Start the agents only under the final policy, because the installation allows every name.
    check_agents(steps, guest, agents)?;
    if is_new && egress != Egress::None {
        let what = "use apt, npm and pip under the final policy";
        check_package_managers(steps, guest, agents, what)?;
    }
    take_first_base(steps, vmid, policy.effective.snapshots)?;
    Ok(Some(names))
}
