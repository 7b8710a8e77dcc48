//! Renders the chains that filter the packets of one container.
//!
//! The netdev family has no connection tracking, so the rules recognise replies by their TCP flags
//! and with sets. The rules avoid anonymous sets, because nft reads each of those back before every
//! later transaction.

use super::builder::{Builder, NftObjects, NicChains};
use super::dhcp::DhcpChains;
use super::drops::DropChains;
use super::matches::{
    ARP, FIRST_EPHEMERAL_PORT, FIRST_FRAGMENT, FROM, IPV4, LATER_FRAGMENT, NOT_SYN, Peer, SYN, TO,
    TO_BROADCAST, UNICAST, plain_ipv4_from, to_mac,
};
use super::names::GuestSet;
use super::sessions::SessionRules;
use crate::model::entries::AllowEntry;
use crate::model::net::{Net, Protocol};
use crate::model::plan::{Egress, NetworkPlan, NicPlan, RESOLVER_PORTS};

/// The chains that all NICs of a container share.
struct Common {
    denied: String,
    forged: String,
    pass: String,
    reply: String,
    unsolicited: String,
    sessions: SessionRules,
    flows: String,
    /// The names of the `Admitted` and `InUse` sets, if egress is filtered by name.
    by_name: Option<[String; 2]>,
    /// The names of the `AdmittedPorts` and `PortsInUse` sets, if an entry of `domains` specifies a
    /// port.
    by_port: Option<[String; 2]>,
    /// The rules that cut the connections of ended `inbound` entries, for each direction.
    ended_sent: Vec<String>,
    ended_received: Vec<String>,
}

/// Returns the rules for packets to the ports that entries such as `NAME:22` admit. `condition` is
/// the rest of the match.
pub(super) fn to_named_ports(
    [admitted, busy]: &[String; 2],
    condition: &str,
    pass: &str,
) -> [String; 2] {
    let key = TO.tcp_port();
    [
        format!("{key} @{admitted}"),
        format!("{key} @{busy} {NOT_SYN}"),
    ]
    .map(|to| format!("{to} {condition} update @{busy} {{ {key} }} goto {pass}"))
}

impl NftObjects {
    pub fn of(plan: &NetworkPlan) -> Self {
        let mut builder = Builder {
            plan,
            objects: Self::default(),
        };
        let common = builder.common();
        for nic in &plan.nics {
            builder.nic(nic, &common);
        }
        builder.objects
    }
}

/// Returns the names of the container's chains, except for its base chains.
pub fn chain_names(plan: &NetworkPlan) -> impl Iterator<Item = String> {
    NftObjects::of(plan)
        .chains
        .into_iter()
        .map(|(name, _)| name)
}

impl Builder<'_> {
    fn common(&mut self) -> Common {
        let flows = self.set(GuestSet::Flows);
        let full = self.set(GuestSet::Full);
        let mut by_name = None;
        if self.plan.egress.is_by_name() {
            by_name = Some([self.set(GuestSet::Admitted), self.set(GuestSet::InUse)]);
        }
        let names_ports = self
            .plan
            .domains
            .iter()
            .any(|domain| domain.port().is_some());
        let by_port = names_ports
            .then(|| [GuestSet::AdmittedPorts, GuestSet::PortsInUse].map(|set| self.set(set)));
        self.temporary_name_sets();
        let DropChains {
            denied,
            forged,
            unsolicited,
        } = self.drops();
        // Every expression adds per-packet cost, so the rules are ordered to accept common packets
        // early.
        let pass = [
            format!(
                "udp dport != 67-68 update @{flows} {{ {} }} accept",
                TO.flow()
            ),
            "meta l4proto != udp accept".into(),
            format!("udp dport 67-68 {FIRST_FRAGMENT} goto {denied}"),
            format!("{FIRST_FRAGMENT} update @{full} {{ ip protocol }}"),
            "accept".into(),
        ];
        let reply = [
            format!("{NOT_SYN} accept"),
            format!("{0} @{flows} update @{flows} {{ {0} }} accept", FROM.flow()),
            "icmp type echo-reply accept".into(),
            format!("{LATER_FRAGMENT} accept"),
        ];
        Common {
            pass: self.chain("pass", pass),
            reply: self.chain("reply", reply),
            sessions: self.sessions(&full),
            ended_sent: self.ended_inbound("ended_sent", TO),
            ended_received: self.ended_inbound("ended_received", FROM),
            denied,
            forged,
            unsolicited,
            flows,
            by_name,
            by_port,
        }
    }

    /// Returns two matches for this NIC's source address: one for IP packets and one for ARP
    /// packets.
    fn own_address(&self, nic: &NicPlan) -> [String; 2] {
        match nic.address {
            Some(address) => [
                format!("ip saddr {address}"),
                format!("arp saddr ip {address}"),
            ],
            // Use `@ll` offsets, because nft lists `@nh` offsets in a form that it cannot load
            // again.
            None => {
                let set = GuestSet::Lease(nic.index).set(self.plan.vmid);
                [format!("@ll,208,32 @{set}"), format!("@ll,224,32 @{set}")]
            }
        }
    }

    /// Returns the rules that let this NIC reply on behalf of the container's other NICs.
    ///
    /// Linux replies to an inbound client over the shortest route, which may not be the NIC that
    /// the client connected to. Its ARP request for the client then also uses the other NIC's
    /// address as the source.
    fn replies_for_other_nics(&mut self, nic: &NicPlan, arp: &str, common: &Common) -> Vec<String> {
        let plan = self.plan;
        let others: Vec<_> = plan
            .nics
            .iter()
            .filter(|other| nic.may_reply_for(other))
            .collect();
        if others.is_empty() || common.sessions.sent.is_empty() {
            return Vec::new();
        }
        let answers = self.chain(
            &format!("{}_answers", nic.index),
            common.sessions.sent.clone(),
        );
        let mut rules = Vec::new();
        for other in others {
            let [other_ip, other_arp] = self.own_address(other);
            rules.push(format!(
                "{} {UNICAST} {other_ip} jump {answers}",
                plain_ipv4_from(nic.mac)
            ));
            rules.push(format!(
                "{arp} arp operation request {other_arp} {TO_BROADCAST} accept"
            ));
        }
        rules
    }

    fn nic(&mut self, nic: &NicPlan, common: &Common) {
        let index = nic.index;
        let mac = nic.mac;
        let gateway = nic
            .gateway
            .map(|address| (address, self.set(GuestSet::GatewayMac(index))));
        let lease = nic
            .address
            .is_none()
            .then(|| self.lease(nic, &common.forged));
        let [own_ip, own_arp] = self.own_address(nic);

        let sent = self.sent(
            nic,
            common,
            lease.as_ref(),
            gateway.as_ref().map(|(_, set)| set),
        );
        let ipv4 = plain_ipv4_from(mac);
        let arp =
            format!("ether saddr {mac} ether type arp @nh,0,48 0x108000604 arp saddr ether {mac}");
        let mut from = vec![
            format!("{ipv4} {own_ip} goto {sent}"),
            format!("{arp} {own_arp} {UNICAST} accept"),
            format!("{arp} {own_arp} {TO_BROADCAST} accept"),
            format!("{arp} arp operation request arp saddr ip 0.0.0.0 {TO_BROADCAST} accept"),
        ];
        let broadcast = format!("{ipv4} ip saddr 0.0.0.0 ip daddr 255.255.255.255");
        from.push(match &lease {
            Some(lease) => format!("{broadcast} goto {}", lease.request_chain),
            None => format!("{broadcast} udp dport 67 goto {}", common.denied),
        });
        from.extend(self.replies_for_other_nics(nic, &arp, common));
        from.push(format!("goto {}", common.forged));

        let received = self.received(nic, common, lease.as_ref());
        let to_nic = to_mac(mac);
        let mut to = vec![format!("{to_nic} {IPV4} goto {received}")];
        if let Some((address, set)) = gateway {
            to.push(format!(
                "{ARP} arp saddr ip {address} add @{set} {{ arp saddr ether }}"
            ));
        }
        to.push(format!("{to_nic} {ARP} accept"));
        to.push(format!("{TO_BROADCAST} {ARP} accept"));
        if let Some(DhcpChains {
            reply_chain: answer,
            ..
        }) = lease
        {
            to.push(format!(
                "{TO_BROADCAST} {IPV4} udp sport 67 udp dport 68 jump {answer}"
            ));
        }
        to.push("drop".into());

        let from_guest = self.chain(&format!("{index}_from"), from);
        let to_guest = self.chain(&format!("{index}_to"), to);
        self.objects.entries.push(NicChains {
            nic: index,
            from_guest,
            to_guest,
        });
    }

    /// Returns the matches for the peers that the container may connect to, other than the
    /// internet.
    fn openings(&self, nic: &NicPlan, lease: Option<&DhcpChains>, peer: Peer) -> Vec<String> {
        let mut matches: Vec<_> = self
            .plan
            .allowed_destinations()
            .flat_map(|entry| peer.allowed_by(entry))
            .collect();
        if let (Some(net), Some(lease)) = (self.plan.dhcp_resolver_net(nic), lease) {
            let dns = peer.allowed_by(AllowEntry::dns(net));
            matches.extend(
                dns.into_iter()
                    .map(|rest| format!("{} @{} {rest}", peer.address, lease.servers)),
            );
        }
        matches.extend(self.temporary_openings(peer));
        matches
    }

    /// Returns the rules that accept non-initial UDP fragments for entries that allow only some
    /// ports.
    pub(super) fn fragments(
        &self,
        entries: impl Iterator<Item = AllowEntry>,
        peer: Peer,
    ) -> impl Iterator<Item = String> {
        let by_port =
            entries.filter(|entry| entry.ports.is_some() && entry.protocol != Some(Protocol::Tcp));
        let nets = Net::remove_nested(by_port.map(|entry| entry.net));
        nets.into_iter().map(move |net| {
            format!(
                "{LATER_FRAGMENT} {}ip protocol udp accept",
                peer.within(net)
            )
        })
    }

    /// Returns a match for the ports that do not have to go through the proxy.
    pub(super) fn unchecked_ports(&self) -> String {
        self.plan
            .proxied_ports()
            .iter()
            .map(|port| format!("th dport != {port} "))
            .collect()
    }

    /// Returns the rules for traffic to the internet. If egress is filtered by name, a new
    /// connection requires an admitted address, but an established connection continues after the
    /// address expires.
    fn to_internet(&self, common: &Common, next_hop: &str) -> Vec<String> {
        let Common {
            denied,
            pass,
            flows,
            ..
        } = common;
        let internet = format!("{}{next_hop}", TO.on_internet(self.plan));
        let Some([admitted, busy]) = &common.by_name else {
            return if self.plan.egress == Egress::Internet {
                vec![format!("{internet} goto {pass}")]
            } else {
                Vec::new()
            };
        };
        let resolvers = Protocol::BOTH.into_iter().flat_map(|protocol| {
            RESOLVER_PORTS.map(|port| format!("{protocol} dport {port} goto {denied}"))
        });
        let refresh_and_pass = format!("update @{busy} {{ ip daddr }} goto {pass}");
        let unchecked = self.unchecked_ports();
        let open = [
            format!("{unchecked}{NOT_SYN}"),
            format!("{unchecked}{} @{flows}", TO.flow()),
            LATER_FRAGMENT.into(),
        ];
        // This rule is a fast path for the common case. It accepts nothing that the later rules
        // would not accept.
        let other_ports: String = RESOLVER_PORTS
            .map(|port| format!("th dport != {port} "))
            .concat();
        let mut rules = vec![format!(
            "{other_ports}{unchecked}ip daddr @{admitted} {internet} {refresh_and_pass}"
        )];
        rules.extend(resolvers);
        rules.push(format!(
            "{unchecked}ip daddr @{admitted} {internet} {refresh_and_pass}"
        ));
        if let Some(sets) = &common.by_port {
            rules.extend(to_named_ports(sets, &internet, pass));
        }
        rules.extend(
            open.map(|open| format!("ip daddr @{busy} {open} {internet} {refresh_and_pass}")),
        );
        rules.extend(self.to_temporary_names(&internet, pass));
        rules
    }

    /// Adds the chain for the IPv4 packets that the NIC sends, and returns its name.
    fn sent(
        &mut self,
        nic: &NicPlan,
        common: &Common,
        lease: Option<&DhcpChains>,
        gateway: Option<&String>,
    ) -> String {
        let Common {
            denied,
            forged,
            pass,
            sessions,
            ..
        } = common;
        let plan = self.plan;
        // Require the gateway's MAC address. Otherwise a frame with a public IP address could be
        // delivered to a LAN neighbour.
        let next_hop = gateway.map_or(UNICAST.into(), |set| format!("ether daddr @{set}"));
        let mut rules = common.ended_sent.clone();
        rules.extend(self.to_internet(common, &next_hop));
        if let Some(DhcpChains {
            request_chain: ask,
            servers,
            ..
        }) = lease
        {
            rules.push(format!("udp dport 67 ip daddr 255.255.255.255 goto {ask}"));
            rules.push(format!("udp dport 67 ip daddr @{servers} goto {ask}"));
        }
        rules.push(format!("@ll,0,8 & 0x1 == 0x1 goto {denied}"));
        rules.push(format!("ip frag-off & 0x1fff == 1 goto {forged}"));
        rules.extend(sessions.sent.iter().cloned());
        // An outgoing connection from an `inbound` port could later be mistaken for an incoming
        // one, and so stay open after its `allow` entry is revoked.
        for (in_time, entry) in self.inbound_entries() {
            if entry.protocol == Protocol::Tcp && entry.ports.last() < FIRST_EPHEMERAL_PORT {
                rules.push(format!(
                    "tcp sport {} {SYN} {in_time}goto {denied}",
                    entry.ports
                ));
            }
        }
        for opening in self.openings(nic, lease, TO) {
            rules.push(format!("{opening}goto {pass}"));
        }
        rules.extend(self.fragments(plan.allow.iter().copied(), TO));
        rules.extend(self.temporary_fragments(TO, false));
        // Any internet traffic that reaches this point was sent to the wrong MAC address.
        if let Some([admitted, _]) = &common.by_name {
            rules.push(format!(
                "{}{}ip daddr @{admitted} goto {forged}",
                self.unchecked_ports(),
                TO.on_internet(plan)
            ));
        } else if plan.egress == Egress::Internet {
            rules.push(format!("{}goto {forged}", TO.on_internet(plan)));
        }
        rules.push(format!("goto {denied}"));
        self.chain(&format!("{}_sent", nic.index), rules)
    }

    /// Adds the chain for the IPv4 packets that the NIC receives, and returns its name.
    fn received(&mut self, nic: &NicPlan, common: &Common, lease: Option<&DhcpChains>) -> String {
        let Common {
            reply,
            unsolicited,
            sessions,
            ..
        } = common;
        let plan = self.plan;
        let mut rules = common.ended_received.clone();
        if let Some([_, busy]) = &common.by_name {
            rules.push(format!(
                "{}ip saddr @{busy} jump {reply}",
                FROM.on_internet(plan)
            ));
            if let Some([_, busy]) = &common.by_port {
                rules.push(format!(
                    "{}{} @{busy} jump {reply}",
                    FROM.on_internet(plan),
                    FROM.tcp_port()
                ));
            }
            rules.extend(self.replies_of_temporary_names(reply));
        } else if plan.egress == Egress::Internet {
            rules.push(format!("{}jump {reply}", FROM.on_internet(plan)));
        }
        if let Some(lease) = lease {
            rules.push(format!(
                "udp sport 67 udp dport 68 jump {}",
                lease.reply_chain
            ));
        }
        rules.extend(sessions.resets.iter().cloned());
        for opening in self.openings(nic, lease, FROM) {
            rules.push(format!("{opening}jump {reply}"));
        }
        rules.extend(sessions.received.iter().cloned());
        let inbound = plan.inbound.iter().map(|entry| entry.as_allow_entry());
        rules.extend(self.fragments(plan.allowed_destinations().chain(inbound), FROM));
        rules.extend(self.temporary_fragments(FROM, true));
        for kind in [
            "destination-unreachable",
            "time-exceeded",
            "parameter-problem",
        ] {
            rules.push(format!("icmp type {kind} accept"));
        }
        rules.push(format!("goto {unsolicited}"));
        self.chain(&format!("{}_received", nic.index), rules)
    }
}
