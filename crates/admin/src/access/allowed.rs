//! Reports what still blocks an entry after `allow`.

use agentguard_plan::command;
use agentguard_plan::model::entries::{AllowEntry, Inbound};
use agentguard_plan::model::finding::{Finding, Id, Severity};
use agentguard_plan::model::fix::{CommandLine, Fix};
use agentguard_plan::model::name::Domain;
use agentguard_plan::model::net::{Destination, Net, Protocol, Service};
use agentguard_plan::model::plan::{Decision, Egress};
use agentguard_plan::model::text::join_commas;
use agentguard_plan::policy::{AccessEntry, DomainEntry};
use agentguard_pve::firewall::{Cause, ReachState};

use super::revoked::revoke_command;
use crate::explain::decision::{Flow, Layer, LayerVerdict, deciding_layer, nic_for};
use crate::explain::network_state::{FlowVerdict, NetworkState};

/// Returns the command that inserts an ACCEPT rule for exactly this entry at the top of the
/// firewall file that blocks it.
fn accept_rule(
    situation: &NetworkState,
    layer: &LayerVerdict,
    entry: AllowEntry,
    flow: Flow,
) -> Option<CommandLine> {
    if layer.reach.cause == Cause::Blacklist || layer.reach.cause == Cause::NotLoaded {
        return None;
    }
    let node = &situation.node_name;
    let guest = format!("/nodes/{node}/lxc/{}/firewall/rules", situation.plan.vmid);
    let create = command!["pvesh", "create"];
    let mut rule = if layer.layer == Layer::Host {
        let nic = nic_for(&situation.plan, flow.peer)?;
        let container_ip = situation.container_address(nic);
        if nic.address.is_none() && !situation.leases.contains(&container_ip) {
            return None;
        }
        create
            .args([format!("/nodes/{node}/firewall/rules")])
            .args([
                "--type",
                "in",
                "--source",
                &container_ip.to_string(),
                "--dest",
                &flow.peer.to_string(),
            ])
    } else if flow.inbound {
        create.args([
            guest.as_str(),
            "--type",
            "in",
            "--source",
            &entry.net.to_string(),
        ])
    } else {
        create.args([
            guest.as_str(),
            "--type",
            "out",
            "--dest",
            &entry.net.to_string(),
        ])
    };
    if let Service::Port(protocol, _) = flow.service
        && !entry.allows_all_protocols()
    {
        rule = rule.args(["--proto", &protocol.to_string()]);
    }
    if let Some(ports) = entry.ports {
        rule = rule.args(["--dport", &ports.to_string().replace('-', ":")]);
    }
    Some(rule.args(["--action", "ACCEPT", "--enable", "1"]))
}

fn shadowed(
    situation: &NetworkState,
    entry: AllowEntry,
    flow: Flow,
    layer: &LayerVerdict,
    severity: Severity,
) -> Finding {
    let reach = &layer.reach;
    let verb = if reach.state == ReachState::Blocked {
        "blocks"
    } else {
        "may block"
    };
    let mut finding = Finding::new(
        severity,
        Id::Shadowed,
        format!("Proxmox's firewall {verb} {flow}"),
    );
    if let Some(file) = &reach.file {
        finding = finding.at(file, reach.line);
    }
    let fix = accept_rule(situation, layer, entry, flow);
    finding.because(&reach.because).fix(fix.map_or_else(
        || Fix::advice("change that in Proxmox's firewall"),
        Fix::from,
    ))
}

/// Reports the Proxmox firewall rule that blocks a packet which agentguard's rules allow.
pub fn blocking_proxmox_rule(situation: &NetworkState, to: Destination) -> Option<Finding> {
    let flow = Flow {
        inbound: false,
        peer: to.address,
        service: to.service(),
    };
    let layers = situation.layers(flow);
    let layer = deciding_layer(&layers)
        .filter(|layer| !layer.is_agentguard() && layer.reach.state == ReachState::Blocked)?;
    let finding = shadowed(
        situation,
        AllowEntry::dns(to.address.into()),
        flow,
        layer,
        Severity::Refuse,
    );
    // A rule for only the probe's target would make the probe pass without fixing the problem.
    Some(if to.port == 53 {
        finding
    } else {
        finding.fix("let the container's internet traffic pass in Proxmox's firewall")
    })
}

/// Builds the finding for traffic that agentguard blocks regardless of the entry.
fn always_blocked(
    situation: &NetworkState,
    opening: &AccessEntry,
    part: &FlowVerdict,
    severity: Severity,
) -> Finding {
    let plan = &situation.plan;
    let vmid = plan.vmid;
    let flow = part.flow;
    let undo = revoke_command(vmid, opening);
    let fix = match plan.decide(flow.peer, flow.service, &[]) {
        Decision::NoNic => command!["agentguard", "check", vmid].into(),
        Decision::OtherResolver if !flow.inbound && !situation.is_itself(flow.peer) => {
            let ask = command!["agentguard", "set", vmid, "--dns", flow.peer];
            if severity == Severity::Refuse {
                Fix::run_all("", [ask, undo])
            } else {
                ask.into()
            }
        }
        _ => undo.into(),
    };
    let finding =
        Finding::new(severity, Id::NotOpen, format!("{flow} stays blocked")).key(opening.key());
    let because = deciding_layer(&part.layers).map(|layer| layer.reach.because.clone());
    Finding {
        because,
        fix: (severity == Severity::Refuse).then_some(fix),
        ..finding
    }
}

fn obstacles(situation: &NetworkState, opening: &AccessEntry, entry: AllowEntry) -> Vec<Finding> {
    let parts = situation.flow_verdicts(entry, matches!(opening, AccessEntry::Inbound(_)));
    let is_all_blocked = parts.iter().all(|part| part.state() == ReachState::Blocked);
    let is_udp = |part: &FlowVerdict| matches!(part.flow.service, Service::Port(Protocol::Udp, _));
    let mut findings = Vec::new();
    let mut reasons = Vec::new();
    for part in parts.iter().filter(|part| part.state() != ReachState::Open) {
        let Some(layer) = deciding_layer(&part.layers) else {
            continue;
        };
        let reason = (
            &layer.reach,
            is_udp(part) && !layer.is_agentguard() && !entry.allows_all_protocols(),
        );
        if reasons.contains(&reason) {
            continue;
        }
        reasons.push(reason);
        if part.state() == ReachState::Unknown && layer.is_agentguard() {
            findings.push(
                Finding::warn(Id::Unchecked, "only part of the entry was checked")
                    .because(&layer.reach.because),
            );
        } else if layer.is_agentguard() && is_all_blocked {
            return vec![always_blocked(situation, opening, part, Severity::Refuse)];
        } else if layer.is_agentguard() {
            // An entry for a whole host is not meant to include its DHCP port, so do not warn about
            // that.
            if entry.ports.is_some() {
                findings.push(always_blocked(situation, opening, part, Severity::Warn));
            }
        } else {
            // Only warn if the entry includes this flow incidentally: UDP along with TCP, or the
            // node along with its network.
            let is_incidental = (is_udp(part) && entry.protocol.is_none())
                || (layer.layer == Layer::Host && entry.net.prefix() < 32 && !is_all_blocked);
            let severity = if is_incidental || part.state() == ReachState::Unknown {
                Severity::Warn
            } else {
                Severity::Refuse
            };
            findings.push(shadowed(situation, entry, part.flow, layer, severity));
        }
    }
    findings
}

/// Reports a wider `inbound` entry for the same ports, which makes the source restriction of
/// `asked` ineffective.
fn wider_inbound(
    situation: &NetworkState,
    asked: Inbound,
    all_asked: &[AccessEntry],
) -> Option<Finding> {
    let inbound = &situation.stored_plan.inbound;
    let is_wider = |entry: &Inbound| {
        entry.from.prefix() < asked.from.prefix()
            && entry.as_allow_entry().overlaps(asked.as_allow_entry())
            && !all_asked.contains(&AccessEntry::Inbound(*entry))
    };
    let widest = inbound
        .iter()
        .copied()
        .filter(is_wider)
        .min_by_key(|entry| entry.from.prefix())?;

    let mut narrowed = Vec::new();
    for entry in inbound {
        if is_wider(entry) {
            narrowed.extend(
                entry
                    .ports
                    .without(asked.ports)
                    .map(|ports| Inbound { ports, ..*entry }),
            );
        } else {
            narrowed.push(*entry);
        }
    }
    // Add the requested entries, which were not saved if a wider entry covered them.
    for opening in all_asked {
        if let AccessEntry::Inbound(entry) = opening
            && !narrowed.contains(entry)
        {
            narrowed.push(*entry);
        }
    }
    // Put entries without `from` last, because one that precedes an entry with `from` is rejected
    // as ambiguous.
    narrowed.sort_by_key(|entry| entry.from == Net::ALL);
    let port = Inbound {
        from: Net::ALL,
        ..asked
    };
    let finding = if widest.from == Net::ALL {
        Finding::refuse(
            Id::StillOpen,
            format!("inbound {port} is still open to all"),
        )
    } else {
        Finding::warn(
            Id::StillOpen,
            format!("inbound {port} is still open to all of {}", widest.from),
        )
    };
    let fix = command![
        "agentguard",
        "set",
        situation.plan.vmid,
        "--inbound",
        join_commas(narrowed)
    ];
    Some(
        finding
            .key("inbound")
            .because(format!("`inbound` also has the entry `{widest}`"))
            .fix(fix),
    )
}

fn name_obstacle(situation: &NetworkState, entry: &DomainEntry) -> Option<Finding> {
    let vmid = situation.plan.vmid;
    if situation.plan.egress == Egress::None {
        let finding = Finding::refuse(Id::NotOpen, format!("{entry} stays blocked")).key("egress");
        let fix = command!["agentguard", "set", vmid, "--egress", "allowlist"];
        return Some(
            finding
                .because("with egress = \"none\" the container has no internet")
                .fix(fix),
        );
    }
    if let Some(finding) = &situation.service_down {
        return Some(Finding {
            severity: Severity::Refuse,
            ..finding.clone()
        });
    }
    let DomainEntry::Domain(domain) = entry else {
        return None;
    };
    let Domain::Exact(name) = domain.without_port() else {
        return None;
    };
    if situation.plan.has_secret_for(name) {
        return None;
    }
    let port = domain.port().unwrap_or(443);
    let address = *situation.local_addresses_of(name)?.first()?;
    let finding = Finding::refuse(
        Id::NotOpen,
        format!("{name} last resolved to {address}, which is blocked as local"),
    );
    Some(finding.fix(command![
        "agentguard",
        "allow",
        vmid,
        format!("{address}:{port}/tcp")
    ]))
}

/// Returns a finding for each obstacle that still blocks one of the newly allowed entries.
pub fn after_allow(situation: &NetworkState, openings: &[AccessEntry]) -> Vec<Finding> {
    let mut findings = Vec::new();
    for opening in openings {
        let found = match opening {
            AccessEntry::Allow(entry) => obstacles(situation, opening, *entry),
            AccessEntry::Inbound(entry) => {
                let mut found = obstacles(situation, opening, entry.as_allow_entry());
                if found.is_empty() {
                    found.extend(wider_inbound(situation, *entry, openings));
                }
                found
            }
            AccessEntry::Name(entry) => name_obstacle(situation, entry).into_iter().collect(),
        };
        for finding in found {
            if !findings.contains(&finding) {
                findings.push(finding);
            }
        }
    }
    findings
}
