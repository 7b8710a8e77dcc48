//! Sets of IP addresses, stored as sorted ranges so that a whole network can be evaluated without
//! sampling.

use std::collections::BTreeMap;
use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ops::RangeInclusive;

use ipnetwork::IpNetwork;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum IpFamily {
    V4,
    V6,
}

impl IpFamily {
    pub fn of(address: IpAddr) -> Self {
        if address.is_ipv4() {
            Self::V4
        } else {
            Self::V6
        }
    }

    pub fn bits(self) -> u8 {
        match self {
            Self::V4 => 32,
            Self::V6 => 128,
        }
    }

    fn address(self, number: u128) -> IpAddr {
        match self {
            Self::V4 => Ipv4Addr::from_bits(number as u32).into(),
            Self::V6 => Ipv6Addr::from_bits(number).into(),
        }
    }
}

/// An inclusive range of IP addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Span {
    pub family: IpFamily,
    first: u128,
    last: u128,
}

impl Span {
    pub fn all(family: IpFamily) -> Self {
        Self {
            family,
            first: 0,
            last: low_bits(family.bits()),
        }
    }

    /// Returns the range from `first` to `last`, or `None` if they are reversed or of different
    /// families.
    pub fn between(first: IpAddr, last: IpAddr) -> Option<Self> {
        let first = Self::from(first);
        let last = Self::from(last);
        (first.family == last.family && first <= last).then_some(Self {
            last: last.last,
            ..first
        })
    }

    pub fn ipv4(self) -> Option<RangeInclusive<Ipv4Addr>> {
        let range = Ipv4Addr::from_bits(self.first as u32)..=Ipv4Addr::from_bits(self.last as u32);
        (self.family == IpFamily::V4).then_some(range)
    }

    pub fn overlaps(self, other: Self) -> bool {
        self.family == other.family && self.first <= other.last && other.first <= self.last
    }

    /// Splits the range into the smallest possible number of CIDR networks.
    pub fn networks(self) -> impl Iterator<Item = Self> {
        let starting_at = move |first: u128| {
            let sizes = (0..=first.trailing_zeros().min(self.family.bits().into()) as u8).rev();
            let last = sizes
                .map(|bits| first | low_bits(bits))
                .find(|&last| last <= self.last)?;
            Some(Self {
                first,
                last,
                ..self
            })
        };
        std::iter::successors(starting_at(self.first), move |before| {
            starting_at(before.last.checked_add(1)?)
        })
    }

    pub fn covers(self, other: Self) -> bool {
        self.family == other.family && self.first <= other.first && other.last <= self.last
    }
}

fn low_bits(count: u8) -> u128 {
    u128::MAX.checked_shr(128 - u32::from(count)).unwrap_or(0)
}

impl From<IpAddr> for Span {
    fn from(address: IpAddr) -> Self {
        let number = match address {
            IpAddr::V4(address) => address.to_bits().into(),
            IpAddr::V6(address) => address.to_bits(),
        };
        Self {
            family: IpFamily::of(address),
            first: number,
            last: number,
        }
    }
}

impl From<IpNetwork> for Span {
    fn from(network: IpNetwork) -> Self {
        let Self { family, first, .. } = network.ip().into();
        let host = low_bits(family.bits() - network.prefix());
        Self {
            family,
            first: first & !host,
            last: first | host,
        }
    }
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let first = self.family.address(self.first);
        let host = self.last - self.first;
        if host == 0 {
            write!(f, "{first}")
        } else if host & host.wrapping_add(1) == 0 && self.first & host == 0 {
            write!(
                f,
                "{first}/{}",
                u32::from(self.family.bits()) - host.count_ones()
            )
        } else {
            write!(f, "{first}-{}", self.family.address(self.last))
        }
    }
}

/// Clears the host bits, and converts an IPv4-mapped network to IPv4. pveproxy logs its clients in
/// the mapped form.
pub fn canonical(network: IpNetwork) -> IpNetwork {
    let address = network.network();
    let plain = address.to_canonical();
    let shortened = IpFamily::of(address).bits() - IpFamily::of(plain).bits();
    IpNetwork::new(plain, network.prefix().saturating_sub(shortened)).unwrap_or(network)
}

/// Formats a network as Proxmox does, which omits the prefix length of a single address.
pub fn format_network(network: IpNetwork) -> String {
    Span::from(canonical(network)).to_string()
}

/// A set of IPv4 and IPv6 addresses, stored as sorted, disjoint ranges.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct AddressSet(Vec<Span>);

impl AddressSet {
    pub fn contains(&self, address: IpAddr) -> bool {
        self.covers(address.into())
    }

    pub fn covers(&self, network: IpNetwork) -> bool {
        self.first_candidate(network.into())
            .is_some_and(|span| span.covers(network.into()))
    }

    pub fn overlaps(&self, network: IpNetwork) -> bool {
        self.first_candidate(network.into())
            .is_some_and(|span| span.overlaps(network.into()))
    }

    /// Returns the first and last address of each range, in ascending order.
    pub fn ranges(&self) -> impl Iterator<Item = (IpAddr, IpAddr)> {
        self.0.iter().map(|span| {
            (
                span.family.address(span.first),
                span.family.address(span.last),
            )
        })
    }

    pub(super) fn everything() -> Self {
        Self(vec![Span::all(IpFamily::V4), Span::all(IpFamily::V6)])
    }

    pub(super) fn spans(&self) -> &[Span] {
        &self.0
    }

    pub(super) fn without(&self, other: &Self) -> Self {
        let mut pool = Pool::new(self);
        for &span in other.spans() {
            pool.take(span);
        }
        Self::of(pool.0.into_values())
    }

    pub(super) fn of<T: Into<Span>>(items: impl IntoIterator<Item = T>) -> Self {
        let mut spans: Vec<Span> = items.into_iter().map(Into::into).collect();
        spans.sort_unstable();
        spans.dedup_by(|next, kept| {
            let joins = next.family == kept.family && next.first <= kept.last.saturating_add(1);
            if joins {
                kept.last = kept.last.max(next.last);
            }
            joins
        });
        Self(spans)
    }

    /// Returns the first range that does not end before `wanted` starts.
    fn first_candidate(&self, wanted: Span) -> Option<&Span> {
        self.0.get(
            self.0
                .partition_point(|span| (span.family, span.last) < (wanted.family, wanted.first)),
        )
    }
}

impl fmt::Display for AddressSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let spans: Vec<String> = self.0.iter().map(Span::to_string).collect();
        f.write_str(&spans.join(","))
    }
}

/// The addresses that have not been claimed yet, keyed by the last address of each range.
pub(super) struct Pool(BTreeMap<(IpFamily, u128), Span>);

impl Pool {
    pub fn new(set: &AddressSet) -> Self {
        Self(
            set.0
                .iter()
                .map(|&span| ((span.family, span.last), span))
                .collect(),
        )
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Removes and returns the parts of `wanted` that are still in the pool.
    pub fn take(&mut self, wanted: Span) -> Vec<Span> {
        let mut taken = Vec::new();
        while let Some((&key, &span)) = self.0.range((wanted.family, wanted.first)..).next() {
            if !span.overlaps(wanted) {
                break;
            }
            self.0.remove(&key);
            if span.first < wanted.first {
                self.0.insert(
                    (span.family, wanted.first - 1),
                    Span {
                        last: wanted.first - 1,
                        ..span
                    },
                );
            }
            if span.last > wanted.last {
                self.0.insert(
                    key,
                    Span {
                        first: wanted.last + 1,
                        ..span
                    },
                );
            }
            taken.push(Span {
                first: span.first.max(wanted.first),
                last: span.last.min(wanted.last),
                ..span
            });
        }
        taken
    }
}
