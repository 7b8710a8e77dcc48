//! The keys of nftables sets and maps, in the kernel's encoding.

use std::net::{Ipv4Addr, SocketAddrV4};

use agentguard_plan::model::denial_counts::Forgery;
use agentguard_plan::model::net::{Destination, InboundSession, Protocol};
use agentguard_pve::id::Mac;
use agentguard_sys::netlink::constants::IFNAMSIZ;
use agentguard_sys::netlink::text;

/// Each field of a concatenation is padded to a whole number of 32-bit registers.
const REGISTER_SIZE: usize = 4;

/// The key of an element in a set or map.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SetKey(Vec<u8>);

impl SetKey {
    pub fn new(value: impl KeyType) -> Self {
        Self(value.encode())
    }

    /// Builds a key of the type `ifname`.
    pub fn interface(name: &str) -> Self {
        let mut bytes = Vec::from(name);
        bytes.resize(IFNAMSIZ, 0);
        Self(bytes)
    }

    /// Returns the value, or `None` if the key has another size or is not a valid `T`.
    pub fn decode<T: KeyType>(&self) -> Option<T> {
        T::decode(&self.0)
    }

    /// Returns the name in a key of the type `ifname`.
    pub fn interface_name(&self) -> String {
        text(&self.0)
    }

    pub(super) fn from_bytes(bytes: &[u8]) -> Self {
        Self(bytes.to_vec())
    }

    pub(super) fn as_bytes(&self) -> &[u8] {
        &self.0
    }
}

/// A Rust type that corresponds to an nftables data type. A pair is a concatenation, and nested
/// pairs are longer concatenations.
pub trait KeyType: Sized {
    /// The length of the encoding in bytes.
    const SIZE: usize;

    fn encode(self) -> Vec<u8>;

    /// Decodes exactly [`Self::SIZE`] bytes.
    fn decode(bytes: &[u8]) -> Option<Self>;
}

/// `ipv4_addr`
impl KeyType for Ipv4Addr {
    const SIZE: usize = 4;

    fn encode(self) -> Vec<u8> {
        self.octets().into()
    }

    fn decode(bytes: &[u8]) -> Option<Self> {
        <[u8; 4]>::try_from(bytes).ok().map(Self::from)
    }
}

/// `ether_addr`
impl KeyType for Mac {
    const SIZE: usize = 6;

    fn encode(self) -> Vec<u8> {
        self.octets().into()
    }

    fn decode(bytes: &[u8]) -> Option<Self> {
        Self::from_bytes(bytes)
    }
}

/// `inet_proto`
impl KeyType for u8 {
    const SIZE: usize = 1;

    fn encode(self) -> Vec<u8> {
        vec![self]
    }

    fn decode(bytes: &[u8]) -> Option<Self> {
        bytes.try_into().ok().map(Self::from_be_bytes)
    }
}

/// `inet_service`, which is a port in network byte order.
impl KeyType for u16 {
    const SIZE: usize = 2;

    fn encode(self) -> Vec<u8> {
        self.to_be_bytes().into()
    }

    fn decode(bytes: &[u8]) -> Option<Self> {
        bytes.try_into().ok().map(Self::from_be_bytes)
    }
}

const fn padded(size: usize) -> usize {
    size.next_multiple_of(REGISTER_SIZE)
}

/// `A . B`
impl<A: KeyType, B: KeyType> KeyType for (A, B) {
    const SIZE: usize = padded(A::SIZE) + padded(B::SIZE);

    fn encode(self) -> Vec<u8> {
        let mut bytes = self.0.encode();
        bytes.resize(padded(A::SIZE), 0);
        bytes.extend(self.1.encode());
        bytes.resize(Self::SIZE, 0);
        bytes
    }

    fn decode(bytes: &[u8]) -> Option<Self> {
        if bytes.len() != Self::SIZE {
            return None;
        }
        let (first, second) = bytes.split_at_checked(padded(A::SIZE))?;
        Some((
            A::decode(first.get(..A::SIZE)?)?,
            B::decode(second.get(..B::SIZE)?)?,
        ))
    }
}

/// `ipv4_addr . inet_proto . inet_service`
impl KeyType for Destination {
    const SIZE: usize = <((Ipv4Addr, u8), u16)>::SIZE;

    fn encode(self) -> Vec<u8> {
        ((self.address, self.protocol), self.port).encode()
    }

    fn decode(bytes: &[u8]) -> Option<Self> {
        let ((address, protocol), port) = KeyType::decode(bytes)?;
        Some(Self {
            address,
            protocol,
            port,
        })
    }
}

/// `ipv4_addr . inet_proto . inet_service . inet_service`: the peer, and then the container's port.
/// Only TCP connections are sessions.
impl KeyType for InboundSession {
    const SIZE: usize = <(Destination, u16)>::SIZE;

    fn encode(self) -> Vec<u8> {
        let peer = Destination {
            address: *self.peer.ip(),
            protocol: Protocol::Tcp.number(),
            port: self.peer.port(),
        };
        (peer, self.own_port).encode()
    }

    fn decode(bytes: &[u8]) -> Option<Self> {
        let (peer, own_port) = <(Destination, u16)>::decode(bytes)?;
        if peer.protocol != Protocol::Tcp.number() {
            return None;
        }
        Some(Self {
            peer: SocketAddrV4::new(peer.address, peer.port),
            own_port,
        })
    }
}

/// `ether_addr . ether_addr . ipv4_addr`
impl KeyType for Forgery {
    const SIZE: usize = <((Mac, Mac), Ipv4Addr)>::SIZE;

    fn encode(self) -> Vec<u8> {
        ((self.from, self.to), self.source).encode()
    }

    fn decode(bytes: &[u8]) -> Option<Self> {
        let ((from, to), source) = KeyType::decode(bytes)?;
        Some(Self { from, to, source })
    }
}

#[cfg(test)]
mod tests {
    use std::fmt::Debug;

    use super::*;

    const ADDRESS: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);

    fn mac(last: u8) -> Mac {
        Mac::from_bytes(&[2, 0, 0, 0, 0, last]).unwrap()
    }

    #[track_caller]
    fn assert_layout<T: KeyType + Clone + Debug + PartialEq>(value: T, bytes: &[u8]) {
        assert_eq!(T::SIZE, bytes.len());
        assert_eq!(SetKey::new(value.clone()).as_bytes(), bytes);
        assert_eq!(SetKey::from_bytes(bytes).decode(), Some(value));
        assert_eq!(SetKey::from_bytes(&bytes[1..]).decode::<T>(), None);
        assert_eq!(SetKey([bytes, &[0]].concat()).decode::<T>(), None);
    }

    #[test]
    fn single_fields_are_not_padded() {
        assert_layout(ADDRESS, &[192, 0, 2, 1]);
        assert_layout(mac(1), &[2, 0, 0, 0, 0, 1]);
        assert_layout(17u8, &[17]);
        assert_layout(443u16, &[1, 187]);
    }

    #[test]
    fn concatenated_fields_are_padded_to_four_bytes() {
        assert_layout((ADDRESS, 443u16), &[192, 0, 2, 1, 1, 187, 0, 0]);
        let destination = Destination {
            address: ADDRESS,
            protocol: 17,
            port: 443,
        };
        assert_layout(destination, &[192, 0, 2, 1, 17, 0, 0, 0, 1, 187, 0, 0]);
        let forgery = Forgery {
            from: mac(1),
            to: mac(9),
            source: ADDRESS,
        };
        assert_layout(
            forgery,
            &[2, 0, 0, 0, 0, 1, 0, 0, 2, 0, 0, 0, 0, 9, 0, 0, 192, 0, 2, 1],
        );
    }

    #[test]
    fn only_tcp_keys_are_sessions() {
        let session = InboundSession {
            peer: SocketAddrV4::new(ADDRESS, 0x9c40),
            own_port: 22,
        };
        let mut bytes = [192, 0, 2, 1, 6, 0, 0, 0, 0x9c, 0x40, 0, 0, 0, 22, 0, 0];
        assert_layout(session, &bytes);
        bytes[4] = 17;
        assert_eq!(SetKey::from_bytes(&bytes).decode::<InboundSession>(), None);
    }

    #[test]
    fn interface_names_are_padded_to_sixteen_bytes() {
        let key = SetKey::interface("veth101i0");
        assert_eq!(key.as_bytes(), b"veth101i0\0\0\0\0\0\0\0");
        assert_eq!(key.interface_name(), "veth101i0");
    }
}
