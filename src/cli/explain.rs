//! `agentguard explain`

use anyhow::{Result, bail, ensure};
use serde_json::json;

use super::output::{Output, Passed, coloured, table, word};
use crate::commands::explain::{explain, explain_name};
use crate::judge::explain::{Flow, Layer, deciding};
use crate::model::name::Domain;
use crate::model::net::{AllowEntry, Net, Protocol, Service};
use crate::policy::{DomainEntry, Opening};
use crate::pve::firewall::State;
use crate::pve::id::Vmid;

/// The one connection that an entry describes: TCP unless it says UDP, and a ping if it has no port.
fn flow(entry: AllowEntry, inbound: bool) -> Result<Flow> {
    if inbound && entry.net == Net::ALL {
        bail!("give the source address too, as in --inbound '3000 from 192.168.1.20'");
    }
    ensure!(entry.net.prefix() == 32, "{} is a network; name one address in it", entry.net);
    let service = match (entry.ports, entry.protocol) {
        (Some(ports), _) if ports.first() != ports.last() => bail!("{ports} is a range; name one port in it"),
        (Some(ports), protocol) => Service::Port(protocol.unwrap_or(Protocol::Tcp), ports.first()),
        (None, Some(protocol)) => bail!("name a port too, as in {}:443/{protocol}", entry.net),
        (None, None) => Service::Other,
    };
    Ok(Flow { inbound, peer: entry.net.first(), service })
}

pub fn run(vmid: Vmid, target: &Opening, out: Output) -> Result<Passed> {
    let (what, layers) = match *target {
        Opening::Allow(entry) if entry.ports.is_none() => {
            (format!("ping to {entry}"), explain(vmid, flow(entry, false)?)?)
        }
        Opening::Name(DomainEntry::Domain(Domain::Exact(ref name))) => {
            (name.to_string(), explain_name(vmid, name)?)
        }
        Opening::Name(_) => bail!("{target} matches several names; give one of them"),
        Opening::Allow(entry) => (entry.to_string(), explain(vmid, flow(entry, false)?)?),
        Opening::Inbound(entry) => (target.to_string(), explain(vmid, flow(entry.as_allow_entry(), true)?)?),
    };
    let Some(decider) = deciding(&layers) else { bail!("no layer has an answer") };
    let state = decider.reach.state;
    let is_open = state == State::Open;
    let row = |Layer { layer, reach }: &Layer| {
        let name = match *layer {
            "guest" => format!("{vmid}.fw"),
            "host" => "host.fw".into(),
            ours => ours.into(),
        };
        [name, word(reach.state), reach.because.clone()]
    };
    let mut lines = vec![coloured(format!("CT {vmid}: {what} is {}", word(state)), is_open)];
    lines.extend(table(["LAYER", "STATE", "BECAUSE"], layers.iter().map(row)));
    let json = json!({ "vmid": vmid, "target": target.to_string(), "state": state, "decided_by": decider.layer, "layers": layers });
    out.show(json, lines)?;
    Ok(Passed(is_open))
}
