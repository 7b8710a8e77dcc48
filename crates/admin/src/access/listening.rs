//! Reports the listening services of a running guest that `enable` makes unreachable.

use std::collections::BTreeSet;

use agentguard_plan::command;
use agentguard_plan::model::entries::Inbound;
use agentguard_plan::model::finding::{Finding, Id};
use agentguard_plan::model::net::{Net, Port, Ports, Protocol};
use agentguard_plan::model::plan::NetworkPlan;
use agentguard_plan::model::text::join;

const MAX_SHOWN: usize = 12;
/// The ports of DHCP and NTP clients, mDNS and LLMNR, which are open even on an idle guest.
const BACKGROUND_PORTS: [u16; 5] = [68, 123, 546, 5353, 5355];
/// A UDP socket on this port or a higher one most likely belongs to a client.
const FIRST_EPHEMERAL_PORT: u16 = 32768;

/// Warns about listening ports that no `inbound` entry allows.
pub fn closed_ports(plan: &NetworkPlan, listening: &BTreeSet<(Protocol, u16)>) -> Option<Finding> {
    let is_closed = |&&(protocol, port): &&(Protocol, u16)| {
        let is_client = BACKGROUND_PORTS.contains(&port)
            || (protocol == Protocol::Udp && port >= FIRST_EPHEMERAL_PORT);
        !is_client
            && !plan
                .inbound
                .iter()
                .any(|entry| entry.protocol == protocol && entry.ports.contains(port))
    };
    let entry = |&(protocol, port): &(Protocol, u16)| {
        Some(Inbound {
            ports: Ports::one(Port::new(port)?),
            protocol,
            from: Net::ALL,
        })
    };
    let closed: Vec<_> = listening
        .iter()
        .filter(is_closed)
        .filter_map(entry)
        .collect();
    let from = plan.nics.first()?.subnet.unwrap_or(Net::ALL);
    let example = Inbound {
        from,
        ..*closed.first()?
    };

    let mut list = join(closed.iter().take(MAX_SHOWN));
    if closed.len() > MAX_SHOWN {
        list += &format!(" and {} more", closed.len() - MAX_SHOWN);
    }
    let finding = Finding::warn(
        Id::PortsClosed,
        format!("the container listens on ports that are closed now: {list}"),
    );
    let fix = command!["agentguard", "allow", plan.vmid, "--inbound", example];
    Some(
        finding
            .key("inbound")
            .because("only its `inbound` ports can be reached; allow each one that you need")
            .fix(fix),
    )
}
