//! The range of IP addresses from which each copy of a container is assigned one.

use std::net::Ipv4Addr;
use std::str::FromStr;

use ipnetwork::Ipv4Network;

/// An inclusive IPv4 range, written `10.77.0.100-10.77.0.150/24`, or `10.77.0.100/24` for a single
/// address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AddressRange {
    pub first: Ipv4Network,
    pub last: Ipv4Addr,
}

impl AddressRange {
    pub fn addresses(self) -> impl Iterator<Item = Ipv4Network> {
        (self.first.ip()..=self.last)
            .filter_map(move |address| Ipv4Network::new(address, self.first.prefix()).ok())
    }
}

impl FromStr for AddressRange {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parse = || {
            let (addresses, prefix) = text.split_once('/')?;
            let (first, last) = addresses.split_once('-').unwrap_or((addresses, addresses));
            let first =
                Ipv4Network::new(first.trim().parse().ok()?, prefix.trim().parse().ok()?).ok()?;
            let last = last.trim().parse().ok()?;
            (first.contains(last) && first.ip() <= last).then_some(Self { first, last })
        };
        parse().ok_or(
            "write an address such as 10.77.0.100/24, or a range such as 10.77.0.100-10.77.0.150/24".into(),
        )
    }
}
