//! What the log says of something that was denied, and what would permit it.

use super::network::LOGIN_PORTS;
use crate::model::event::{Event, Kind};
use crate::model::learned::Admission;
use crate::model::net::{Destination, Service};
use crate::model::plan::{Decision, Egress, NetworkPlan};
use crate::model::tally::{Flood, Subject};

/// The narrowest `allow` entry for a destination.
fn narrowest_entry(to: Destination) -> String {
    if matches!(to.service(), Service::Port(_, 1..)) { to.to_string() } else { to.address.to_string() }
}

fn packets(plan: &NetworkPlan, admissions: &[Admission], to: Destination, event: Event) -> Event {
    let name = admissions.iter().rfind(|entry| entry.address == to.address).map(|entry| &entry.name);
    let (text, allow) = match (plan.decide(to.address, to.service(), &[]), name) {
        (Decision::ByName, Some(name)) if plan.allows_name(name) => {
            (Some("the DNS answer had expired; a new lookup allows the address again"), None)
        }
        (Decision::ByName, Some(name)) => (None, Some(name.to_string())),
        // Never suggested: it is how an agent would take over the node or the router.
        (Decision::Local(_), _)
            if plan.never_leased.contains(&to.address) && LOGIN_PORTS.contains(&to.port) =>
        {
            (Some("SSH or the web UI of a node or a router"), None)
        }
        (Decision::ByName | Decision::NoInternet | Decision::Local(_), _) => {
            (None, Some(narrowest_entry(to)))
        }
        (Decision::OtherResolver, _) => {
            (Some("other DNS servers are blocked; agentguard answers the container's DNS"), None)
        }
        (Decision::NotUnicast, _) => (Some("broadcast and multicast are always blocked"), None),
        _ => (None, None),
    };
    Event {
        destination: Some(to),
        name: name.map(ToString::to_string),
        text: text.map(String::from),
        allow,
        ..event
    }
}

pub fn event(plan: &NetworkPlan, admissions: &[Admission], time: i64, subject: Subject, count: u64) -> Event {
    let event = Event { count: Some(count), ..Event::new(time, Kind::Blocked) };
    let about = |text: &str| Event { text: Some(text.into()), ..event.clone() };
    match subject {
        Subject::To(to) => packets(plan, admissions, to, event),
        Subject::Lookup(Some(name)) => {
            let allow = if plan.egress == Egress::Learn { None } else { Some(name.to_string()) };
            Event { kind: Kind::Lookup, name: Some(name.to_string()), allow, ..event }
        }
        Subject::Lookup(None) => Event { kind: Kind::Lookup, ..about("not a host name") },
        Subject::Forged => about("frames with a forged address, or of a type that is always blocked"),
    }
}

pub fn flood(time: i64, Flood { unlisted, throttled }: Flood) -> Event {
    let mut event = Event::new(time, Kind::Flood);
    let mut parts = Vec::new();
    if unlisted > 0 {
        event.count = Some(unlisted);
        parts.push("too many blocked attempts to list them all");
    }
    if throttled {
        parts.push("DNS queries over the rate limit were dropped");
    }
    Event { text: Some(parts.join("; ")), ..event }
}
