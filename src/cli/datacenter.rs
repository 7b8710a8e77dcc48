//! `agentguard datacenter`

use anyhow::Result;
use ipnetwork::IpNetwork;
use serde_json::json;

use agentguard_admin::datacenter::{allow, trial};
use agentguard_guard::admins::AdminAccess;
use agentguard_guard::gather;
use agentguard_plan::judge::facts::Node;
use agentguard_plan::judge::lockout::{self, AdminReport, admin_reach};
use agentguard_plan::model::finding::{Finding, Verdict, report};
use agentguard_plan::model::text::join;
use agentguard_pve::firewall::{CLUSTER_FW, NodeFirewall, edit, format_network};
use agentguard_sys::files;

use super::args::DatacenterCommand;
use super::change;
use super::output::{OutputFormat, Passed, serialized_name, table};

pub fn run(command: DatacenterCommand, out: OutputFormat) -> Result<Passed> {
    match command {
        DatacenterCommand::Check { from } => check(&gather::node()?, &from, out),
        DatacenterCommand::Allow { address, mode } => {
            allow(&gather::node()?, address, mode.dry_run, out)
        }
        DatacenterCommand::Enable { timeout, mode } => {
            change::run(mode, out, |steps| trial::enable(steps, timeout))
        }
        DatacenterCommand::Confirm(mode) => change::run(mode, out, trial::confirm),
    }
}

/// Evaluates whether each admin can reach the node. Returns one report per admin, and the lockout
/// findings.
fn judge(firewall: &NodeFirewall, admins: &AdminAccess) -> (Vec<AdminReport>, Vec<Finding>) {
    let reports = admins
        .list()
        .iter()
        .map(|admin| admin_reach(firewall, admin, &admins.ssh_ports))
        .collect();
    (
        reports,
        lockout::judge(firewall, &admins.admins, &admins.ssh_ports, true),
    )
}

fn check(node: &Node, from: &[IpNetwork], out: OutputFormat) -> Result<Passed> {
    let firewall = gather::firewall(node)?;
    let admins = AdminAccess::discover(node, from)?;
    let (reports, mut findings) = judge(&firewall, &admins);
    // Report errors in the policy file, because its `admins` key may have been ignored as a result.
    if from.is_empty() {
        findings.extend_from_slice(node.policy.global_errors());
    }
    let headline = format!(
        "The datacenter firewall is {} ({} back end); its local network is {}",
        if firewall.enabled() {
            "on"
        } else {
            "off, and is checked as if it were on"
        },
        serialized_name(firewall.backend()),
        join(firewall.local_network()),
    );
    let mut lines = report(&headline, &findings);
    if reports.is_empty() {
        lines.push("Nobody is logged in over the network; specify an address with --from, or set one permanently: agentguard set defaults --admins ADDRESS".into());
    } else {
        let rows = reports.iter().flat_map(|admin| {
            let services = [
                (format!("ssh ({})", join(&admins.ssh_ports)), &admin.ssh),
                ("web UI (8006)".into(), &admin.web),
            ];
            services.map(|(service, reach)| {
                [
                    format_network(admin.address),
                    service,
                    serialized_name(reach.state),
                    reach.because.clone(),
                ]
            })
        });
        lines.extend(table(["ADMIN", "WAY IN", "STATE", "BECAUSE"], rows));
    }
    let json = json!({
        "enabled": firewall.enabled(),
        "backend": firewall.backend(),
        "local_network": firewall.local_network(),
        "ssh_ports": admins.ssh_ports,
        "admins": reports,
        "findings": findings,
    });
    out.show(json, lines)?;
    Ok(Passed(Verdict::of(&findings) == Verdict::Start))
}

fn allow(node: &Node, address: IpNetwork, dry_run: bool, out: OutputFormat) -> Result<Passed> {
    let firewall = gather::firewall(node)?;
    let changed = if dry_run {
        let cluster_fw = files::read(CLUSTER_FW)?.unwrap_or_default();
        edit::add_management(&cluster_fw, address, firewall.local_network())?.is_some()
    } else {
        allow::allow(&firewall, address)?
    };
    let after = firewall.with_management(address).unwrap_or(firewall);
    let (reports, findings) = judge(&after, &AdminAccess::discover(node, &[address])?);
    let headline = match (changed, dry_run) {
        (false, _) => format!(
            "{} is already in the management set or the local network",
            format_network(address)
        ),
        (true, true) => format!(
            "would add {} to the management set in {CLUSTER_FW}",
            format_network(address)
        ),
        (true, false) => format!(
            "added {} to the management set in {CLUSTER_FW}",
            format_network(address)
        ),
    };
    out.show(
        json!({ "changed": changed, "dry_run": dry_run, "admins": reports, "findings": findings }),
        report(&headline, &findings),
    )?;
    Ok(Passed(Verdict::of(&findings) == Verdict::Start))
}
