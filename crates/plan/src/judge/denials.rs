//! Builds the log events for denied traffic, and suggests the policy entry that would allow it.

use std::net::{IpAddr, Ipv4Addr};

use super::fixes;
use crate::command;
use crate::model::denial_counts::{DenialSubject, Flood, Forgery};
use crate::model::entries::{AllowEntry, Inbound};
use crate::model::event::{Event, EventKind};
use crate::model::learned::LearnedState;
use crate::model::net::{Destination, Port, Ports, Protocol, Service};
use crate::model::plan::{Decision, Egress, FAKE_IP_RANGE, NetworkPlan, NicPlan};
use crate::model::text::join;

/// The login ports of Proxmox and common routers: SSH, telnet, web interfaces, SPICE and Winbox.
const LOGIN_PORTS: [u16; 12] = [
    22, 23, 80, 443, 2222, 3128, 8006, 8007, 8080, 8291, 8443, 10443,
];
const LOGIN_NOTE: &str = "a login of a node or a router";
const ADMIN_NOTE: &str = "an admin's machine";

fn with_text(text: impl Into<String>, event: Event) -> Event {
    Event {
        text: Some(text.into()),
        ..event
    }
}

/// Suggests an `allow` entry, unless it would give an agent access to a whole host, to a login on
/// the node or router, or to the admin's machine.
fn suggest(plan: &NetworkPlan, known: &LearnedState, to: Destination, event: Event) -> Event {
    let has_used_ssh = known
        .sessions
        .iter()
        .any(|session| *session.peer.ip() == to.address && session.own_port == 22);
    if !matches!(to.service(), Service::Port(_, 1..)) {
        event
    } else if plan.never_leased.contains(&to.address) && LOGIN_PORTS.contains(&to.port) {
        with_text(LOGIN_NOTE, event)
    } else if has_used_ssh && !plan.never_leased.contains(&to.address) {
        with_text(
            "this machine has used its SSH port, and may be an admin's",
            event,
        )
    } else {
        Event {
            allow: Some(to.to_string()),
            ..event
        }
    }
}

/// Hosts and ports for which no `allow` entry is suggested. They are known only when the log is
/// read.
pub struct ProtectedHosts {
    pub admins: Vec<IpAddr>,
    pub nodes: Vec<Ipv4Addr>,
    pub ssh_ports: Vec<u16>,
}

/// Removes the suggestion from a stored event if that suggestion is now known to be unsafe.
pub fn withdraw_unsafe_suggestion(event: Event, protected: &ProtectedHosts) -> Event {
    let entry = event
        .allow
        .as_ref()
        .and_then(|entry| entry.parse::<AllowEntry>().ok());
    let (Some(entry), Some(to)) = (entry, event.destination) else {
        return event;
    };
    let withheld = Event {
        allow: None,
        ..event.clone()
    };
    let is_login = LOGIN_PORTS.contains(&to.port) || protected.ssh_ports.contains(&to.port);
    if entry.ports.is_none() {
        withheld
    } else if protected.nodes.contains(&to.address) && is_login {
        with_text(LOGIN_NOTE, withheld)
    } else if protected.admins.contains(&to.address.into()) {
        with_text(ADMIN_NOTE, withheld)
    } else {
        event
    }
}

/// Explains a blocked fake address that a router's transparent proxy returned for a name.
fn proxied(plan: &NetworkPlan, event: Event) -> Event {
    let public = join(plan.public.iter().chain([&FAKE_IP_RANGE])).replace(' ', "");
    let fix = fixes::set(plan.vmid, ["--public", &public]).to_string();
    let text = format!(
        "routers with a transparent proxy answer names from {FAKE_IP_RANGE}, which counts as local"
    );
    Event {
        fix: Some(fix),
        ..with_text(text, event)
    }
}

fn outgoing(plan: &NetworkPlan, known: &LearnedState, to: Destination, event: Event) -> Event {
    let name = known
        .addresses
        .iter()
        .rfind(|entry| entry.address == to.address)
        .map(|entry| &entry.name);
    let event = Event {
        destination: Some(to),
        name: name.map(ToString::to_string),
        ..event
    };
    let has_fixed_address = plan.nics.iter().any(|nic| nic.address.is_some());
    match (plan.decide(to.address, to.service(), &[]), name) {
        (Decision::OnlyProxied, _) if to.protocol == Protocol::Udp.number() => with_text(
            "QUIC is blocked, since the proxy cannot check its name",
            event,
        ),
        (Decision::OnlyProxied, _) => with_text(
            "the connection did not go through the proxy; see `agentguard status`",
            event,
        ),
        (Decision::ByName, Some(name))
            if plan.opens_all_ports(name) || plan.ports_opened_by(name).contains(&to.port) =>
        {
            with_text(
                "the DNS answer had expired; a new lookup allows the address again",
                event,
            )
        }
        (Decision::ByName, Some(name))
            if plan.allows_name(name) || plan.egress == Egress::Strict =>
        {
            let is_tcp = to.protocol == Protocol::Tcp.number();
            Event {
                allow: is_tcp.then(|| format!("{name}:{}", to.port)),
                ..event
            }
        }
        (Decision::ByName, Some(name)) => Event {
            allow: Some(name.to_string()),
            ..event
        },
        (Decision::Local(FAKE_IP_RANGE), _) => proxied(plan, event),
        (Decision::ByName | Decision::NoInternet | Decision::Local(_), _) => {
            suggest(plan, known, to, event)
        }
        (Decision::OtherResolver, _) => with_text(
            "other DNS servers are blocked; agentguard answers the container's DNS",
            event,
        ),
        (Decision::DhcpPort, _) if to.port == 67 && has_fixed_address => with_text(
            "the container requests a DHCP lease, but its config has a static address",
            event,
        ),
        (Decision::NotUnicast, _) => with_text("broadcast and multicast are always blocked", event),
        (Decision::Resolver, _) => with_text("before its resolver was known", event),
        _ => event,
    }
}

/// Builds the event for a blocked inbound connection. `from` holds the client's address and the
/// container's port.
fn incoming(plan: &NetworkPlan, from: Destination, event: Event) -> Event {
    let mut event = Event {
        kind: EventKind::Inbound,
        ..event
    };
    if let Service::Port(protocol, port) = from.service()
        && let Some(port) = Port::new(port)
    {
        let entry = Inbound {
            ports: Ports::one(port),
            protocol,
            from: from.address.into(),
        };
        event.inbound = Some(entry);
        // A client on the internet is most likely a port scanner, so no fix is suggested for it.
        if !plan.nics.is_empty() && plan.local_net_of(from.address).is_some() {
            event.fix =
                Some(command!["agentguard", "allow", plan.vmid, "--inbound", entry].to_string());
        }
    }
    event
}

fn describe_forgery(
    plan: &NetworkPlan,
    known: &LearnedState,
    Forgery { from, to, source }: Forgery,
) -> String {
    let Some(nic) = plan.nics.iter().find(|nic| nic.mac == from) else {
        return format!("frames from the MAC address {from}, which is not in its config");
    };
    let learned_by = |nic: &NicPlan| {
        known
            .nics
            .iter()
            .find(|learned| learned.nic.index == nic.index)
    };
    let has_source = |nic: &NicPlan| {
        nic.address == Some(source)
            || learned_by(nic).is_some_and(|learned| learned.leases.contains(&source))
    };
    if !has_source(nic)
        && let Some(owner) = plan.nics.iter().find(|other| has_source(other))
    {
        return format!(
            "packets from {source}, the address of net{}, that left by net{}",
            owner.index, nic.index
        );
    }
    let learned = learned_by(nic);
    let is_leased = source.is_unspecified() || has_source(nic);
    let gateway_macs = learned.map_or(&[][..], |learned| &learned.gateway_macs);
    match (nic.address, nic.gateway) {
        (Some(configured), _) if configured != source => {
            format!("packets with the forged source {source}; the address in its config is {configured}")
        }
        (None, _) if !is_leased => {
            format!("packets with the forged source {source}, which no DHCP server was seen to give it")
        }
        (_, Some(gateway)) if to.is_unicast() && !gateway_macs.contains(&to) => {
            format!("packets for the internet that went to {to}, which is not its gateway {gateway}")
        }
        _ => {
            "packets with IP options, forged or too many DHCP requests, or sent before its gateway was known"
                .into()
        }
    }
}

/// Describes the effect of a full connection table for this IP protocol.
pub fn table_full_message(protocol: u8) -> &'static str {
    if protocol == Protocol::Udp.number() {
        "its table of 65,535 UDP flows was full, so replies to new ones were dropped"
    } else {
        "its table of 65,535 inbound connections was full, so new ones break when they idle"
    }
}

/// Builds the log event for `count` blocked attempts with the same subject.
pub fn event(
    plan: &NetworkPlan,
    known: &LearnedState,
    time: i64,
    subject: DenialSubject,
    count: u64,
) -> Event {
    let event = Event {
        count: Some(count),
        ..Event::new(time, EventKind::Blocked)
    };
    match subject {
        DenialSubject::To(to) => outgoing(plan, known, to, event),
        DenialSubject::From(from) => incoming(plan, from, event),
        DenialSubject::Lookup(Some(name)) => {
            let allow = if plan.egress == Egress::Learn {
                None
            } else {
                Some(name.to_string())
            };
            Event {
                kind: EventKind::Lookup,
                name: Some(name.to_string()),
                allow,
                ..event
            }
        }
        DenialSubject::Lookup(None) => Event {
            kind: EventKind::Lookup,
            ..with_text("not a host name", event)
        },
        DenialSubject::Forgery(frame) => with_text(describe_forgery(plan, known, frame), event),
        DenialSubject::Forged => with_text(
            "frames with a forged address, or of a type that is always blocked",
            event,
        ),
        DenialSubject::Full(protocol) => Event {
            kind: EventKind::Full,
            ..with_text(table_full_message(protocol), event)
        },
    }
}

/// Builds the log event for attempts that were too many to list, or that were rate-limited.
pub fn flood(
    time: i64,
    Flood {
        unlisted,
        throttled,
    }: Flood,
) -> Event {
    let mut event = Event::new(time, EventKind::Flood);
    let mut parts = Vec::new();
    if unlisted > 0 {
        event.count = Some(unlisted);
        parts.push("too many blocked attempts to list them all");
    }
    if throttled {
        parts.push("DNS queries over the rate limit were dropped");
    }
    Event {
        text: Some(parts.join("; ")),
        ..event
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::net::InboundSession;
    use crate::testing::samples::{STATIC, plan};

    fn line(address: &str, protocol: u8, port: u16) -> Event {
        let admin = InboundSession {
            peer: "192.168.1.30:50000".parse().unwrap(),
            own_port: 22,
        };
        let known = LearnedState {
            sessions: vec![admin],
            ..LearnedState::default()
        };
        let to = Destination {
            address: address.parse().unwrap(),
            protocol,
            port,
        };
        event(&plan(STATIC, ""), &known, 0, DenialSubject::To(to), 1)
    }

    #[test]
    fn no_whole_host_no_login_and_no_admins_machine_is_suggested() {
        assert_eq!(
            line("192.168.1.20", 6, 443).allow.unwrap(),
            "192.168.1.20:443/tcp"
        );
        assert_eq!(
            line("192.168.1.5", 6, 11434).allow.unwrap(),
            "192.168.1.5:11434/tcp"
        );
        for (address, protocol, port) in [
            ("192.168.1.20", 1, 0),
            ("192.168.1.1", 6, 443),
            ("192.168.1.5", 6, 8006),
            ("192.168.1.30", 6, 445),
        ] {
            assert_eq!(
                line(address, protocol, port).allow,
                None,
                "{address}:{port}"
            );
        }
    }

    #[test]
    fn a_stored_suggestion_is_withdrawn() {
        let protected = ProtectedHosts {
            admins: vec![[192, 168, 1, 31].into()],
            nodes: vec![[192, 168, 1, 5].into()],
            ssh_ports: vec![2200],
        };
        let whole_host = Event {
            allow: Some("192.168.1.20".into()),
            ..line("192.168.1.20", 1, 0)
        };
        for event in [
            whole_host,
            line("192.168.1.31", 6, 80),
            line("192.168.1.5", 6, 2200),
        ] {
            assert!(event.allow.is_some());
            assert_eq!(withdraw_unsafe_suggestion(event, &protected).allow, None);
        }
        assert!(
            withdraw_unsafe_suggestion(line("192.168.1.20", 6, 2200), &protected)
                .allow
                .is_some()
        );
    }
}
