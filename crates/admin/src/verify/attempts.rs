//! Sends the probes from the container's network namespace, each announced to the rules first.

use std::collections::BTreeMap;
use std::io::{Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddrV4, TcpStream};
use std::thread;
use std::time::Duration;

use anyhow::{Result, anyhow};

use agentguard_dns::message::{self, UpstreamReply};
use agentguard_dns::upstream;
use agentguard_guard::node::container::frames::Wire;
use agentguard_guard::node::container::lxc::Init;
use agentguard_guard::node::container::veths;
use agentguard_guard::node::filter::probes::Probes;
use agentguard_guard::node::netlink::nftables::{Nftables, interface_key};
use agentguard_guard::node::proxy::PROGRAM;
use agentguard_plan::model::facts::ipv4;
use agentguard_plan::model::name::Name;
use agentguard_plan::model::net::{Destination, Protocol};
use agentguard_plan::model::plan::NetworkPlan;
use agentguard_plan::render::nft::Dropped;
use agentguard_sys::{files, run};

use super::diagnose::Resolution;
use super::probe::{self, Connection};
use crate::guest_network::gather::GuestRoot;

/// As long as the C library waits for a resolver.
pub const DNS_PATIENCE: Duration = Duration::from_secs(5);

const GREETING: Duration = Duration::from_secs(3);

pub fn tcp_to(target: SocketAddrV4) -> Destination {
    Destination {
        address: *target.ip(),
        protocol: Protocol::Tcp.number(),
        port: target.port(),
    }
}

pub fn ping_to(address: Ipv4Addr) -> Destination {
    Destination {
        address,
        protocol: 1,
        port: 0,
    }
}

pub fn dns_to(address: Ipv4Addr) -> Destination {
    Destination {
        address,
        protocol: Protocol::Udp.number(),
        port: 53,
    }
}

/// Asks from the calling thread's network namespace.
fn resolve(resolver: IpAddr, name: &Name, patience: Duration) -> Resolution {
    match upstream::ask(resolver, name, message::ADDRESS, patience) {
        Some(UpstreamReply::Found(found)) => found
            .addresses()
            .first()
            .copied()
            .map_or(Resolution::NoAddress, Resolution::Address),
        Some(UpstreamReply::NoSuchName | UpstreamReply::Alias(_)) => Resolution::NoAddress,
        Some(UpstreamReply::Denied) => Resolution::Denied,
        _ => Resolution::Failed,
    }
}

/// Asks all resolvers at once, each with its patience. Gives the results in their order, as they come.
pub fn ask_all(
    resolvers: &[(IpAddr, Duration)],
    name: &Name,
) -> Result<impl Iterator<Item = (IpAddr, Resolution)> + use<>> {
    let mut pending = Vec::new();
    for &(resolver, patience) in resolvers {
        let name = name.clone();
        pending.push(run::background(move || {
            (resolver, resolve(resolver, &name, patience))
        })?);
    }
    Ok(pending
        .into_iter()
        .filter_map(|reply| reply.recv_timeout(DNS_PATIENCE * 2).ok()))
}

/// What answered, or why nothing did.
fn attempt(to: Destination) -> Result<&'static str> {
    if to.port == 0 {
        return if probe::ping(to.address)? {
            Ok("answered")
        } else {
            Err(anyhow!("no answer"))
        };
    }
    match probe::connect(SocketAddrV4::new(to.address, to.port))? {
        Connection::Made => Ok("connected"),
        Connection::Refused => Ok("the host answered that the port is closed"),
        Connection::Silent => Err(anyhow!("no answer")),
    }
}

pub struct Prober {
    init: Init,
    probes: Probes,
    /// False if the container has no rules to announce anything to.
    has_rules: bool,
}

impl Prober {
    pub fn new(init: Init, probes: Probes, has_rules: bool) -> Self {
        Self {
            init,
            probes,
            has_rules,
        }
    }

    /// Announcing a destination again would reset its count.
    pub fn announce(&self, destinations: &[Destination]) -> Result<()> {
        let known = self.dropped()?;
        let new: Vec<_> = destinations
            .iter()
            .copied()
            .filter(|to| !known.contains_key(to))
            .collect();
        if self.has_rules && !new.is_empty() {
            self.probes.announce(&mut Nftables::open()?, &new)?;
        }
        Ok(())
    }

    pub fn dropped(&self) -> Result<BTreeMap<Destination, u64>> {
        self.probes.dropped(&mut Nftables::open()?)
    }

    /// Pings or connects to all of them at once.
    pub fn reach(&self, destinations: &[Destination]) -> Result<Vec<Result<&'static str>>> {
        self.announce(destinations)?;
        // A thread starts in the network namespace of the one that made it.
        self.init.inside(|| {
            thread::scope(|scope| {
                let threads: Vec<_> = destinations
                    .iter()
                    .map(|&to| scope.spawn(move || attempt(to)))
                    .collect();
                threads
                    .into_iter()
                    .map(|thread| thread.join().map_err(|_| anyhow!("a probe failed")))
                    .collect()
            })
        })
    }

    /// The first bytes of the reply to a ClientHello for this name.
    pub fn greet(&self, to: SocketAddrV4, name: &str) -> Result<Option<[u8; 7]>> {
        // This program has no TLS of its own.
        let hello = run::succeed(run::system(PROGRAM).args(["hello", name]), "", GREETING)?;
        let hello: Vec<u8> = serde_json::from_str(&hello)?;
        let exchange = || {
            let mut socket = TcpStream::connect_timeout(&to.into(), probe::PATIENCE)?;
            let mut reply = [0; 7];
            socket.set_read_timeout(Some(GREETING))?;
            socket.write_all(&hello)?;
            socket.read_exact(&mut reply).map(|()| reply)
        };
        self.init.inside(|| Ok(exchange().ok()))
    }

    /// The reply that the guest's C library would take: that of the first resolver that gives one.
    pub fn look_up(
        &self,
        resolvers: &[(IpAddr, Duration)],
        name: &Name,
    ) -> Result<Option<(IpAddr, Resolution)>> {
        let destinations: Vec<_> = resolvers
            .iter()
            .filter_map(|(resolver, _)| ipv4(*resolver))
            .map(dns_to)
            .collect();
        self.announce(&destinations)?;
        let user = GuestRoot::of(self.init)?;
        self.init.inside(|| {
            // The reply may be the guest's own.
            user.assume()?;
            Ok(ask_all(resolvers, name)?.find(|(_, resolution)| *resolution != Resolution::Failed))
        })
    }

    /// Whether a rule dropped an IPv6 packet.
    /// A raw frame, since a guest that has switched IPv6 off would send nothing and could switch it on again.
    pub fn drops_ipv6(&self, plan: &NetworkPlan, to: Ipv6Addr) -> Result<bool> {
        const NO_NEXT_HEADER: u8 = 59;
        let veths = veths::of(plan.vmid)?;
        let mut nftables = Nftables::open()?;
        let mut dropped = || {
            let mut packets = 0;
            for (_, veth) in &veths {
                let element =
                    nftables.filter_element(Dropped::Proof.set(), &interface_key(&veth.name))?;
                packets += element.map_or(0, |element| element.packets);
            }
            anyhow::Ok(packets)
        };
        let before = dropped()?;
        let packet = [
            &[0x60, 0, 0, 0, 0, 0, NO_NEXT_HEADER, 1],
            &[0; 16][..],
            &to.octets(),
        ]
        .concat();
        for (index, veth) in &veths {
            if let Some(nic) = plan.nics.iter().find(|nic| nic.index == *index) {
                let _ = Wire::behind(self.init, veth)
                    .map(|wire| wire.send([0x33, 0x33, 0, 0, 0, 1], nic.mac, 0x86dd, &packet));
            }
        }
        Ok(files::poll(Duration::from_millis(200), || {
            Ok((dropped()? > before).then_some(()))
        })?
        .is_some())
    }
}
