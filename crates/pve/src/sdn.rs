//! Extracts the networks and hosts from Proxmox's SDN configuration in `/etc/pve/sdn`.

use std::collections::BTreeMap;

use ipnetwork::Ipv4Network;
use serde::Deserialize;
use serde_json::Value;

use crate::sections;
use crate::value::list;

/// The applied SDN configuration, in JSON.
pub const RUNNING_CONFIG: &str = "/etc/pve/sdn/.running-config";
/// The files that the next `Apply` would activate.
pub const PENDING_CONFIGS: [&str; 4] = [
    "/etc/pve/sdn/subnets.cfg",
    "/etc/pve/sdn/zones.cfg",
    "/etc/pve/sdn/controllers.cfg",
    "/etc/pve/sdn/fabrics.cfg",
];

/// The purpose of a network or host in the SDN configuration.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum SdnRole {
    /// A subnet of the named zone.
    Subnet(String),
    /// A peer of the named zone, controller or fabric node.
    Peer(String),
    /// The range of the nodes' addresses in the named fabric.
    Fabric(String),
}

/// Returns the IPv4 networks that one SDN object refers to. IPv6 addresses and hostnames are
/// omitted.
fn object_networks<'a>(
    kind: &str,
    id: &str,
    get: impl Fn(&str) -> Option<&'a str>,
) -> Vec<(Ipv4Network, SdnRole)> {
    let mut found = Vec::new();
    // A subnet's id is ZONE-ADDRESS-PREFIX.
    if let ("subnet", [zone, address, prefix]) = (kind, &id.split('-').collect::<Vec<_>>()[..]) {
        found.push((
            format!("{address}/{prefix}"),
            SdnRole::Subnet((*zone).into()),
        ));
    }
    for peer in list(get("peers").unwrap_or_default()) {
        found.push((peer.into(), SdnRole::Peer(id.into())));
    }
    if let Some(endpoint) = get("endpoint") {
        let host = endpoint.split_once(':').map_or(endpoint, |(host, _)| host);
        found.push((host.into(), SdnRole::Peer(id.into())));
    }
    if let Some(prefix) = get("ip_prefix") {
        found.push((prefix.into(), SdnRole::Fabric(id.into())));
    }
    found
        .into_iter()
        .filter_map(|(text, role)| Some((text.parse().ok()?, role)))
        .collect()
}

/// Returns the networks in one of the [`PENDING_CONFIGS`].
pub fn pending(text: &str) -> Vec<(Ipv4Network, SdnRole)> {
    let of_section = |section: &sections::TypedSection| {
        object_networks(&section.kind, &section.id, |key| {
            section.options.get(key).map(String::as_str)
        })
    };
    sections::parse(text).iter().flat_map(of_section).collect()
}

/// Returns the networks in the [`RUNNING_CONFIG`].
pub fn running(json: &[u8]) -> serde_json::Result<Vec<(Ipv4Network, SdnRole)>> {
    #[derive(Default, Deserialize)]
    #[serde(default)]
    struct Objects {
        ids: Option<BTreeMap<String, Value>>,
    }
    #[derive(Default, Deserialize)]
    #[serde(default)]
    struct Config {
        subnets: Objects,
        zones: Objects,
        controllers: Objects,
        fabrics: Objects,
    }
    if json.trim_ascii().is_empty() {
        return Ok(Vec::new());
    }
    let config: Config = serde_json::from_slice(json)?;
    let mut found = Vec::new();
    for objects in [
        config.subnets,
        config.zones,
        config.controllers,
        config.fabrics,
    ] {
        for (id, object) in objects.ids.unwrap_or_default() {
            let get = |key: &str| object.get(key)?.as_str();
            found.extend(object_networks(get("type").unwrap_or_default(), &id, get));
        }
    }
    Ok(found)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn nets(found: Vec<(Ipv4Network, SdnRole)>) -> Vec<String> {
        found.iter().map(|(net, _)| net.to_string()).collect()
    }

    #[test]
    fn the_pending_files_give_subnets_and_peers() {
        let text = "subnet: dmz-203.0.113.0-28\n\tvnet v1\n\nsubnet: dmz-2001:db8::-64\n\tvnet v1\n\n\
                    vxlan: far\n\tpeers 198.51.100.1, 2001:db8::1;198.51.100.2\n";
        assert_eq!(
            nets(pending(text)),
            ["203.0.113.0/28", "198.51.100.1/32", "198.51.100.2/32"]
        );
        assert_eq!(pending(text)[0].1, SdnRole::Subnet("dmz".into()));
    }

    #[test]
    fn the_running_config_gives_controllers_and_fabrics_too() {
        let json = br#"{"version": 3, "vnets": {"ids": {}}, "zones": {"ids": null},
            "subnets": {"ids": {"dmz-203.0.113.0-28": {"type": "subnet", "snat": 1}}},
            "controllers": {"ids": {"c": {"type": "evpn", "asn": 65000, "peers": "198.51.100.1"}}},
            "fabrics": {"ids": {"f": {"type": "ospf_fabric", "ip_prefix": "192.0.2.0/29"},
                "w_a": {"type": "wireguard_node", "endpoint": "198.51.100.2:51820", "peers": ["node=b"]}}}}"#;
        assert_eq!(
            nets(running(json).unwrap()),
            [
                "203.0.113.0/28",
                "198.51.100.1/32",
                "192.0.2.0/29",
                "198.51.100.2/32"
            ]
        );
        assert_eq!(running(b"").unwrap(), []);
        assert!(running(&json[..40]).is_err());
    }
}
