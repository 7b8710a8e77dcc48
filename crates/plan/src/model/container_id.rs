//! A container's unique id, which stays distinct even if a VMID or hostname is reused.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use agentguard_pve::id::Vmid;

const DIGITS: usize = 12;

/// A unique container id, written `101-5f0c9a7e31b2`. It includes the VMID, so a copy can detect
/// that the id in its mark belongs to its source.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct ContainerId {
    pub vmid: Vmid,
    random: u64,
}

impl ContainerId {
    pub fn new(vmid: Vmid, random: u64) -> Self {
        Self {
            vmid,
            random: random % (1 << (4 * DIGITS)),
        }
    }
}

impl FromStr for ContainerId {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parse = || {
            let (vmid, digits) = text.split_once('-')?;
            if digits.len() != DIGITS || !digits.bytes().all(|b| b.is_ascii_hexdigit()) {
                return None;
            }
            Some(Self {
                vmid: vmid.parse().ok()?,
                random: u64::from_str_radix(digits, 16).ok()?,
            })
        };
        parse().ok_or(format!(
            "`{text}` is not an id such as 101-5f0c9a7e31b2; agentguard writes it itself"
        ))
    }
}

impl fmt::Display for ContainerId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}-{:0DIGITS$x}", self.vmid, self.random)
    }
}

impl TryFrom<String> for ContainerId {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<ContainerId> for String {
    fn from(id: ContainerId) -> Self {
        id.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::samples::vmid;

    #[test]
    fn an_id_prints_as_it_parses() {
        for random in [0, 0xabc, u64::MAX] {
            let id = ContainerId::new(vmid(), random);
            assert_eq!(id.to_string().parse(), Ok(id));
        }
        for text in [
            "",
            "101",
            "101-abc",
            "101-+f0c9a7e31b2",
            "1-5f0c9a7e31b2",
            "101-5f0c9a7e31b2 ",
        ] {
            assert!(text.parse::<ContainerId>().is_err(), "{text}");
        }
    }
}
