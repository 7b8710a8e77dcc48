//! The chains and sets of one container.
//!
//! The bridge family has no conntrack on every kernel, so replies are told apart by TCP's flags and by sets.
//! Rules avoid anonymous sets: nft reads each of those back before every later transaction.

use super::names::{Dropped, GuestSet, MAX_TRIED, PROOF_ETHERTYPE, prefix};
use crate::model::net::{AllowEntry, Inbound, Net, Protocol};
use crate::model::plan::{Egress, NetworkPlan, NicPlan, RESOLVER_PORTS};
use crate::model::text::join;

const BROADCAST: &str = "ff:ff:ff:ff:ff:ff";
/// Version 4 with no options, so no source routing, and every raw offset below holds.
const PLAIN_IPV4: &str = "ether type ip @ll,112,8 0x45";
const UNICAST: &str = "@ll,0,8 & 0x1 == 0x0";
const NOT_SYN: &str = "tcp flags & (syn | ack) != syn";
/// A later fragment has no ports. At offset 1 it could overwrite TCP's flags.
const LATER_FRAGMENT: &str = "ip frag-off & 0x1fff > 1";
/// Linux picks source ports from here up.
const FIRST_EPHEMERAL_PORT: u16 = 32768;

#[derive(Default)]
pub struct Objects {
    /// Names and definitions.
    pub sets: Vec<(String, String)>,
    /// Names and rules, each chain after those that it refers to.
    pub chains: Vec<(String, Vec<String>)>,
    /// For each planned veth, the chains for what it sends and receives.
    pub entries: Vec<(String, [String; 2])>,
}

/// Counting is a rule of its own, because a full set ends the rule that updates it.
fn count_and_drop(why: Dropped, interface: &str) -> [String; 2] {
    [format!("update @{} {{ {interface} }}", why.set()), "drop".into()]
}

/// Which end of a packet the container's peer is.
#[derive(Clone, Copy)]
struct Peer {
    address: &'static str,
    port: &'static str,
    own_port: &'static str,
}

const TO: Peer = Peer { address: "ip daddr", port: "dport", own_port: "sport" };
const FROM: Peer = Peer { address: "ip saddr", port: "sport", own_port: "dport" };

impl Peer {
    fn within(self, net: Net) -> String {
        if net == Net::ALL { String::new() } else { format!("{} {net} ", self.address) }
    }

    fn allowed_by(self, entry: AllowEntry) -> Vec<String> {
        let within = self.within(entry.net);
        let one = |protocol| match entry.ports {
            Some(ports) => format!("{within}{protocol} {} {ports} ", self.port),
            None => format!("{within}ip protocol {protocol} "),
        };
        if entry.is_whole() { vec![within] } else { entry.protocols().map(one).collect() }
    }

    fn on_internet(self, plan: &NetworkPlan) -> String {
        let address = self.address;
        let not_local = match plan.local.len() {
            0..=4 => plan.local.iter().map(|net| format!("{address} != {net} ")).collect(),
            _ => format!("{address} != {{ {} }} ", join(&plan.local)),
        };
        format!("{address} != @private {not_local}")
    }

    fn inbound(self, entry: Inbound) -> String {
        format!("{}{} {} {} ", self.within(entry.from), entry.protocol, self.own_port, entry.ports)
    }

    fn flow(self) -> String {
        format!("{} . udp {} . udp {}", self.address, self.port, self.own_port)
    }

    fn session(self, protocol: Protocol) -> String {
        format!("{} . ip protocol . {protocol} {} . {protocol} {}", self.address, self.port, self.own_port)
    }
}

/// The chains that all NICs of a container share.
struct Common {
    denied: String,
    forged: String,
    pass: String,
    reply: String,
    peers: String,
    flows: String,
    /// The sets of admitted and of busy addresses.
    by_name: Option<[String; 2]>,
}

struct Builder<'a> {
    plan: &'a NetworkPlan,
    objects: Objects,
}

impl Objects {
    pub fn of(plan: &NetworkPlan) -> Self {
        let mut builder = Builder { plan, objects: Self::default() };
        let common = builder.common();
        for nic in &plan.nics {
            builder.nic(nic, &common);
        }
        builder.objects
    }
}

/// The container's chains in the `bridge` table.
pub fn chain_names(plan: &NetworkPlan) -> impl Iterator<Item = String> {
    Objects::of(plan).chains.into_iter().map(|(name, _)| name)
}

impl Builder<'_> {
    fn set(&mut self, set: GuestSet) -> String {
        // The kernel caps a set without a size at 65535, and does not allocate for that many in advance.
        let expiring = "flags dynamic,timeout; gc-interval 20s; timeout";
        let definition = match set {
            GuestSet::Flows => format!("type ipv4_addr . inet_service . inet_service; {expiring} 3m"),
            // Longer than the two hours after which TCP sends a keepalive.
            GuestSet::Peers => {
                format!("type ipv4_addr . inet_proto . inet_service . inet_service; {expiring} 3h")
            }
            GuestSet::Tried => format!(
                "type ipv4_addr . inet_proto . inet_service; size {MAX_TRIED}; counter; {expiring} 1h"
            ),
            GuestSet::Probes => "type ipv4_addr . inet_proto . inet_service; counter; flags timeout".into(),
            GuestSet::Admitted => "type ipv4_addr; flags timeout; gc-interval 20s".into(),
            GuestSet::Busy => format!("type ipv4_addr; {expiring} 3h"),
            GuestSet::Lease(_) => "typeof @th,192,32; flags dynamic; size 8".into(),
            GuestSet::DhcpServer(_) => "type ipv4_addr; flags dynamic; size 4".into(),
            GuestSet::GatewayMac(_) => "type ether_addr; flags dynamic; size 16".into(),
        };
        let name = set.set(self.plan.vmid);
        self.objects.sets.push((name.clone(), definition));
        name
    }

    fn chain(&mut self, suffix: &str, rules: impl IntoIterator<Item = String>) -> String {
        let name = prefix(self.plan.vmid) + suffix;
        self.objects.chains.push((name.clone(), rules.into_iter().collect()));
        name
    }

    fn common(&mut self) -> Common {
        let [flows, peers, tried] =
            [GuestSet::Flows, GuestSet::Peers, GuestSet::Tried].map(|set| self.set(set));
        let by_name = self
            .plan
            .egress
            .is_by_name()
            .then(|| [GuestSet::Admitted, GuestSet::Busy].map(|set| self.set(set)));
        let first = "ip frag-off & 0x1fff == 0";
        let mut keys = Protocol::BOTH
            .map(|p| (format!("{first} ip protocol {p}"), format!("ip daddr . ip protocol . {p} dport")))
            .to_vec();
        // A key cannot hold a constant, so the port of a protocol without ports is a field masked to nothing.
        keys.push((
            "ip protocol != tcp ip protocol != udp".into(),
            "ip daddr . ip protocol . th dport & 0".into(),
        ));
        let probes = self.set(GuestSet::Probes);
        let probe =
            self.chain("probe", keys.iter().map(|(when, key)| format!("{when} {key} @{probes} drop")));
        let mut denied = vec![format!("jump {probe}")];
        denied.extend(keys.iter().map(|(when, key)| format!("{when} update @{tried} {{ {key} }}")));
        denied.extend(count_and_drop(Dropped::Denied, "iifname"));
        let denied = self.chain("denied", denied);
        let proof = format!("update @{} {{ iifname }} drop", Dropped::Proof.set());
        let other_types = [
            format!("ether type {PROOF_ETHERTYPE:#x} {proof}"),
            // The empty packet of `verify`.
            format!("ip6 saddr :: ip6 nexthdr 59 {proof}"),
            format!("ether type ip6 update @{} {{ iifname }} drop", Dropped::Ipv6.set()),
            format!("jump {probe}"),
        ];
        let forged =
            self.chain("forged", other_types.into_iter().chain(count_and_drop(Dropped::Forged, "iifname")));
        // Each expression costs every packet, so the usual ones end at the first rule or match none.
        let pass = [
            format!("udp dport != 67-68 update @{flows} {{ {} }} accept", TO.flow()),
            format!("udp dport 67-68 {first} goto {denied}"),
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
            denied,
            forged,
            peers,
            flows,
            by_name,
        }
    }

    fn nic(&mut self, nic: &NicPlan, common: &Common) {
        let index = nic.index;
        let mac = nic.mac;
        let gateway = nic.gateway.map(|address| (address, self.set(GuestSet::GatewayMac(index))));
        let lease = nic.address.is_none().then(|| self.lease(nic, common));
        // `@ll` offsets, because nft lists `@nh` ones as text that it cannot load.
        let (own_ip, own_arp) = match nic.address {
            Some(address) => (format!("ip saddr {address}"), format!("arp saddr ip {address}")),
            None => {
                let set = GuestSet::Lease(index).set(self.plan.vmid);
                (format!("@ll,208,32 @{set}"), format!("@ll,224,32 @{set}"))
            }
        };

        let sent = self.sent(nic, common, lease.as_ref(), gateway.as_ref().map(|(_, set)| set));
        let arp = format!("ether saddr {mac} ether type arp @nh,0,48 0x108000604 arp saddr ether {mac}");
        let mut from = vec![
            format!("ether saddr {mac} {PLAIN_IPV4} {own_ip} goto {sent}"),
            format!("{arp} {own_arp} {UNICAST} accept"),
            format!("{arp} {own_arp} ether daddr {BROADCAST} accept"),
            format!("{arp} arp operation request arp saddr ip 0.0.0.0 ether daddr {BROADCAST} accept"),
        ];
        if let Some(Lease { ask, .. }) = &lease {
            from.push(format!(
                "ether saddr {mac} {PLAIN_IPV4} ip saddr 0.0.0.0 ip daddr 255.255.255.255 goto {ask}"
            ));
        }
        from.push(format!("goto {}", common.forged));

        let received = self.received(nic, common, lease.as_ref());
        let mut to = vec![format!("ether daddr {mac} ether type ip goto {received}")];
        if let Some((address, set)) = gateway {
            to.push(format!("ether type arp arp saddr ip {address} add @{set} {{ arp saddr ether }}"));
        }
        to.push(format!("ether daddr {mac} ether type arp accept"));
        to.push(format!("ether daddr {BROADCAST} ether type arp accept"));
        if let Some(Lease { answer, .. }) = lease {
            to.push(format!("ether daddr {BROADCAST} ether type ip udp sport 67 udp dport 68 jump {answer}"));
        }
        to.push("drop".into());

        let chains = [self.chain(&format!("{index}_from"), from), self.chain(&format!("{index}_to"), to)];
        self.objects.entries.push((self.plan.vmid.veth(index), chains));
    }

    /// The rules learn the container's address from the server's reply, and never from the container.
    fn lease(&mut self, nic: &NicPlan, common: &Common) -> Lease {
        let lease = self.set(GuestSet::Lease(nic.index));
        let servers = self.set(GuestSet::DhcpServer(nic.index));
        let chaddr = format!("@th,288,48 0x{}", nic.mac.to_string().replace(':', ""));
        // A whole BOOTREQUEST for Ethernet, through no relay, for its own MAC address.
        let request = format!(
            "ip frag-off & 0x3fff == 0 udp sport 68 udp dport 67 @th,64,24 0x10106 @th,256,32 0 {chaddr}"
        );
        // ciaddr is empty or its own. The limit keeps it from draining the server's pool quickly.
        let ask = [
            format!("@th,160,32 != 0 @th,160,32 != @{lease} goto {}", common.forged),
            format!("{request} limit rate 12/minute burst 30 packets accept"),
            format!("goto {}", common.forged),
        ];
        let mut answer = vec![
            format!("{}return", FROM.on_internet(self.plan)),
            format!("{} return", chaddr.replacen(' ', " != ", 1)),
        ];
        let never = [0].into_iter().chain(self.plan.never_leased.iter().map(|address| address.to_bits()));
        answer.extend(never.map(|address| format!("@th,192,32 {address:#x} accept")));
        answer.extend([
            format!("@th,64,8 2 add @{lease} {{ @th,192,32 }}"),
            format!("@th,64,8 2 add @{servers} {{ ip saddr }}"),
            "accept".into(),
        ]);
        let index = nic.index;
        Lease {
            ask: self.chain(&format!("{index}_ask"), ask),
            answer: self.chain(&format!("{index}_answer"), answer),
            servers,
        }
    }

    /// Matches for the peers that the container may connect to besides the internet.
    fn openings(&self, nic: &NicPlan, lease: Option<&Lease>, peer: Peer) -> Vec<String> {
        let mut matches: Vec<_> = self.plan.openings().flat_map(|entry| peer.allowed_by(entry)).collect();
        if let (Some(net), Some(lease)) = (self.plan.dhcp_resolver_net(nic), lease) {
            let dns = peer.allowed_by(AllowEntry::dns(net));
            matches.extend(dns.into_iter().map(|rest| format!("{} @{} {rest}", peer.address, lease.servers)));
        }
        matches
    }

    /// Rules that let later fragments of UDP pass for entries that allow only some ports.
    fn fragments(
        &self,
        entries: impl Iterator<Item = AllowEntry>,
        peer: Peer,
    ) -> impl Iterator<Item = String> {
        let by_port = entries.filter(|entry| entry.ports.is_some() && entry.protocol != Some(Protocol::Tcp));
        let nets = Net::outermost(by_port.map(|entry| entry.net));
        nets.into_iter()
            .map(move |net| format!("{LATER_FRAGMENT} {}ip protocol udp accept", peer.within(net)))
    }

    /// Under egress by name, a new connection needs an admitted address.
    /// An open connection continues after the address expires.
    fn to_internet(&self, common: &Common, next_hop: &str) -> Vec<String> {
        let Common { denied, pass, flows, .. } = common;
        let internet = format!("{}{next_hop}", TO.on_internet(self.plan));
        let Some([admitted, busy]) = &common.by_name else {
            return if self.plan.egress == Egress::Internet {
                vec![format!("{internet} goto {pass}")]
            } else {
                Vec::new()
            };
        };
        let resolvers = Protocol::BOTH
            .into_iter()
            .flat_map(|protocol| RESOLVER_PORTS.map(|port| format!("{protocol} dport {port} goto {denied}")));
        let go_on = format!("update @{busy} {{ ip daddr }} goto {pass}");
        let open = [NOT_SYN.into(), format!("{} @{flows}", TO.flow()), LATER_FRAGMENT.into()];
        resolvers
            .chain([format!("ip daddr @{admitted} {internet} {go_on}")])
            .chain(open.map(|open| format!("ip daddr @{busy} {open} {internet} {go_on}")))
            .collect()
    }

    fn sent(
        &mut self,
        nic: &NicPlan,
        common: &Common,
        lease: Option<&Lease>,
        gateway: Option<&String>,
    ) -> String {
        let Common { denied, forged, pass, peers, .. } = common;
        let plan = self.plan;
        // A public address in a frame for a neighbour's MAC address would arrive at that neighbour.
        let next_hop = gateway.map_or(UNICAST.into(), |set| format!("ether daddr @{set}"));
        let mut rules = self.to_internet(common, &next_hop);
        if let Some(Lease { ask, servers, .. }) = lease {
            rules.push(format!("udp dport 67 ip daddr 255.255.255.255 goto {ask}"));
            rules.push(format!("udp dport 67 ip daddr @{servers} goto {ask}"));
        }
        rules.push(format!("@ll,0,8 & 0x1 == 0x1 goto {denied}"));
        rules.push(format!("ip frag-off & 0x1fff == 1 goto {forged}"));
        for &entry in &plan.inbound {
            let inbound = TO.inbound(entry);
            let session = TO.session(entry.protocol);
            let not_syn = if entry.protocol == Protocol::Tcp { NOT_SYN } else { "" };
            rules.push(format!(
                "{inbound}{not_syn} {session} @{peers} update @{peers} {{ {session} }} accept"
            ));
        }
        // An outgoing connection from an `inbound` port could later be taken for an incoming one,
        // and so stay open after its `allow` entry is revoked.
        for entry in &plan.inbound {
            if entry.protocol == Protocol::Tcp && entry.ports.last() < FIRST_EPHEMERAL_PORT {
                rules.push(format!("tcp sport {} tcp flags & (syn | ack) == syn goto {denied}", entry.ports));
            }
        }
        for opening in self.openings(nic, lease, TO) {
            rules.push(format!("{opening}goto {pass}"));
        }
        rules.extend(self.fragments(plan.allow.iter().copied(), TO));
        // What is left of the internet went to the wrong MAC address.
        if let Some([admitted, _]) = &common.by_name {
            rules.push(format!("{}ip daddr @{admitted} goto {forged}", TO.on_internet(plan)));
        } else if plan.egress == Egress::Internet {
            rules.push(format!("{}goto {forged}", TO.on_internet(plan)));
        }
        rules.push(format!("goto {denied}"));
        self.chain(&format!("{}_sent", nic.index), rules)
    }

    fn received(&mut self, nic: &NicPlan, common: &Common, lease: Option<&Lease>) -> String {
        let Common { reply, peers, .. } = common;
        let plan = self.plan;
        let mut rules = Vec::new();
        if let Some([_, busy]) = &common.by_name {
            rules.push(format!("{}ip saddr @{busy} jump {reply}", FROM.on_internet(plan)));
        } else if plan.egress == Egress::Internet {
            rules.push(format!("{}jump {reply}", FROM.on_internet(plan)));
        }
        if let Some(lease) = lease {
            rules.push(format!("udp sport 67 udp dport 68 jump {}", lease.answer));
        }
        for opening in self.openings(nic, lease, FROM) {
            rules.push(format!("{opening}jump {reply}"));
        }
        for &entry in &plan.inbound {
            rules.push(format!(
                "{}update @{peers} {{ {} }} accept",
                FROM.inbound(entry),
                FROM.session(entry.protocol)
            ));
        }
        let inbound = plan.inbound.iter().map(|entry| entry.as_allow_entry());
        rules.extend(self.fragments(plan.openings().chain(inbound), FROM));
        for kind in ["destination-unreachable", "time-exceeded", "parameter-problem"] {
            rules.push(format!("icmp type {kind} accept"));
        }
        rules.extend(count_and_drop(Dropped::Unsolicited, "oifname"));
        self.chain(&format!("{}_received", nic.index), rules)
    }
}

/// The DHCP chains of one NIC, and its set of servers.
struct Lease {
    ask: String,
    answer: String,
    servers: String,
}
