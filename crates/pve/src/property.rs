//! Parses Proxmox's property strings (`a=1,b=2`), and the container settings that use them.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use ipnetwork::Ipv4Network;

use crate::container::{ConfigEntry, ConfigSection};
use crate::id::{MAX_NICS, Mac};
use crate::value::is_space;
pub use crate::value::{boolean, list};

/// Parses a property string. A part without `=` is the value of `default_key`.
pub fn properties<'a>(
    text: &'a str,
    default_key: Option<&'a str>,
) -> Result<BTreeMap<&'a str, &'a str>, String> {
    let mut found = BTreeMap::new();
    for part in text
        .split(',')
        .filter(|part| !part.trim_matches(is_space).is_empty())
    {
        let (key, value) = match (part.split_once('='), default_key) {
            (Some((key, value)), _) if !key.is_empty() && !value.is_empty() => (key, value),
            (None, Some(key)) => (key, part),
            _ => return Err(format!("`{part}` is not of the form key=value")),
        };
        if found.insert(key, value).is_some() {
            return Err(format!("`{key}` is given twice"));
        }
    }
    Ok(found)
}

/// The source of a container's mount point.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Volume<'a> {
    /// A directory or device of the node.
    HostPath(&'a str),
    Managed {
        storage: &'a str,
    },
}

impl<'a> Volume<'a> {
    /// Parses the value of `rootfs` or `mpN`.
    pub fn parse(value: &'a str) -> Result<Self, String> {
        let volume = *properties(value, Some("volume"))?
            .get("volume")
            .ok_or("no volume is specified")?;
        if volume.starts_with('/') {
            return Ok(Self::HostPath(volume));
        }
        let (storage, _) = volume
            .split_once(':')
            .ok_or(format!("`{volume}` is not STORAGE:VOLUME"))?;
        Ok(Self::Managed { storage })
    }
}

/// A container's network interface, parsed from a `netN` setting.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Nic {
    pub index: u8,
    pub mac: Mac,
    pub bridge: String,
    /// The IPv4 address, if it is static.
    pub address: Option<Ipv4Network>,
    pub dhcp: bool,
    pub gateway: Option<Ipv4Addr>,
    pub ipv6: bool,
    /// The VLAN tag.
    pub tag: Option<String>,
    pub firewall: bool,
    pub link_down: bool,
}

impl Nic {
    /// Returns whether the NIC has a gateway, or may get one from DHCP.
    pub fn may_have_gateway(&self) -> bool {
        self.dhcp || self.gateway.is_some()
    }

    /// Returns the NICs in `section`. Invalid NICs are omitted; they cause a start to be refused.
    pub fn all_in(section: &ConfigSection) -> impl Iterator<Item = Self> {
        section
            .numbered("net")
            .filter_map(|entry| Self::parse(entry).ok())
    }

    pub fn parse(entry: &ConfigEntry) -> Result<Self, String> {
        // Proxmox warns about `net32` or `net01`, but still creates the interface.
        let index = entry
            .index("net")
            .and_then(|digits| {
                digits
                    .parse::<u8>()
                    .ok()
                    .filter(|n| *n < MAX_NICS && n.to_string() == digits)
            })
            .ok_or("only net0 to net31 can be filtered")?;
        let properties = properties(&entry.value, None)?;
        let get = |key: &str| properties.get(key).copied();
        let invalid = |key: &str| format!("`{key}={}` is not valid", get(key).unwrap_or_default());
        let flag = |key: &str| {
            get(key).map_or(Ok(false), |value| {
                boolean(value).ok_or_else(|| invalid(key))
            })
        };
        if get("type").is_some_and(|kind| kind != "veth") {
            return Err(invalid("type"));
        }
        let hwaddr =
            get("hwaddr").ok_or("it has no hwaddr, so its MAC address changes at every start")?;
        let address = match get("ip") {
            None | Some("dhcp" | "manual") => None,
            Some(cidr) if cidr.contains('/') => Some(cidr.parse().map_err(|_| invalid("ip"))?),
            Some(_) => return Err(invalid("ip")),
        };
        Ok(Self {
            index,
            mac: Mac::parse(hwaddr).ok_or_else(|| invalid("hwaddr"))?,
            bridge: get("bridge").ok_or("no bridge is specified")?.into(),
            address,
            dhcp: get("ip") == Some("dhcp"),
            gateway: get("gw")
                .map(str::parse)
                .transpose()
                .map_err(|_| invalid("gw"))?,
            ipv6: get("ip6").is_some_and(|mode| mode != "manual"),
            tag: get("tag").map(String::from),
            firewall: flag("firewall")?,
            link_down: flag("link_down")?,
        })
    }
}

/// One `lxc.idmap` value, or one line of a process's `uid_map`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct IdRange {
    pub inside: u32,
    pub host: u32,
    pub count: u32,
}

impl IdRange {
    /// Parses `INSIDE HOST COUNT`. A leading zero is rejected, because LXC reads such a number as
    /// octal.
    pub fn parse(text: &str) -> Option<Self> {
        let number = |word: &str| word.parse::<u32>().ok().filter(|n| n.to_string() == word);
        match text
            .split_ascii_whitespace()
            .map(number)
            .collect::<Option<Vec<_>>>()?[..]
        {
            [inside, host, count] => Some(Self {
                inside,
                host,
                count,
            }),
            _ => None,
        }
    }

    /// Parses `u INSIDE HOST COUNT` or `g INSIDE HOST COUNT`.
    pub fn from_idmap(value: &str) -> Option<Self> {
        Self::parse(
            value
                .strip_prefix(['u', 'g'])
                .filter(|rest| rest.starts_with(is_space))?,
        )
    }
}
