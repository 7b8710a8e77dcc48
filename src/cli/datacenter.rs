//! `agentguard datacenter`

use anyhow::Result;
use ipnetwork::IpNetwork;

use agentguard_admin::datacenter::{allow, check, trial};
use agentguard_plan::model::finding::{Verdict, report};
use agentguard_plan::model::text::join;
use agentguard_pve::firewall::{CLUSTER_FW, format_network};

use super::args::DatacenterCommand;
use super::change;
use super::output::{OutputFormat, Passed, serialized_name, table};

pub fn run(command: DatacenterCommand, out: OutputFormat) -> Result<Passed> {
    match command {
        DatacenterCommand::Check { from } => check(&from, out),
        DatacenterCommand::Allow { address, mode } => allow(address, mode.dry_run, out),
        DatacenterCommand::Enable { timeout, mode } => {
            change::run(mode, out, |steps| trial::enable(steps, timeout))
        }
        DatacenterCommand::Confirm(mode) => change::run(mode, out, trial::confirm),
    }
}

fn check(from: &[IpNetwork], out: OutputFormat) -> Result<Passed> {
    let result = check::check(from)?;
    let headline = format!(
        "The datacenter firewall is {} ({} back end); its local network is {}",
        if result.enabled {
            "on"
        } else {
            "off, and is checked as if it were on"
        },
        serialized_name(result.backend),
        join(&result.local_network),
    );
    let mut lines = report(&headline, &result.findings);
    if result.admins.is_empty() {
        lines.push("Nobody is logged in over the network; specify an address with --from, or set one permanently: agentguard set defaults --admins ADDRESS".into());
    } else {
        let rows = result.admins.iter().flat_map(|admin| {
            let services = [
                (format!("ssh ({})", join(&result.ssh_ports)), &admin.ssh),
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

    out.show(&result, lines)?;
    Ok(Passed(Verdict::of(&result.findings) == Verdict::Start))
}

fn allow(address: IpNetwork, dry_run: bool, out: OutputFormat) -> Result<Passed> {
    let result = allow::allow(address, dry_run)?;
    let headline = match (result.changed, dry_run) {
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
    out.show(&result, report(&headline, &result.findings))?;
    Ok(Passed(Verdict::of(&result.findings) == Verdict::Start))
}
