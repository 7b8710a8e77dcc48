//! The `explain` command. Combines the verdicts on all flows of a target.

use agentguard_guard::gather;
use agentguard_plan::model::entries::AllowEntry;
use agentguard_plan::model::name::Domain;
use agentguard_plan::model::net::Protocol;
use agentguard_plan::policy::{AccessEntry, DomainEntry};
use agentguard_pve::firewall::ReachState;
use agentguard_pve::id::Vmid;
use agentguard_sys::clock;
use anyhow::{Context, Result, bail};
use serde::Serialize;

use crate::explain::decision::{Layer, LayerVerdict, deciding_layer};
use crate::explain::network_state::{FlowVerdict, NetworkState};
use crate::explain::situation_at;

/// The state of a target, which may cover several flows.
#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum TargetState {
    /// Some flows are open and others are not.
    Partial,
    #[serde(untagged)]
    Whole(ReachState),
}

/// One example of the flows that a single rule decides.
#[derive(Serialize)]
pub struct ExampleFlow {
    pub example: String,
    pub state: ReachState,
    pub layers: Vec<LayerVerdict>,
    #[serde(skip)]
    pub decider: LayerVerdict,
}

/// The result of `explain`.
#[derive(Serialize)]
pub struct Explanation {
    pub vmid: Vmid,
    pub target: String,
    /// Whether the target was evaluated as a ping.
    #[serde(skip)]
    pub is_ping: bool,
    pub state: TargetState,
    /// When the state changes because a temporary entry expires, in seconds since the epoch.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub expires: Option<i64>,
    pub decided_by: Layer,
    pub layers: Vec<LayerVerdict>,
    /// Empty if one rule decides the whole target.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub parts: Vec<ExampleFlow>,
}

impl Explanation {
    pub fn is_open(&self) -> bool {
        self.state == TargetState::Whole(ReachState::Open)
    }

    fn of_layers(vmid: Vmid, target: &AccessEntry, layers: &[LayerVerdict]) -> Result<Self> {
        let decider = deciding_layer(layers).context("no layer has an answer")?;
        Ok(Self {
            vmid,
            target: target.to_string(),
            is_ping: matches!(target, AccessEntry::Allow(entry) if entry.allows_all_protocols()),
            state: TargetState::Whole(decider.reach.state),
            expires: None,
            decided_by: decider.layer,
            layers: layers.to_vec(),
            parts: Vec::new(),
        })
    }

    /// Picks one example flow for each rule that decides part of the target.
    fn of_parts(vmid: Vmid, target: &AccessEntry, parts: &[FlowVerdict]) -> Result<Self> {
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
        let (first, _) = *examples
            .iter()
            .min_by_key(|(part, _)| part.state() == ReachState::Open)
            .context("no layer has an answer")?;
        let whole = Self::of_layers(vmid, target, &first.layers)?;
        if examples.len() == 1 {
            return Ok(whole);
        }
        let states = || examples.iter().map(|(part, _)| part.state());
        let state = if states().all(|state| state == first.state()) {
            TargetState::Whole(first.state())
        } else if states().any(|state| state == ReachState::Open) {
            TargetState::Partial
        } else {
            TargetState::Whole(ReachState::Unknown)
        };
        let parts = examples.iter().map(|&(part, decider)| ExampleFlow {
            example: part.flow.to_string(),
            state: part.state(),
            layers: part.layers.clone(),
            decider: decider.clone(),
        });
        Ok(Self {
            state,
            parts: parts.collect(),
            ..whole
        })
    }
}

/// Explains `target`. An address entry is evaluated as TCP unless it specifies UDP, and as a ping
/// if it has neither a port nor a protocol.
pub fn explain(vmid: Vmid, target: &AccessEntry) -> Result<Explanation> {
    let (node, container) = (gather::node()?, gather::guarded_container(vmid)?);
    let now = clock::now();
    let situation = situation_at(&node, &container, None, now)?;
    let mut explanation = explain_in(&situation, target)?;
    for deadline in situation.stored_plan.deadlines_after(now) {
        let later = situation_at(&node, &container, None, deadline)?;
        if explain_in(&later, target)?.state != explanation.state {
            explanation.expires = Some(deadline);
            break;
        }
    }
    Ok(explanation)
}

fn explain_in(situation: &NetworkState, target: &AccessEntry) -> Result<Explanation> {
    let vmid = situation.plan.vmid;
    let mut parts = match *target {
        AccessEntry::Name(DomainEntry::Domain(ref domain)) => {
            let Domain::Exact(name) = domain.without_port() else {
                bail!("{target} matches several names; give one of them")
            };
            let layer = situation
                .disconnection(None)
                .unwrap_or_else(|| situation.name(name, domain.port()));
            return Explanation::of_layers(vmid, target, &[layer]);
        }
        AccessEntry::Name(_) => bail!("{target} matches several names; give one of them"),
        AccessEntry::Allow(entry) if entry.allows_all_protocols() => situation.pings(entry.net),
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
    Explanation::of_parts(vmid, target, &parts)
}
