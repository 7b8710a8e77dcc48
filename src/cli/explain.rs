//! `agentguard explain`

use anyhow::{Context, Result, bail};
use serde_json::json;

use agentguard_admin::explain::decision::{LayerVerdict, deciding_layer};
use agentguard_admin::explain::network_state::FlowVerdict;
use agentguard_admin::explain::situation_of;
use agentguard_plan::model::entries::AllowEntry;
use agentguard_plan::model::name::Domain;
use agentguard_plan::model::net::Protocol;
use agentguard_plan::policy::{AccessEntry, DomainEntry};
use agentguard_pve::firewall::ReachState;
use agentguard_pve::id::Vmid;

use super::output::{OutputFormat, Passed, coloured, serialized_name, table};

fn layer_name(vmid: Vmid, layer: &LayerVerdict) -> String {
    match layer.layer {
        "guest" => format!("{vmid}.fw"),
        "host" => "host.fw".into(),
        name => name.into(),
    }
}

/// Prints a single verdict for the whole target, with one row per firewall layer.
fn show_layers(
    vmid: Vmid,
    target: &AccessEntry,
    what: &str,
    layers: &[LayerVerdict],
    out: OutputFormat,
) -> Result<Passed> {
    let decider = deciding_layer(layers).context("no layer has an answer")?;
    let state = decider.reach.state;
    let is_open = state == ReachState::Open;
    let row = |layer: &LayerVerdict| {
        [
            layer_name(vmid, layer),
            serialized_name(layer.reach.state),
            layer.reach.because.clone(),
        ]
    };
    let mut lines = vec![coloured(
        format!("CT {vmid}: {what} is {}", serialized_name(state)),
        is_open,
    )];
    lines.extend(table(["LAYER", "STATE", "BECAUSE"], layers.iter().map(row)));
    let json = json!({ "vmid": vmid, "target": target.to_string(), "state": state, "decided_by": decider.layer, "layers": layers });
    out.show(json, lines)?;
    Ok(Passed(is_open))
}

/// Prints one example flow for each rule that decides part of the target.
fn show_parts(
    vmid: Vmid,
    target: &AccessEntry,
    what: &str,
    parts: &[FlowVerdict],
    out: OutputFormat,
) -> Result<Passed> {
    let mut examples: Vec<(&FlowVerdict, &LayerVerdict)> = Vec::new();
    for part in parts {
        if let Some(decider) = deciding_layer(&part.layers)
            && !examples
                .iter()
                .any(|(_, known)| known.reach == decider.reach)
        {
            examples.push((part, decider));
        }
    }
    let (first, decider) = *examples
        .iter()
        .min_by_key(|(part, _)| part.state() == ReachState::Open)
        .context("no layer has an answer")?;
    if examples.len() == 1 {
        return show_layers(vmid, target, what, &first.layers, out);
    }
    let is_uniform = examples
        .iter()
        .all(|(part, _)| part.state() == first.state());
    let is_open = first.state() == ReachState::Open;
    let (state, verdict) = if is_uniform {
        (
            serialized_name(first.state()),
            serialized_name(first.state()),
        )
    } else if examples
        .iter()
        .any(|(part, _)| part.state() == ReachState::Open)
    {
        ("partial".into(), "partly open".into())
    } else {
        (
            serialized_name(ReachState::Unknown),
            serialized_name(ReachState::Unknown),
        )
    };
    let row = |(part, layer): &(&FlowVerdict, &LayerVerdict)| {
        [
            part.flow.to_string(),
            serialized_name(part.state()),
            layer_name(vmid, layer),
            layer.reach.because.clone(),
        ]
    };
    let mut lines = vec![coloured(format!("CT {vmid}: {what} is {verdict}"), is_open)];
    lines.extend(table(
        ["EXAMPLE", "STATE", "LAYER", "BECAUSE"],
        examples.iter().map(row),
    ));
    let part = |(part, _): &(&FlowVerdict, &LayerVerdict)| json!({ "example": part.flow.to_string(), "state": part.state(), "layers": part.layers });
    let json = json!({
        "vmid": vmid,
        "target": target.to_string(),
        "state": state,
        "decided_by": decider.layer,
        "layers": first.layers,
        "parts": examples.iter().map(part).collect::<Vec<_>>(),
    });
    out.show(json, lines)?;
    Ok(Passed(is_open))
}

/// Explains `target`. An address entry is evaluated as TCP unless it specifies UDP, and as a ping
/// if it has neither a port nor a protocol.
pub fn run(vmid: Vmid, target: &AccessEntry, out: OutputFormat) -> Result<Passed> {
    let situation = situation_of(vmid, None)?;
    let mut what = target.to_string();
    let mut parts = match *target {
        AccessEntry::Name(DomainEntry::Domain(ref domain)) => {
            let Domain::Exact(name) = domain.without_port() else {
                bail!("{target} matches several names; give one of them")
            };
            let layer = situation
                .disconnection(None)
                .unwrap_or_else(|| situation.name(name, domain.port()));
            return show_layers(vmid, target, &what, &[layer], out);
        }
        AccessEntry::Name(_) => bail!("{target} matches several names; give one of them"),
        AccessEntry::Allow(entry) if entry.allows_all_protocols() => {
            what = format!("ping to {entry}");
            situation.pings(entry.net)
        }
        AccessEntry::Allow(entry) => situation.flow_verdicts(
            AllowEntry {
                protocol: entry.protocol.or(Some(Protocol::Tcp)),
                ..entry
            },
            false,
        ),
        AccessEntry::Inbound(entry) => situation.flow_verdicts(entry.as_allow_entry(), true),
    };
    for part in &mut parts {
        if let Some(layer) = situation.disconnection(Some(part.flow.peer)) {
            part.layers = vec![layer];
        }
    }
    show_parts(vmid, target, &what, &parts, out)
}
