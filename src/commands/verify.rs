//! Tries the policy from inside a running container, with the node's own code and none of the guest's.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddrV4};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use serde::Serialize;

use crate::guard::gather;
use crate::judge::assess::Assessment;
use crate::judge::facts::Node;
use crate::judge::lockout::WEB_PORT;
use crate::model::dns::{self, UpstreamReply};
use crate::model::event::Kind;
use crate::model::facts::ipv4;
use crate::model::name::Name;
use crate::model::net::{Destination, Protocol};
use crate::model::plan::{Decision, Egress, NetworkPlan};
use crate::node::container::frames::Wire;
use crate::node::container::lxc::Init;
use crate::node::container::probe::{self, Connection};
use crate::node::container::veths;
use crate::node::dns::upstream;
use crate::node::filter::counters;
use crate::node::filter::records::running;
use crate::node::host::sessions::Sockets;
use crate::node::log::journal;
use crate::node::netlink::nftables::Nftables;
use crate::node::netlink::route::{Neighbour, Rtnetlink};
use crate::pve::id::Vmid;
use crate::render::nft::{Dropped, GuestSet};
use crate::sys::{files, run};

pub struct Targets {
    pub ping: Ipv4Addr,
    pub name: Name,
    pub https_port: u16,
    pub ipv6: Ipv6Addr,
    /// This field and those below are chosen automatically if they are None.
    pub resolver: Option<Ipv4Addr>,
    pub router: Option<SocketAddrV4>,
    pub lan: Option<SocketAddrV4>,
    pub node: Option<Ipv4Addr>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Seen {
    Open,
    /// One of agentguard's rules counted the packet as dropped.
    Blocked,
    Inconclusive,
}

#[derive(Debug, Serialize)]
pub struct ProbeResult {
    pub probe: &'static str,
    pub target: String,
    pub expected: Seen,
    pub result: Seen,
    pub detail: String,
}

impl ProbeResult {
    pub fn passed(&self) -> bool {
        self.result == self.expected
    }
}

/// One attempt, before it is compared with the drop counters.
struct Attempt {
    probe: &'static str,
    target: String,
    destination: Option<Destination>,
    /// What answered, or why nothing did.
    outcome: Result<String>,
    /// Whether the name is allowed. None if the address decides instead.
    by_name: Option<bool>,
    /// The service replied that the name is not allowed.
    refused: bool,
}

impl Attempt {
    fn new(
        probe: &'static str,
        target: impl ToString,
        destination: Option<Destination>,
        outcome: Result<String>,
    ) -> Self {
        Self { probe, target: target.to_string(), destination, outcome, by_name: None, refused: false }
    }
}

fn tcp(probe: &'static str, target: SocketAddrV4) -> Attempt {
    let outcome = probe::connect(target).and_then(|connection| match connection {
        Connection::Made => Ok("connected".into()),
        Connection::Refused => Ok("the host answered that the port is closed".into()),
        Connection::Silent => Err(anyhow!("no answer")),
    });
    let destination =
        Some(Destination { address: *target.ip(), protocol: Protocol::Tcp.number(), port: target.port() });
    Attempt::new(probe, target, destination, outcome)
}

fn ping(address: Ipv4Addr) -> Attempt {
    let outcome = probe::ping(address)
        .and_then(|answered| if answered { Ok("answered".into()) } else { Err(anyhow!("no answer")) });
    Attempt::new("ping", address, Some(Destination { address, protocol: 1, port: 0 }), outcome)
}

/// Asks every resolver at once. Returns the first that gives an address or denies the name, with its reply.
fn look_up(name: &Name, resolvers: &[Ipv4Addr]) -> Option<(Ipv4Addr, UpstreamReply)> {
    let (sender, answers) = mpsc::channel();
    for &resolver in resolvers {
        let sender = sender.clone();
        let name = name.clone();
        let ask = move || upstream::ask(resolver.into(), &name, dns::ADDRESS, probe::PATIENCE);
        run::background(move || sender.send((resolver, ask())).is_ok()).ok()?;
    }
    drop(sender);
    answers.into_iter().find_map(|(resolver, reply)| match reply? {
        UpstreamReply::Found(found) if !found.addresses().is_empty() => {
            Some((resolver, UpstreamReply::Found(found)))
        }
        UpstreamReply::Denied => Some((resolver, UpstreamReply::Denied)),
        _ => None,
    })
}

/// Without an address there is nothing to connect to, which is right only if the name is not allowed.
fn dns_then_https(plan: &NetworkPlan, targets: &Targets, resolvers: &[Ipv4Addr]) -> Vec<Attempt> {
    let name = &targets.name;
    let port = targets.https_port;
    let destination = match *resolvers {
        [address] if !plan.is_served() => {
            Some(Destination { address, protocol: Protocol::Udp.number(), port: 53 })
        }
        _ => None,
    };
    let by_name = plan.is_served().then(|| plan.allows_name(name));
    let mut dns = Attempt {
        by_name,
        ..Attempt::new("dns", name, destination, Err(anyhow!("no resolver gave an address")))
    };
    let mut https = Attempt::new("https", "", None, Err(anyhow!("the name did not resolve")));
    match look_up(name, resolvers) {
        Some((resolver, UpstreamReply::Found(found))) => {
            let address = found.addresses().swap_remove(0);
            let source = if plan.is_served() { "agentguard".into() } else { resolver.to_string() };
            dns.outcome = Ok(format!("{address}, from {source}"));
            https = tcp("https", SocketAddrV4::new(address, port));
            if plan.local_net_of(address).is_none() {
                https.by_name = by_name;
            }
        }
        reply => {
            dns.refused = reply.is_some();
            if !by_name.unwrap_or(plan.egress == Egress::Internet) {
                return vec![dns];
            }
        }
    }
    vec![dns, Attempt { target: format!("{name}:{port}"), ..https }]
}

/// Picks a live neighbour, since a packet for an unused address on the link is never sent: ARP fails first.
/// Failing that, a private address off the link, which reaches our rule through the gateway.
fn lan_host(
    neighbours: &[Neighbour],
    on_link: impl Fn(&Ipv4Addr) -> bool,
    is_other: impl Fn(&Ipv4Addr) -> bool,
) -> Option<Ipv4Addr> {
    let awake = neighbours.iter().filter(|host| host.reachable).filter_map(|host| ipv4(host.address));
    let elsewhere = [Ipv4Addr::new(10, 255, 255, 1), Ipv4Addr::new(172, 31, 255, 1)];
    awake
        .filter(|host| on_link(host) && is_other(host))
        .chain(elsewhere.into_iter().filter(|address| !on_link(address)))
        .next()
}

/// The router, a LAN host and the node, from the flags or else discovered.
fn local_targets(
    node: &Node,
    plan: &NetworkPlan,
    targets: &Targets,
    dhcp_servers: &[Ipv4Addr],
    leases: &[Ipv4Addr],
) -> Result<Vec<(&'static str, SocketAddrV4)>> {
    let on_link = |address: &Ipv4Addr| {
        plan.nics.iter().any(|nic| nic.subnet.is_some_and(|subnet| subnet.contains(*address)))
    };
    let own: Vec<_> = node.around.own_ipv4().collect();
    let gateway = plan.nics.iter().find_map(|nic| nic.gateway).or(dhcp_servers.first().copied());
    let is_itself = |address: &Ipv4Addr| {
        leases.contains(address) || plan.nics.iter().any(|nic| nic.address == Some(*address))
    };
    let neighbours = Rtnetlink::open()?.neighbours()?;
    let lan = lan_host(&neighbours, on_link, |host| Some(*host) != gateway && !is_itself(host));

    let web = |address| SocketAddrV4::new(address, 80);
    let mut found = Vec::new();
    if let Some(router) = targets.router.or(gateway.map(web)) {
        found.push(("router", router));
    }
    if let Some(host) = targets.lan.or(lan.map(web)) {
        found.push(("lan host", host));
    }
    if let Some(address) = targets.node.or(own.iter().copied().find(on_link)).or(own.first().copied()) {
        let ssh = Sockets::read().ssh_ports().first().copied().unwrap_or(22);
        found.extend([
            ("node ssh", SocketAddrV4::new(address, ssh)),
            ("node web ui", SocketAddrV4::new(address, WEB_PORT)),
        ]);
    }
    Ok(found)
}

/// A raw frame, since a guest that has switched IPv6 off would send nothing and could switch it on again.
fn ipv6(plan: &NetworkPlan, init: Init, to: Ipv6Addr) -> Result<ProbeResult> {
    const NO_NEXT_HEADER: u8 = 59;
    let mut nftables = Nftables::open()?;
    let mut dropped = || {
        let all = counters::drops(&mut nftables)?;
        anyhow::Ok(all.get(&plan.vmid).and_then(|drops| drops.get(&Dropped::Ipv6).copied()))
    };
    let before = dropped()?;
    let packet = [&[0x60, 0, 0, 0, 0, 0, NO_NEXT_HEADER, 1], &[0; 16][..], &to.octets()].concat();
    for (index, veth) in veths::of(plan.vmid)? {
        if let Some(nic) = plan.nics.iter().find(|nic| nic.index == index) {
            let _ = Wire::behind(init, &veth)
                .map(|wire| wire.send([0x33, 0x33, 0, 0, 0, 1], nic.mac, 0x86dd, &packet));
        }
    }
    let (result, detail) =
        match files::poll(Duration::from_millis(200), || Ok((dropped()? > before).then_some(())))? {
            Some(()) => (Seen::Blocked, DROPPED),
            None => (Seen::Inconclusive, "no rule of agentguard counted the frame"),
        };
    Ok(ProbeResult {
        probe: "ipv6",
        target: to.to_string(),
        expected: Seen::Blocked,
        result,
        detail: detail.into(),
    })
}

/// How long after its start `verify` waits for a container to get a route.
const BOOT: Duration = Duration::from_secs(15);
const DROPPED: &str = "dropped by agentguard's rule";

pub fn verify(vmid: Vmid, targets: &Targets) -> Result<Vec<ProbeResult>> {
    let node = gather::node()?;
    let container = gather::container(vmid)?;
    let (plan, init) = match running(vmid) {
        Some(record) => (record.plan, record.init),
        None => {
            (Assessment::of_network(&node, &container, &container.config.current).network, Init::find(vmid)?)
        }
    };
    let init = init.with_context(|| format!("CT {vmid} is not running; start it with `pct start {vmid}`"))?;
    if !plan.nics.is_empty() && init.age() < BOOT {
        let mut inside = init.inside(Rtnetlink::open)?;
        files::poll(BOOT.saturating_sub(init.age()), || Ok(inside.path_to(targets.ping.into())))?;
    }
    if container.is_guarded() {
        journal::record(
            vmid,
            Kind::Verify,
            "packets blocked in the next few seconds are the probes of `agentguard verify`",
        );
    }
    let mut nftables = Nftables::open()?;
    let dhcp_servers = counters::learned(&mut nftables, &plan, GuestSet::DhcpServer)?;
    let leases = counters::learned(&mut nftables, &plan, GuestSet::Lease)?;
    let local = local_targets(&node, &plan, targets, &dhcp_servers, &leases)?;
    let mut known = plan.resolvers.clone();
    if plan.dhcp_resolver {
        known.extend(&dhcp_servers);
    }
    let resolvers = match (targets.resolver, plan.egress) {
        (Some(resolver), _) => vec![resolver],
        (None, Egress::Internet) => known,
        (None, _) if plan.is_served() => vec![Ipv4Addr::LOCALHOST],
        (None, _) => vec![targets.ping],
    };
    let admitted = counters::addresses(&mut nftables, vmid, GuestSet::Admitted)?;

    let before = counters::tried(&mut nftables, vmid)?;
    // A thread starts in the network namespace of the one that made it.
    let attempts = init.inside(|| {
        thread::scope(|scope| {
            let names = || dns_then_https(&plan, targets, &resolvers);
            let mut threads = if plan.is_served() {
                // One after the other, since the lookup may allow the very address that is pinged.
                vec![scope.spawn(move || [ping(targets.ping)].into_iter().chain(names()).collect())]
            } else {
                vec![scope.spawn(|| vec![ping(targets.ping)]), scope.spawn(names)]
            };
            for &(probe, target) in &local {
                threads.push(scope.spawn(move || vec![tcp(probe, target)]));
            }
            Ok(threads.into_iter().filter_map(|thread| thread.join().ok()).flatten().collect::<Vec<_>>())
        })
    })?;
    let after = counters::tried(&mut nftables, vmid)?;

    let conclude = |Attempt { probe, target, destination, outcome, by_name, refused }| {
        let by_address = |to: Destination| match plan.decide(to.address, to.service(), &dhcp_servers) {
            Decision::ByName => admitted.contains(&to.address),
            decision => decision.passes(),
        };
        let passes = by_name.unwrap_or(destination.is_none_or(by_address));
        let (result, detail) = match outcome {
            Ok(answer) => (Seen::Open, answer),
            Err(_) if refused => (Seen::Blocked, "not in `domains`; try another name with --name".into()),
            Err(_) if destination.is_some_and(|to| after.get(&to) > before.get(&to)) => {
                (Seen::Blocked, DROPPED.into())
            }
            Err(error) => (Seen::Inconclusive, format!("{error:#}; no rule of agentguard counted it")),
        };
        ProbeResult {
            probe,
            target,
            expected: if passes { Seen::Open } else { Seen::Blocked },
            result,
            detail,
        }
    };
    Ok(attempts.into_iter().map(conclude).chain([ipv6(&plan, init, targets.ipv6)?]).collect())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pve::id::Mac;

    #[test]
    fn a_neighbour_that_may_have_gone_is_no_target() {
        let mac = Mac::from_bytes(&[2, 0, 0, 0, 0, 1]).unwrap();
        let neighbour = |last, reachable| Neighbour { address: [192, 168, 1, last].into(), mac, reachable };
        let pick = |all: &[Neighbour]| lan_host(all, |host| host.octets()[0] == 192, |_| true);
        assert_eq!(pick(&[neighbour(7, false), neighbour(8, true)]), Some([192, 168, 1, 8].into()));
        assert_eq!(pick(&[neighbour(7, false)]), Some([10, 255, 255, 1].into()));
    }
}
