//! Networks that are local to the cluster but not to this node: those of the other nodes and of
//! SDN.

use std::fmt;
use std::net::Ipv4Addr;

use serde::{Deserialize, Serialize};

use agentguard_pve::sdn;

use super::net::Net;
use super::text::sanitize;

/// The file format version. It changes only if an older reader would misread the file, since
/// unknown fields are ignored.
const VERSION: u32 = 1;
/// The maximum number of entries that a node publishes. Each can become a rule in the firewall file
/// of every guarded container.
pub const MAX_PUBLISHED: usize = 256;
/// The shortest prefix that a node publishes. A larger subnet belongs to a VPN or a provider, and
/// the other nodes reach it as part of the internet.
pub const SHORTEST_PUBLISHED_PREFIX: u8 = 16;

pub fn published_file(node: &str) -> String {
    format!("/etc/pve/nodes/{node}/agentguard-networks.json")
}

/// The addresses and networks that a node publishes to the rest of the cluster.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PublishedNetworks {
    version: u32,
    pub addresses: Vec<Ipv4Addr>,
    pub networks: Vec<Net>,
}

impl PublishedNetworks {
    pub fn new(addresses: Vec<Ipv4Addr>, networks: Vec<Net>) -> Self {
        Self {
            version: VERSION,
            addresses,
            networks,
        }
    }

    pub fn parse(json: &[u8]) -> Result<Self, String> {
        #[derive(Deserialize)]
        struct Header {
            version: u32,
        }
        let Header { version } = serde_json::from_slice(json).map_err(|error| error.to_string())?;
        if version != VERSION {
            return Err(format!(
                "it has format {version}, which another version of agentguard writes"
            ));
        }
        let published: Self = serde_json::from_slice(json).map_err(|error| error.to_string())?;
        if published.addresses.len() + published.networks.len() > MAX_PUBLISHED {
            return Err(format!("it has more than {MAX_PUBLISHED} entries"));
        }
        match published
            .networks
            .iter()
            .find(|net| net.prefix() < SHORTEST_PUBLISHED_PREFIX)
        {
            Some(net) => Err(format!(
                "{net} is larger than any network that a node publishes"
            )),
            None => Ok(published),
        }
    }
}

/// The reason why a network is local. Its `Display` output completes a sentence that starts with
/// "it is".
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum NetworkOrigin {
    NodeAddress(String),
    NodeNetwork(String),
    Sdn(sdn::SdnRole),
}

impl fmt::Display for NetworkOrigin {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (what, name) = match self {
            Self::NodeAddress(node) => ("an address of node", node),
            Self::NodeNetwork(node) => ("on a network of node", node),
            Self::Sdn(sdn::SdnRole::Subnet(zone)) => ("in a subnet of the SDN zone", zone),
            Self::Sdn(sdn::SdnRole::Peer(id)) => ("an SDN peer of", id),
            Self::Sdn(sdn::SdnRole::Fabric(id)) => ("in the SDN fabric", id),
        };
        write!(f, "{what} {}", sanitize(name))
    }
}

/// A file that lists cluster networks but could not be read.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct UnreadableNetworksFile {
    pub path: String,
    pub reason: String,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ClusterNetworks {
    /// The networks and their origins, sorted.
    pub nets: Vec<(Net, NetworkOrigin)>,
    /// The unreadable files, whose networks are missing from `nets`.
    pub damaged: Vec<UnreadableNetworksFile>,
}

impl ClusterNetworks {
    pub fn node_addresses(&self) -> impl Iterator<Item = Ipv4Addr> {
        let of_nodes = self
            .nets
            .iter()
            .filter(|(_, origin)| matches!(origin, NetworkOrigin::NodeAddress(_)));
        of_nodes.map(|(net, _)| net.first())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(version: u32, networks: &str) -> Result<PublishedNetworks, String> {
        let json =
            format!(r#"{{"version":{version},"addresses":[],"networks":[{networks}],"later":1}}"#);
        PublishedNetworks::parse(json.as_bytes())
    }

    #[test]
    fn a_file_cannot_make_the_internet_local() {
        assert!(parse(1, r#""203.0.0.0/16""#).is_ok());
        assert!(
            parse(1, r#""0.0.0.0/0""#)
                .unwrap_err()
                .contains("0.0.0.0/0")
        );
        assert!(parse(1, &[r#""192.0.2.1""#; MAX_PUBLISHED + 1].join(",")).is_err());
    }

    #[test]
    fn a_newer_format_is_reported() {
        assert!(parse(2, "{}").unwrap_err().contains("another version"));
    }
}
