//! `agentguard explain`

use anyhow::{Context, Result, bail};
use serde_json::json;

use agentguard_admin::explain::decision::{Layer, deciding};
use agentguard_admin::explain::situation::Part;
use agentguard_admin::explain::situation_of;
use agentguard_plan::model::entries::AllowEntry;
use agentguard_plan::model::name::Domain;
use agentguard_plan::model::net::Protocol;
use agentguard_plan::policy::{DomainEntry, Opening};
use agentguard_pve::firewall::State;
use agentguard_pve::id::Vmid;

use super::output::{Output, Passed, coloured, table, word};

fn layer_name(vmid: Vmid, layer: &Layer) -> String {
    match layer.layer {
        "guest" => format!("{vmid}.fw"),
        "host" => "host.fw".into(),
        name => name.into(),
    }
}

/// Prints a single verdict for the whole target, with one row per firewall layer.
fn show_layers(
    vmid: Vmid,
    target: &Opening,
    what: &str,
    layers: &[Layer],
    out: Output,
) -> Result<Passed> {
    let decider = deciding(layers).context("no layer has an answer")?;
    let state = decider.reach.state;
    let is_open = state == State::Open;
    let row = |layer: &Layer| {
        [
            layer_name(vmid, layer),
            word(layer.reach.state),
            layer.reach.because.clone(),
        ]
    };
    let mut lines = vec![coloured(
        format!("CT {vmid}: {what} is {}", word(state)),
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
    target: &Opening,
    what: &str,
    parts: &[Part],
    out: Output,
) -> Result<Passed> {
    let mut examples: Vec<(&Part, &Layer)> = Vec::new();
    for part in parts {
        if let Some(decider) = deciding(&part.layers)
            && !examples
                .iter()
                .any(|(_, known)| known.reach == decider.reach)
        {
            examples.push((part, decider));
        }
    }
    let (first, decider) = *examples
        .iter()
        .min_by_key(|(part, _)| part.state() == State::Open)
        .context("no layer has an answer")?;
    if examples.len() == 1 {
        return show_layers(vmid, target, what, &first.layers, out);
    }
    let is_uniform = examples
        .iter()
        .all(|(part, _)| part.state() == first.state());
    let is_open = first.state() == State::Open;
    let (state, verdict) = if is_uniform {
        (word(first.state()), word(first.state()))
    } else if examples.iter().any(|(part, _)| part.state() == State::Open) {
        ("partial".into(), "partly open".into())
    } else {
        (word(State::Unknown), word(State::Unknown))
    };
    let row = |(part, layer): &(&Part, &Layer)| {
        [
            part.flow.to_string(),
            word(part.state()),
            layer_name(vmid, layer),
            layer.reach.because.clone(),
        ]
    };
    let mut lines = vec![coloured(format!("CT {vmid}: {what} is {verdict}"), is_open)];
    lines.extend(table(
        ["EXAMPLE", "STATE", "LAYER", "BECAUSE"],
        examples.iter().map(row),
    ));
    let part = |(part, _): &(&Part, &Layer)| json!({ "example": part.flow.to_string(), "state": part.state(), "layers": part.layers });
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
pub fn run(vmid: Vmid, target: &Opening, out: Output) -> Result<Passed> {
    let situation = situation_of(vmid, None)?;
    let mut what = target.to_string();
    let mut parts = match *target {
        Opening::Name(DomainEntry::Domain(ref domain)) => {
            let Domain::Exact(name) = domain.without_port() else {
                bail!("{target} matches several names; give one of them")
            };
            let layer = situation
                .disconnection(None)
                .unwrap_or_else(|| situation.name(name, domain.port()));
            return show_layers(vmid, target, &what, &[layer], out);
        }
        Opening::Name(_) => bail!("{target} matches several names; give one of them"),
        Opening::Allow(entry) if entry.is_whole() => {
            what = format!("ping to {entry}");
            situation.pings(entry.net)
        }
        Opening::Allow(entry) => situation.parts(
            AllowEntry {
                protocol: entry.protocol.or(Some(Protocol::Tcp)),
                ..entry
            },
            false,
        ),
        Opening::Inbound(entry) => situation.parts(entry.as_allow_entry(), true),
    };
    for part in &mut parts {
        if let Some(layer) = situation.disconnection(Some(part.flow.peer)) {
            part.layers = vec![layer];
        }
    }
    show_parts(vmid, target, &what, &parts, out)
}
