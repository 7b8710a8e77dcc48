//! Ports, networks and destinations.

use std::fmt;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::num::NonZeroU16;
use std::str::FromStr;

use ipnetwork::Ipv4Network;
use serde::{Deserialize, Serialize};

/// Implements serde through `Display` and `FromStr`, so that JSON uses the same syntax as the
/// policy file.
macro_rules! serde_as_text {
    ($type:ty) => {
        impl serde::Serialize for $type {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl<'de> serde::Deserialize<'de> for $type {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                <String as serde::Deserialize>::deserialize(deserializer)?
                    .parse()
                    .map_err(serde::de::Error::custom)
            }
        }
    };
}

pub(crate) use serde_as_text;

pub type Port = NonZeroU16;

pub fn parse_port(text: &str) -> Result<Port, String> {
    let digits = text.bytes().all(|b| b.is_ascii_digit());
    match text.parse() {
        Ok(port) if digits => Ok(port),
        _ => Err(format!("`{text}` is not a port from 1 to 65535")),
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Protocol {
    Tcp,
    Udp,
}

impl Protocol {
    pub const BOTH: [Self; 2] = [Self::Tcp, Self::Udp];

    pub fn number(self) -> u8 {
        match self {
            Self::Tcp => 6,
            Self::Udp => 17,
        }
    }

    /// Splits off a trailing `/tcp` or `/udp`.
    pub fn split_off(text: &str) -> (&str, Option<Self>) {
        match text.rsplit_once('/') {
            Some((rest, name)) if name.eq_ignore_ascii_case("tcp") => (rest, Some(Self::Tcp)),
            Some((rest, name)) if name.eq_ignore_ascii_case("udp") => (rest, Some(Self::Udp)),
            _ => (text, None),
        }
    }
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Tcp => "tcp",
            Self::Udp => "udp",
        })
    }
}

/// An inclusive range of ports.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ports {
    first: Port,
    last: Port,
}

impl Ports {
    pub const DNS: Self = Self::one(Port::MIN.saturating_add(52));
    pub const SSH: Self = Self::one(Port::MIN.saturating_add(21));

    pub const fn one(port: Port) -> Self {
        Self {
            first: port,
            last: port,
        }
    }

    pub fn first(self) -> u16 {
        self.first.get()
    }

    pub fn last(self) -> u16 {
        self.last.get()
    }

    pub fn contains(self, port: u16) -> bool {
        (self.first()..=self.last()).contains(&port)
    }

    /// Returns the parts of this range below and above `other`, which must overlap it.
    pub fn without(self, other: Self) -> impl Iterator<Item = Self> {
        let below = Port::new(other.first() - 1).map(|last| Self { last, ..self });
        let above = other
            .last
            .checked_add(1)
            .map(|first| Self { first, ..self });
        below
            .into_iter()
            .chain(above)
            .filter(|ports| ports.first <= ports.last)
    }
}

impl FromStr for Ports {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        let first = parse_port(first)?;
        let last = parse_port(last)?;
        if first > last {
            return Err(format!(
                "the range `{text}` runs backwards; write {last}-{first}"
            ));
        }
        Ok(Self { first, last })
    }
}

impl fmt::Display for Ports {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if self.first == self.last {
            self.first.fmt(f)
        } else {
            write!(f, "{}-{}", self.first, self.last)
        }
    }
}

/// An IPv4 network without host bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Net {
    first: Ipv4Addr,
    prefix: u8,
}

impl Net {
    pub const ALL: Self = Self::new(Ipv4Addr::UNSPECIFIED, 0);

    /// Returns the network with the given prefix length that contains `address`.
    pub const fn new(address: Ipv4Addr, prefix: u8) -> Self {
        let prefix = if prefix > 32 { 32 } else { prefix };
        Self {
            first: Ipv4Addr::from_bits(address.to_bits() & !Self::host_bits(prefix)),
            prefix,
        }
    }

    const fn host_bits(prefix: u8) -> u32 {
        u32::MAX.unbounded_shr(prefix as u32)
    }

    pub fn first(self) -> Ipv4Addr {
        self.first
    }

    pub fn last(self) -> Ipv4Addr {
        Ipv4Addr::from_bits(self.first.to_bits() | Self::host_bits(self.prefix))
    }

    pub fn prefix(self) -> u8 {
        self.prefix
    }

    pub fn contains(self, address: Ipv4Addr) -> bool {
        (self.first..=self.last()).contains(&address)
    }

    pub fn covers(self, other: Self) -> bool {
        self.prefix <= other.prefix && self.contains(other.first)
    }

    pub fn overlaps(self, other: Self) -> bool {
        self.covers(other) || other.covers(self)
    }

    pub fn size(self) -> u64 {
        1 << (32 - self.prefix)
    }

    /// Subtracts `holes` from this network, and returns the remainder as the fewest possible
    /// networks.
    pub fn without(self, holes: &[Self]) -> Vec<Self> {
        if holes.iter().any(|hole| hole.covers(self)) {
            return Vec::new();
        }
        if !holes.iter().any(|hole| self.covers(*hole)) {
            return vec![self];
        }
        let halves = [self.first, self.last()].map(|end| Self::new(end, self.prefix + 1));
        halves
            .into_iter()
            .flat_map(|half| half.without(holes))
            .collect()
    }

    /// Sorts the networks and removes those that another one contains, because nft and Proxmox both
    /// reject overlaps.
    pub fn remove_nested(nets: impl IntoIterator<Item = Self>) -> Vec<Self> {
        let mut nets: Vec<_> = nets.into_iter().collect();
        nets.sort();
        nets.dedup_by(|later, earlier| earlier.covers(*later));
        nets
    }
}

impl From<Ipv4Addr> for Net {
    fn from(address: Ipv4Addr) -> Self {
        Self::new(address, 32)
    }
}

impl From<Ipv4Network> for Net {
    fn from(network: Ipv4Network) -> Self {
        Self::new(network.ip(), network.prefix())
    }
}

pub fn parse_address(text: &str) -> Result<Ipv4Addr, String> {
    text.parse()
        .map_err(|_| format!("`{text}` is not an IPv4 address such as 192.168.1.20"))
}

impl FromStr for Net {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (address, prefix) = text.split_once('/').unwrap_or((text, "32"));
        let address = parse_address(address)?;
        let prefix = prefix
            .parse::<u8>()
            .ok()
            .filter(|bits| *bits <= 32 && bits.to_string() == prefix);
        let net = Self::new(
            address,
            prefix.ok_or(format!("`{text}` needs a prefix length from 0 to 32"))?,
        );
        if net.first != address {
            return Err(format!(
                "`{text}` has host bits set; write {address} for the host or {net} for the network"
            ));
        }
        Ok(net)
    }
}

impl fmt::Display for Net {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if self.prefix == 32 {
            self.first.fmt(f)
        } else {
            write!(f, "{}/{}", self.first, self.prefix)
        }
    }
}

serde_as_text!(Net);

/// The protocol and port of a connection. `Other` is ICMP or any other protocol without ports.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Service {
    Port(Protocol, u16),
    Other,
}

/// The destination of a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Destination {
    pub address: Ipv4Addr,
    /// The IP protocol number.
    pub protocol: u8,
    /// The port, or zero for a protocol without ports.
    pub port: u16,
}

impl Destination {
    pub fn service(self) -> Service {
        let protocol = Protocol::BOTH
            .into_iter()
            .find(|protocol| protocol.number() == self.protocol);
        protocol.map_or(Service::Other, |protocol| {
            Service::Port(protocol, self.port)
        })
    }
}

impl fmt::Display for Destination {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match (self.service(), self.protocol) {
            (Service::Port(protocol, port), _) => write!(f, "{}:{port}/{protocol}", self.address),
            (_, 1) => write!(f, "{} (icmp)", self.address),
            (_, number) => write!(f, "{} (protocol {number})", self.address),
        }
    }
}

/// An inbound TCP connection from a peer to one of the container's ports.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct InboundSession {
    pub peer: SocketAddrV4,
    pub own_port: u16,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hole_leaves_the_rest_of_a_network() {
        let net = |text: &str| text.parse::<Net>().unwrap();
        let left = net("10.0.0.0/8").without(&[net("10.64.0.0/10"), net("11.0.0.0/8")]);
        assert_eq!(left, [net("10.0.0.0/10"), net("10.128.0.0/9")]);
        assert_eq!(net("10.0.0.0/8").without(&[net("10.0.0.1")]).len(), 24);
        assert_eq!(net("10.0.0.0/8").without(&[Net::ALL]), []);
    }

    #[test]
    fn outermost_drops_covered_networks() {
        let nets = ["10.1.0.0/16", "10.0.0.0/8", "10.0.0.0/24", "11.0.0.1"]
            .map(|net| net.parse().unwrap());
        assert_eq!(Net::remove_nested(nets), [nets[1], nets[3]]);
    }
}
