//! A policy's `allow` and `inbound` entries.

use std::fmt;
use std::net::Ipv4Addr;
use std::str::FromStr;

use super::net::{Net, Ports, Protocol, Service, serde_as_text};

/// An `allow` entry: `NET[:PORTS][/PROTOCOL]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct AllowEntry {
    pub net: Net,
    pub ports: Option<Ports>,
    pub protocol: Option<Protocol>,
}

impl AllowEntry {
    pub fn dns(net: Net) -> Self {
        Self {
            net,
            ports: Some(Ports::DNS),
            protocol: None,
        }
    }

    /// Returns whether the entry allows every port and protocol, including ICMP.
    pub fn allows_all_protocols(self) -> bool {
        self.ports.is_none() && self.protocol.is_none()
    }

    pub fn protocols(self) -> impl Iterator<Item = Protocol> {
        Protocol::BOTH
            .into_iter()
            .filter(move |protocol| self.protocol.is_none_or(|only| only == *protocol))
    }

    pub fn admits(self, address: Ipv4Addr, service: Service) -> bool {
        self.net.contains(address)
            && match service {
                Service::Port(protocol, port) => {
                    self.protocols().any(|allowed| allowed == protocol)
                        && self.ports.is_none_or(|ports| ports.contains(port))
                }
                Service::Other => self.allows_all_protocols(),
            }
    }

    pub fn overlaps(self, other: Self) -> bool {
        let ports = self
            .ports
            .zip(other.ports)
            .is_none_or(|(a, b)| a.first() <= b.last() && b.first() <= a.last());
        let protocols = self
            .protocol
            .zip(other.protocol)
            .is_none_or(|(a, b)| a == b);
        self.net.overlaps(other.net) && ports && protocols
    }

    pub fn covers(self, other: Self) -> bool {
        let within = |ports: Ports| {
            other
                .ports
                .is_some_and(|p| ports.contains(p.first()) && ports.contains(p.last()))
        };
        self.net.covers(other.net)
            && self.ports.is_none_or(within)
            && self
                .protocol
                .is_none_or(|protocol| other.protocol == Some(protocol))
    }
}

impl FromStr for AllowEntry {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.contains("://") {
            return Err(format!(
                "`{text}` is a URL; write only its host, such as 192.168.1.20:11434 or api.example.org"
            ));
        }
        if text.matches(':').count() > 1 {
            return Err(format!(
                "`{text}` looks like IPv6, which is always blocked; write ADDR:PORT or ADDR:FROM-TO"
            ));
        }
        let (rest, protocol) = Protocol::split_off(text.trim());
        let (net, ports) = match rest.split_once(':') {
            Some((net, ports)) => (net, Some(ports.parse()?)),
            None => (rest, None),
        };
        Ok(Self {
            net: net.parse()?,
            ports,
            protocol,
        })
    }
}

impl fmt::Display for AllowEntry {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.net.fmt(f)?;
        if let Some(ports) = self.ports {
            write!(f, ":{ports}")?;
        }
        if let Some(protocol) = self.protocol {
            write!(f, "/{protocol}")?;
        }
        Ok(())
    }
}

serde_as_text!(AllowEntry);

/// An `inbound` entry: `PORTS[/PROTOCOL][ from NET]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Inbound {
    pub ports: Ports,
    pub protocol: Protocol,
    pub from: Net,
}

impl Inbound {
    pub const SSH: Self = Self {
        ports: Ports::SSH,
        protocol: Protocol::Tcp,
        from: Net::ALL,
    };

    /// Converts this entry to an [`AllowEntry`] whose network is the peer's and whose ports are the
    /// container's.
    pub fn as_allow_entry(self) -> AllowEntry {
        AllowEntry {
            net: self.from,
            ports: Some(self.ports),
            protocol: Some(self.protocol),
        }
    }
}

impl FromStr for Inbound {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (service, from) = match text.split_whitespace().collect::<Vec<_>>()[..] {
            [service] => (service, Net::ALL),
            [service, word, net] if word.eq_ignore_ascii_case("from") => (service, net.parse()?),
            _ => {
                return Err(format!(
                    "`{text}` is not of the form 3000, 3000-3010/udp or `3000 from 192.168.1.0/24`"
                ));
            }
        };
        let (ports, protocol) = Protocol::split_off(service);
        Ok(Self {
            ports: ports.parse()?,
            protocol: protocol.unwrap_or(Protocol::Tcp),
            from,
        })
    }
}

impl fmt::Display for Inbound {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.ports.fmt(f)?;
        if self.protocol == Protocol::Udp {
            f.write_str("/udp")?;
        }
        if self.from == Net::ALL {
            Ok(())
        } else {
            write!(f, " from {}", self.from)
        }
    }
}

serde_as_text!(Inbound);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn allow_and_inbound_entries_print_as_they_parse() {
        for text in [
            "10.0.0.1",
            "10.0.0.0/8/tcp",
            "10.0.0.1:53",
            "10.0.0.0/24:8000-8010/udp",
            "0.0.0.0/0",
        ] {
            assert_eq!(text.parse::<AllowEntry>().unwrap().to_string(), text);
        }
        for text in ["22", "60000-60010/udp", "3000 from 192.168.1.0/24"] {
            assert_eq!(text.parse::<Inbound>().unwrap().to_string(), text);
        }
    }

    #[test]
    fn invalid_entries_are_rejected_with_an_explanation() {
        let error = |text: &str| text.parse::<AllowEntry>().unwrap_err();
        assert!(error("192.168.1.20/24").contains("192.168.1.0/24 for the network"));
        assert!(error("192.168.1.020").contains("not an IPv4 address"));
        assert!(error("10.0.0.1:0").contains("not a port"));
        assert!(error("10.0.0.1:90-80").contains("80-90"));
        assert!(error("http://10.0.0.1:80").contains("URL"));
        assert!(error("fd00::1").contains("IPv6"));
    }
}
