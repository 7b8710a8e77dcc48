//! Chooses the MAC addresses of a copy, from which its DHCP client also derives its identifier.
//!
//! A DHCP server keeps a lease until it expires, and a killed copy does not release its lease. A
//! new copy therefore takes the first unused identity from a fixed sequence, and with it that
//! identity's old lease. The number of leases never exceeds the number of copies that existed at
//! the same time.

use std::collections::BTreeSet;

use agentguard_pve::id::{MAX_NICS, Mac};

/// Proxmox's own prefix, which applies unless `datacenter.cfg` has a `mac_prefix`.
const DEFAULT_PREFIX: &str = "BC:24:11";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CopyIdentity {
    /// The identity's position in the sequence.
    pub slot: u32,
    seed: String,
    prefix: Vec<u8>,
}

fn mac_prefix(datacenter_cfg: &str) -> Vec<u8> {
    let configured = datacenter_cfg
        .lines()
        .rev()
        .find_map(|line| line.strip_prefix("mac_prefix:"));
    let octets = configured.unwrap_or(DEFAULT_PREFIX).trim().split(':');
    octets
        .map_while(|octet| u8::from_str_radix(octet, 16).ok())
        .take(3)
        .collect()
}

impl CopyIdentity {
    /// Returns the first identity whose slot is not `reserved` and whose MAC addresses are not
    /// `taken`. `seed` distinguishes this node from all others.
    pub fn first_free(
        seed: &str,
        datacenter_cfg: &str,
        reserved: &BTreeSet<u32>,
        taken: &BTreeSet<Mac>,
    ) -> Option<Self> {
        let identity = |slot| Self {
            slot,
            seed: seed.into(),
            prefix: mac_prefix(datacenter_cfg),
        };
        let is_free = |identity: &Self| {
            (0..MAX_NICS).all(|nic| identity.mac(nic).is_some_and(|mac| !taken.contains(&mac)))
        };
        (0..100_000)
            .filter(|slot| !reserved.contains(slot))
            .map(identity)
            .find(is_free)
    }

    pub fn mac(&self, nic: u8) -> Option<Mac> {
        let mut octets =
            sha1_smol::Sha1::from(format!("agentguard {} {} {nic}", self.seed, self.slot))
                .digest()
                .bytes();
        // Without a prefix, the address is a locally administered one.
        octets[0] = 0x02;
        octets[..self.prefix.len()].copy_from_slice(&self.prefix);
        Mac::from_bytes(&octets[..6])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn first_free(seed: &str, reserved: &[u32], taken: &[Mac]) -> CopyIdentity {
        let (reserved, taken) = (
            reserved.iter().copied().collect(),
            taken.iter().copied().collect(),
        );
        CopyIdentity::first_free(seed, "", &reserved, &taken).unwrap()
    }

    #[test]
    fn an_identity_is_reused_only_when_no_container_has_it() {
        let first = first_free("pve1", &[], &[]);
        assert_eq!(first, first_free("pve1", &[1], &[]));
        assert_eq!(first_free("pve1", &[1], &[first.mac(3).unwrap()]).slot, 2);
        assert_ne!(first.mac(0), first.mac(1));
        assert_ne!(first.mac(0), first_free("pve2", &[], &[]).mac(0));
    }

    #[test]
    fn the_datacenters_prefix_applies() {
        let mac = |config| {
            let identity =
                CopyIdentity::first_free("pve1", config, &BTreeSet::new(), &BTreeSet::new());
            identity.unwrap().mac(0).unwrap().to_string()
        };
        assert!(mac("").starts_with("bc:24:11:"));
        assert!(mac("keyboard: de\nmac_prefix: 0A:01:\n").starts_with("0a:01:"));
    }
}
