//! Renders a network plan as Proxmox firewall rules, in a canonical syntax that both back ends
//! interpret the same way.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;

use crate::model::entries::AllowEntry;
use crate::model::mark::{Mark, TAG};
use crate::model::net::{Net, Protocol};
use crate::model::plan::{Egress, NetworkPlan};

/// The maximum number of port ranges per rule. iptables accepts 15 ports in one rule, and a range
/// counts as two.
const RANGES_PER_RULE: usize = 7;

fn rule(head: &str, matches: &str, comment: &str) -> String {
    format!("{head}{matches} -log nolog # {TAG} {comment}")
}

/// Returns the `-source` or `-dest` option for the range `first` to `last`, or an empty string for
/// all addresses.
fn addresses(option: &str, first: Ipv4Addr, last: Ipv4Addr) -> String {
    let net = Net::new(
        first,
        (first.to_bits() ^ last.to_bits()).leading_zeros() as u8,
    );
    if net.first() != first || net.last() != last {
        format!(" {option} {first}-{last}")
    } else if net == Net::ALL {
        String::new()
    } else {
        format!(" {option} {net}")
    }
}

fn port_list(ranges: &[(u16, u16)]) -> String {
    let one = |&(first, last): &(u16, u16)| {
        if first == last {
            first.to_string()
        } else {
            format!("{first}:{last}")
        }
    };
    ranges.iter().map(one).collect::<Vec<_>>().join(",")
}

fn accept(head: &str, option: &str, entry: AllowEntry, comment: &str) -> Vec<String> {
    let peer = addresses(option, entry.net.first(), entry.net.last());
    let ports = entry
        .ports
        .map(|ports| format!(" -dport {}", port_list(&[(ports.first(), ports.last())])))
        .unwrap_or_default();
    if entry.allows_all_protocols() {
        return vec![rule(head, &peer, comment)];
    }
    entry
        .protocols()
        .map(|protocol| rule(head, &format!("{peer} -p {protocol}{ports}"), comment))
        .collect()
}

/// Returns the port ranges of one protocol that none of the entries allows.
fn closed_ports(entries: &[AllowEntry], protocol: Protocol) -> Vec<(u16, u16)> {
    let of_protocol = entries
        .iter()
        .filter(|entry| entry.protocols().any(|allowed| allowed == protocol));
    let open: BTreeSet<_> = of_protocol
        .map(|entry| entry.ports.map_or((1, u16::MAX), |p| (p.first(), p.last())))
        .collect();
    let mut closed = Vec::new();
    // The lowest port above every range so far.
    let mut next = 1;
    for (first, last) in open {
        if next < first {
            closed.push((next, first - 1));
        }
        if last == u16::MAX {
            return closed;
        }
        next = next.max(last + 1);
    }
    closed.push((next, u16::MAX));
    closed
}

/// A range of addresses to which the same `allow` or `inbound` entries apply.
struct Region {
    first: Ipv4Addr,
    last: Ipv4Addr,
    entries: Vec<AllowEntry>,
}

/// Splits `closed` into regions, omitting those in which an entry allows every protocol.
fn regions(closed: &[Net], entries: &[AllowEntry]) -> Vec<Region> {
    let nets = closed
        .iter()
        .copied()
        .chain(entries.iter().map(|entry| entry.net));
    let edges: BTreeSet<_> = nets
        .flat_map(|net| {
            [
                u64::from(net.first().to_bits()),
                u64::from(net.last().to_bits()) + 1,
            ]
        })
        .collect();
    let address = |bits: u64| Ipv4Addr::from_bits(bits as u32);
    let mut regions = Vec::new();
    for (&start, &end) in edges.iter().zip(edges.iter().skip(1)) {
        let first = address(start);
        let entries: Vec<_> = entries
            .iter()
            .copied()
            .filter(|entry| entry.net.contains(first))
            .collect();
        let is_closed = closed.iter().any(|net| net.contains(first));
        if is_closed && !entries.iter().any(|entry| entry.allows_all_protocols()) {
            regions.push(Region {
                first,
                last: address(end - 1),
                entries,
            });
        }
    }
    regions
}

/// Returns rules that drop what the region's entries do not allow. TCP, UDP and ICMP are listed
/// separately, because a rule cannot match "every other protocol".
fn drops(head: &str, option: &str, region: &Region, comment: &str) -> Vec<String> {
    let peer = addresses(option, region.first, region.last);
    if region.entries.is_empty() {
        return vec![rule(head, &peer, comment)];
    }
    let mut rules = Vec::new();
    for protocol in Protocol::BOTH {
        for ranges in closed_ports(&region.entries, protocol).chunks(RANGES_PER_RULE) {
            let ports = if ranges == [(1, u16::MAX)] {
                String::new()
            } else {
                format!(" -dport {}", port_list(ranges))
            };
            rules.push(rule(head, &format!("{peer} -p {protocol}{ports}"), comment));
        }
    }
    rules.push(rule(head, &format!("{peer} -p icmp"), comment));
    rules
}

/// Returns the rules that go before the admin's rules, and those that go after them.
///
/// No rule accepts internet traffic, because Proxmox does so by default and an admin's `policy_out:
/// DROP` must keep its effect.
pub fn of(plan: &NetworkPlan, mark: &Mark) -> (Vec<String>, Vec<String>) {
    // Proxmox's rules cannot expire, so they accept a temporary entry until it leaves the policy.
    let plan = &*plan.widest();
    let mut before = vec![
        rule("OUT DROP", " -dest ::/0", &mark.to_string()),
        rule("IN DROP", " -source ::/0", "no IPv6"),
    ];
    let mut after = Vec::new();

    // Allow DNS to the whole subnet, because only the kernel rules know which host is the DHCP
    // server.
    let dhcp = Net::remove_nested(
        plan.nics
            .iter()
            .filter_map(|nic| plan.dhcp_resolver_net(nic)),
    )
    .into_iter()
    .map(AllowEntry::dns);
    let resolvers = plan
        .resolvers
        .iter()
        .map(|&resolver| (AllowEntry::dns(resolver.into()), "DNS"));
    let allowed = plan
        .allow
        .iter()
        .map(|&entry| (entry, "allowed by the policy"));
    let all: Vec<_> = allowed
        .chain(resolvers)
        .chain(dhcp.map(|entry| (entry, "DNS from the DHCP server")))
        .collect();
    let is_needed = |(entry, _): &&(AllowEntry, &str)| {
        !all.iter()
            .any(|(wider, _)| wider != entry && wider.covers(*entry))
    };
    let out: Vec<_> = all.iter().filter(is_needed).copied().collect();
    after.extend(
        out.iter()
            .flat_map(|&(entry, why)| accept("OUT ACCEPT", "-dest", entry, why)),
    );
    let entries: Vec<_> = out.iter().map(|(entry, _)| *entry).collect();
    let (closed, why) = match plan.egress {
        _ if plan.nics.is_empty() => (vec![Net::ALL], "no network"),
        Egress::None => (vec![Net::ALL], "no internet and no local networks"),
        // Block only local networks, because only the kernel rules know the addresses of the
        // allowed names.
        _ => (Net::remove_nested(plan.local_nets()), "no local networks"),
    };
    for region in regions(&closed, &entries) {
        before.extend(drops("OUT DROP", "-dest", &region, why));
        if !region.entries.is_empty() {
            after.push(rule(
                "OUT DROP",
                &addresses("-dest", region.first, region.last),
                why,
            ));
        }
    }

    let inbound: Vec<_> = plan
        .inbound
        .iter()
        .map(|entry| entry.as_allow_entry())
        .collect();
    for region in regions(&[Net::ALL], &inbound) {
        before.extend(drops("IN DROP", "-source", &region, "not an inbound port"));
    }
    after.extend(
        inbound
            .iter()
            .flat_map(|&entry| accept("IN ACCEPT", "-source", entry, "inbound port")),
    );
    after.push(rule("IN DROP", "", "nothing else comes in"));
    (before, after)
}
