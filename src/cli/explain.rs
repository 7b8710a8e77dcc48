//! `agentguard explain`

use anyhow::Result;

use agentguard_admin::explain::decision::{Layer, LayerVerdict};
use agentguard_admin::explain::explanation::{ExampleFlow, TargetState, explain};
use agentguard_plan::model::duration::format_remaining;
use agentguard_plan::policy::AccessEntry;
use agentguard_pve::id::Vmid;
use agentguard_sys::clock;

use super::output::{OutputFormat, Passed, coloured, serialized_name, table};

fn layer_name(vmid: Vmid, layer: &LayerVerdict) -> String {
    match layer.layer {
        Layer::Guest => format!("{vmid}.fw"),
        Layer::Host => "host.fw".into(),
        Layer::Agentguard => "agentguard".into(),
    }
}

pub fn run(vmid: Vmid, target: &AccessEntry, out: OutputFormat) -> Result<Passed> {
    let result = explain(vmid, target)?;
    let ping = if result.is_ping { "ping to " } else { "" };
    let verdict = match result.state {
        TargetState::Partial => "partly open".into(),
        TargetState::Whole(state) => serialized_name(state),
    };
    let time_left = result.expires.map_or(String::new(), |until| {
        format!(" for another {}", format_remaining(until - clock::now()))
    });
    let mut lines = vec![coloured(
        format!("CT {vmid}: {ping}{target} is {verdict}{time_left}"),
        result.is_open(),
    )];
    if result.parts.is_empty() {
        let row = |layer: &LayerVerdict| {
            [
                layer_name(vmid, layer),
                serialized_name(layer.reach.state),
                layer.reach.because.clone(),
            ]
        };
        lines.extend(table(
            ["LAYER", "STATE", "BECAUSE"],
            result.layers.iter().map(row),
        ));
    } else {
        let row = |part: &ExampleFlow| {
            [
                part.example.clone(),
                serialized_name(part.state),
                layer_name(vmid, &part.decider),
                part.decider.reach.because.clone(),
            ]
        };
        lines.extend(table(
            ["EXAMPLE", "STATE", "LAYER", "BECAUSE"],
            result.parts.iter().map(row),
        ));
    }
    out.show(&result, lines)?;
    Ok(Passed(result.is_open()))
}
