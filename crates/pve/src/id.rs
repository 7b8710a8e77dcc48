//! Validated identifiers, which are safe to use in rulesets and command lines.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// Proxmox defines `net0` to `net31`.
pub const MAX_NICS: u8 = 32;

/// The numeric ID of a Proxmox guest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "u32", into = "u32")]
pub struct Vmid(u32);

impl Vmid {
    /// Returns the name of the host-side veth of the container's `netN`.
    pub fn veth(self, nic: u8) -> String {
        format!("veth{self}i{nic}")
    }

    /// Returns every veth name that Proxmox could give this container. The kernel limits names to
    /// 15 characters.
    pub fn veths(self) -> impl Iterator<Item = String> {
        (0..MAX_NICS)
            .map(move |nic| self.veth(nic))
            .filter(|name| name.len() <= 15)
    }

    pub fn of_veth(name: &str) -> Option<Self> {
        let (vmid, nic) = name.strip_prefix("veth")?.split_once('i')?;
        nic.parse::<u8>().ok().and(vmid.parse().ok())
    }
}

impl TryFrom<u32> for Vmid {
    type Error = String;

    fn try_from(number: u32) -> Result<Self, String> {
        number.to_string().parse()
    }
}

impl From<Vmid> for u32 {
    fn from(vmid: Vmid) -> u32 {
        vmid.0
    }
}

impl FromStr for Vmid {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.parse::<u32>() {
            Ok(number @ 100..=999_999_999) if number.to_string() == text => Ok(Self(number)),
            _ => Err("a VMID is a number from 100 to 999999999; `pct list` shows them".into()),
        }
    }
}

impl fmt::Display for Vmid {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A unicast Ethernet address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Mac([u8; 6]);

impl Mac {
    pub fn is_unicast(self) -> bool {
        self.0[0] & 1 == 0
    }

    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let octets: [u8; 6] = bytes.try_into().ok()?;
        (octets[0] & 1 == 0 && octets != [0; 6]).then_some(Self(octets))
    }

    pub fn octets(self) -> [u8; 6] {
        self.0
    }

    pub fn parse(text: &str) -> Option<Self> {
        let octet = |part: &str| {
            let two_digits = part.len() == 2 && part.bytes().all(|b| b.is_ascii_hexdigit());
            if two_digits {
                u8::from_str_radix(part, 16).ok()
            } else {
                None
            }
        };
        Self::from_bytes(&text.split(':').map(octet).collect::<Option<Vec<u8>>>()?)
    }
}

impl fmt::Display for Mac {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0.map(|octet| format!("{octet:02x}")).join(":"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_vmid_has_one_spelling() {
        assert!("101".parse::<Vmid>().is_ok());
        for text in ["", "99", "0101", "+101", "101 ", "1000000000", "101;ls"] {
            assert!(text.parse::<Vmid>().is_err(), "{text}");
        }
    }

    #[test]
    fn veth_names_fit_the_kernel() {
        assert_eq!(Vmid(101).veths().count(), 32);
        assert_eq!(Vmid(999_999_999).veths().count(), 10);
        assert_eq!(Vmid::of_veth("veth1010i31"), Some(Vmid(1010)));
        assert_eq!(Vmid::of_veth("veth101i0p"), None);
    }

    #[test]
    fn a_mac_is_unicast() {
        assert_eq!(
            Mac::parse("BC:24:11:00:01:0F").unwrap().to_string(),
            "bc:24:11:00:01:0f"
        );
        for text in [
            "01:80:c2:00:00:0e",
            "00:00:00:00:00:00",
            "bc:24:11:00:01",
            "bc:24:11:00:01:+1",
        ] {
            assert_eq!(Mac::parse(text), None, "{text}");
        }
    }
}
