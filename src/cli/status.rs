//! `agentguard status`

use anyhow::Result;
use indicatif::BinaryBytes;

use agentguard_admin::status::{ContainerState, RulesStatus, Status, StatusReport};
use agentguard_plan::model::duration::{format_remaining, format_seconds};
use agentguard_plan::model::facts::SERVICE;
use agentguard_plan::model::finding::report;
use agentguard_plan::model::text::{join, sanitize};
use agentguard_pve::id::Vmid;
use agentguard_sys::clock;

use super::metrics;
use super::output::{OutputFormat, Passed, coloured, local_time, print, serialized_name, table};

/// The maximum number of items in the table's ALLOWED column. `status VMID` shows the full list.
const MAX_ALLOWED_SHOWN: usize = 3;

fn or_dash(text: Option<String>) -> String {
    text.filter(|text| !text.is_empty()).unwrap_or("-".into())
}

fn allowed(status: &Status) -> Vec<String> {
    let inbound = status.inbound.iter().map(|entry| format!("in {entry}"));
    status
        .allow
        .iter()
        .map(ToString::to_string)
        .chain(inbound)
        .collect()
}

fn row(status: &Status) -> [String; 13] {
    let state = match status.state {
        ContainerState::Unknown if status.quarantined => format!("quarantined on {}", status.node),
        ContainerState::Unknown => format!("on {}", status.node),
        _ if status.quarantined => "quarantined".into(),
        state => serialized_name(state),
    };
    let kernel = match status.kernel {
        RulesStatus::Unconfined => "UNCONFINED".into(),
        RulesStatus::Idle => "-".into(),
        kernel => serialized_name(kernel),
    };
    let mut allowed = allowed(status);
    if allowed.len() > MAX_ALLOWED_SHOWN {
        let more = allowed.split_off(MAX_ALLOWED_SHOWN - 1).len();
        allowed.push(format!("{more} more"));
    }
    [
        status.vmid.to_string(),
        status.name.clone(),
        state,
        kernel,
        if status.proxmox_layer_off.is_empty() {
            "on"
        } else {
            "off"
        }
        .into(),
        match &status.profile {
            Some(name) => format!("{} ({name})", status.egress),
            None => status.egress.to_string(),
        },
        or_dash(Some(join(allowed))),
        status.waivers.len().to_string(),
        or_dash(
            status
                .blocked
                .as_ref()
                .map(|drops| drops.values().sum::<u64>().to_string()),
        ),
        or_dash(status.last_snapshot_time.map(local_time)),
        or_dash(
            status
                .last_refusal
                .as_ref()
                .map(|refusal| local_time(refusal.time)),
        ),
        or_dash(Some(join(&status.addresses))),
        or_dash(
            status
                .snapshot_bytes
                .map(|bytes| BinaryBytes(bytes).to_string()),
        ),
    ]
}

fn snapshot_schedule(status: &Status) -> String {
    match (
        status.snapshot_interval.map(format_seconds),
        status.next_snapshot_time,
    ) {
        (Some(interval), Some(time)) => {
            format!("{interval}; the next is due at {}", local_time(time))
        }
        (interval, _) => interval.unwrap_or_default(),
    }
}

fn details(status: &Status) -> impl Iterator<Item = String> {
    let blocked = status
        .blocked
        .iter()
        .flatten()
        .map(|(reason, packets)| format!("{packets} {}", serialized_name(reason)));
    let facts = [
        ("Proxmox's layer is off", join(&status.proxmox_layer_off)),
        ("domains", join(&status.domains)),
        ("secrets", join(&status.secrets)),
        ("allowed", join(allowed(status))),
        ("waivers", status.waivers.join("; ")),
        ("blocked packets", join(blocked)),
        (
            "last snapshot",
            status.last_snapshot.clone().unwrap_or_default(),
        ),
        ("snapshot interval", snapshot_schedule(status)),
        (
            "last refusal",
            status
                .last_refusal
                .as_ref()
                .and_then(|refusal| refusal.text.clone())
                .unwrap_or_default(),
        ),
    ];
    facts
        .into_iter()
        .filter(|(_, text)| !text.is_empty())
        .map(|(label, text)| format!("  {label}: {}", sanitize(&text)))
}

/// Prints the metrics. The exit status is 0 whatever they show, so that a collector's `&& mv`
/// always replaces the old file.
pub fn prometheus(only: Option<Vmid>) -> Result<Passed> {
    let status = StatusReport::gather(only)?;
    print(metrics::lines(&status.containers, status.service_is_up));
    Ok(Passed(true))
}

pub fn run(only: Option<Vmid>, out: OutputFormat) -> Result<Passed> {
    let status = StatusReport::gather(only)?;
    let all = &status.containers;
    let header = [
        "VMID",
        "NAME",
        "STATE",
        "KERNEL",
        "PVE FIREWALL",
        "EGRESS",
        "ALLOWED",
        "WAIVERS",
        "BLOCKED",
        "LAST SNAPSHOT",
        "LAST REFUSAL",
        "ADDRESS",
        "IN SNAPSHOTS",
    ];
    let mut lines = if all.is_empty() {
        vec!["No container is guarded; see `agentguard create` and `agentguard enable VMID`".into()]
    } else {
        table(header, all.iter().map(row))
    };
    if only.is_some() {
        lines.extend(all.iter().flat_map(details));
    }
    for Status { vmid, expiring, .. } in all {
        lines.extend(expiring.iter().map(|it| {
            format!(
                "CT {vmid}: {}{} is allowed for another {}, until {}",
                if it.inbound { "inbound " } else { "" },
                it.entry,
                format_remaining(it.expires - clock::now()),
                local_time(it.expires)
            )
        }));
    }
    for Status { vmid, kernel, .. } in all {
        match kernel {
            RulesStatus::Unconfined => lines.push(coloured(
                format!("CT {vmid} runs without its rules; run: agentguard enable {vmid}"),
                false,
            )),
            RulesStatus::Outdated => lines.push(format!(
                "CT {vmid} runs under its last good rules; see: agentguard check {vmid}"
            )),
            _ => {}
        }
    }
    for Status {
        vmid, proxy_down, ..
    } in all
    {
        lines.extend(
            proxy_down
                .iter()
                .flat_map(|finding| report(&format!("CT {vmid}:"), std::slice::from_ref(finding))),
        );
    }
    for Status { vmid, full, .. } in all {
        lines.extend(
            full.iter()
                .map(|message| format!("CT {vmid}: in the last ten minutes, {message}")),
        );
    }
    for Status {
        vmid,
        snapshot_problem,
        ..
    } in all
    {
        lines.extend(snapshot_problem.iter().map(|problem| {
            format!(
                "CT {vmid}: scheduled snapshots are not being taken: {}",
                sanitize(problem)
            )
        }));
    }
    if !status.service_is_up && !all.is_empty() {
        lines.push(format!(
            "The service is not running; run: systemctl start {}",
            SERVICE
        ));
    }
    out.show(&status, lines)?;
    Ok(Passed(status.passed()))
}
