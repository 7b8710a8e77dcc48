//! Sends probes from the container's network namespace. Each destination is first registered with
//! the rules, so that its drops are counted.

use std::collections::BTreeMap;
use std::io::{Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddrV4, TcpStream};
use std::thread;
use std::time::Duration;

use anyhow::{Result, anyhow};

use agentguard_dns::message::{self, UpstreamReply};
use agentguard_dns::upstream;
use agentguard_guard::node::container::frames::PeerSocket;
use agentguard_guard::node::container::lxc::Init;
use agentguard_guard::node::container::veths;
use agentguard_guard::node::filter::probes::ProbeAnnouncement;
use agentguard_guard::node::netlink::nftables::Nftables;
use agentguard_guard::node::netlink::set_key::SetKey;
use agentguard_guard::node::proxy::PROGRAM;
use agentguard_plan::model::facts::ipv4;
use agentguard_plan::model::name::DnsName;
use agentguard_plan::model::net::{Destination, Protocol};
use agentguard_plan::model::plan::NetworkPlan;
use agentguard_plan::render::nft::Dropped;
use agentguard_sys::{files, run};

use super::connect::{self, ConnectOutcome};
use super::diagnose::Resolution;
use crate::guest_network::gather::GuestRoot;

/// The DNS timeout, which matches that of the C library.
pub const DNS_TIMEOUT: Duration = Duration::from_secs(5);

const CLIENT_HELLO_TIMEOUT: Duration = Duration::from_secs(3);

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

/// Resolves a name from the calling thread's network namespace.
fn resolve(resolver: IpAddr, name: &DnsName, timeout: Duration) -> Resolution {
    match upstream::query(resolver, name, message::TYPE_A, timeout) {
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

/// Queries all resolvers in parallel, each with its own timeout. Yields the results in the order of
/// `resolvers`, as they become available.
pub fn query_all(
    resolvers: &[(IpAddr, Duration)],
    name: &DnsName,
) -> Result<impl Iterator<Item = (IpAddr, Resolution)> + use<>> {
    let mut pending = Vec::new();
    for &(resolver, timeout) in resolvers {
        let name = name.clone();
        pending.push(run::background(move || {
            (resolver, resolve(resolver, &name, timeout))
        })?);
    }
    Ok(pending
        .into_iter()
        .filter_map(|reply| reply.recv_timeout(DNS_TIMEOUT * 2).ok()))
}

/// Pings or connects to a destination. Returns a description of the response, or an error if there
/// was none.
fn attempt(to: Destination) -> Result<&'static str> {
    if to.port == 0 {
        return if connect::ping(to.address)? {
            Ok("answered")
        } else {
            Err(anyhow!("no answer"))
        };
    }
    match connect::connect(SocketAddrV4::new(to.address, to.port))? {
        ConnectOutcome::Established => Ok("connected"),
        ConnectOutcome::Refused => Ok("the host answered that the port is closed"),
        ConnectOutcome::TimedOut => Err(anyhow!("no answer")),
    }
}

/// Sends probes from inside a container, and reads which of them the rules dropped.
pub struct Prober {
    init: Init,
    probes: ProbeAnnouncement,
    /// False if the container has no loaded rules to register destinations with.
    has_rules: bool,
}

impl Prober {
    pub fn new(init: Init, probes: ProbeAnnouncement, has_rules: bool) -> Self {
        Self {
            init,
            probes,
            has_rules,
        }
    }

    /// Registers destinations with the rules. Skips those already registered, because their
    /// counters would be reset.
    pub fn register(&self, destinations: &[Destination]) -> Result<()> {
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

    /// Returns the number of dropped packets for each registered destination.
    pub fn dropped(&self) -> Result<BTreeMap<Destination, u64>> {
        self.probes.dropped(&mut Nftables::open()?)
    }

    /// Pings or connects to all destinations in parallel.
    pub fn reach(&self, destinations: &[Destination]) -> Result<Vec<Result<&'static str>>> {
        self.register(destinations)?;
        // A new thread inherits the network namespace of the thread that spawned it.
        self.init.in_network_namespace(|| {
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

    /// Sends a TLS ClientHello for `name`, and returns the first bytes of the reply.
    pub fn send_client_hello(&self, to: SocketAddrV4, name: &str) -> Result<Option<[u8; 7]>> {
        // This binary has no TLS library, so the proxy binary builds the message.
        let hello = run::check_output(
            run::system(PROGRAM).args(["hello", name]),
            "",
            CLIENT_HELLO_TIMEOUT,
        )?;
        let hello: Vec<u8> = serde_json::from_str(&hello)?;
        let exchange = || {
            let mut socket = TcpStream::connect_timeout(&to.into(), connect::TIMEOUT)?;
            let mut reply = [0; 7];
            socket.set_read_timeout(Some(CLIENT_HELLO_TIMEOUT))?;
            socket.write_all(&hello)?;
            socket.read_exact(&mut reply).map(|()| reply)
        };
        self.init.in_network_namespace(|| Ok(exchange().ok()))
    }

    /// Resolves a name as the guest's C library would, returning the reply of the first resolver
    /// that answers.
    pub fn look_up(
        &self,
        resolvers: &[(IpAddr, Duration)],
        name: &DnsName,
    ) -> Result<Option<(IpAddr, Resolution)>> {
        let destinations: Vec<_> = resolvers
            .iter()
            .filter_map(|(resolver, _)| ipv4(*resolver))
            .map(dns_to)
            .collect();
        self.register(&destinations)?;
        let user = GuestRoot::of(self.init)?;
        self.init.in_network_namespace(|| {
            // Switch to the guest's root user, because the reply may come from the guest and is
            // untrusted.
            user.assume()?;
            Ok(query_all(resolvers, name)?
                .find(|(_, resolution)| *resolution != Resolution::Failed))
        })
    }

    /// Sends an IPv6 packet and returns whether a rule dropped it. Uses a raw frame, because a
    /// guest with IPv6 disabled would send nothing, but could enable it again.
    pub fn drops_ipv6(&self, plan: &NetworkPlan, to: Ipv6Addr) -> Result<bool> {
        const NO_NEXT_HEADER: u8 = 59;
        let veths = veths::of(plan.vmid)?;
        let mut nftables = Nftables::open()?;
        let mut dropped = || {
            let mut packets = 0;
            for (_, veth) in &veths {
                let element = nftables
                    .filter_element(Dropped::Proof.set(), &SetKey::interface(&veth.name))?;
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
                let _ = PeerSocket::open(self.init, veth)
                    .map(|wire| wire.send([0x33, 0x33, 0, 0, 0, 1], nic.mac, 0x86dd, &packet));
            }
        }
        Ok(files::poll(Duration::from_millis(200), || {
            Ok((dropped()? > before).then_some(()))
        })?
        .is_some())
    }
}
