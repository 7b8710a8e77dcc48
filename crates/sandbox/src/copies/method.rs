//! Chooses how to copy a container, and which settings must differ in the copy.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;

use agentguard_plan::judge::facts::has_hookscript;
use agentguard_plan::judge::network::without;
use agentguard_plan::model::facts::HOOKSCRIPT;
use agentguard_pve::container::{Config, ConfigSection};
use agentguard_pve::disk::disks;
use agentguard_pve::id::{Mac, Vmid};
use agentguard_pve::property::Nic;
use agentguard_pve::storage::Storages;

use super::address_range::AddressRange;

/// How the volumes of a copy are cloned.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CloneMethod {
    Linked,
    /// Linked to an intermediate template. ZFS can link only to a template, and on RBD a link to
    /// the base snapshot would prevent renewing that snapshot.
    ThroughTemplate,
    Full,
}

/// Returns the cheapest clone method that the storages of all volumes support.
pub fn method(state: &ConfigSection, storages: &Storages) -> CloneMethod {
    let all_on = |kinds: &[&str]| {
        disks(state).all(|disk| {
            storages
                .get(disk.storage)
                .is_some_and(|storage| kinds.contains(&storage.kind.as_str()))
        })
    };
    if all_on(&["lvmthin", "btrfs"]) {
        CloneMethod::Linked
    } else if !all_on(&["lvmthin", "zfspool", "rbd"]) {
        CloneMethod::Full
    } else if state.flag("template") {
        CloneMethod::Linked
    } else {
        CloneMethod::ThroughTemplate
    }
}

/// Returns the hostname for a copy: the first label of the source's hostname, plus a suffix.
pub fn hostname(source: &ConfigSection, suffix: &str) -> String {
    let label = source
        .get("hostname")
        .unwrap_or("copy")
        .split('.')
        .next()
        .unwrap_or_default();
    format!("{}-{suffix}", label.chars().take(50).collect::<String>())
}

/// Returns the key of a restricting setting (a NIC or `features`) that differs from the base
/// snapshot, if any.
pub fn changed_since(base: &ConfigSection, current: &ConfigSection) -> Option<String> {
    let nics = base
        .numbered("net")
        .chain(current.numbered("net"))
        .map(|entry| entry.key.as_str());
    nics.chain(["features"])
        .find(|key| base.get(key) != current.get(key))
        .map(String::from)
}

/// Returns the static addresses and gateways of all NICs.
pub fn static_addresses(section: &ConfigSection) -> impl Iterator<Item = Ipv4Addr> {
    Nic::all_in(section)
        .flat_map(|nic| [nic.address.map(|cidr| cidr.ip()), nic.gateway])
        .flatten()
}

/// Returns the settings that `pct set` must change in a new copy.
///
/// The first NIC gets a free address from `range`, if given, and any other static address is
/// replaced with DHCP. `mac_of` returns the MAC address that each NIC must have.
pub fn settings(
    copy: &ConfigSection,
    mac_of: impl Fn(u8) -> Option<Mac>,
    mut range: Option<AddressRange>,
    taken: &BTreeSet<Ipv4Addr>,
) -> Result<Vec<(String, Option<String>)>, String> {
    let mut changes = Vec::new();
    if !has_hookscript(copy) {
        changes.push(("hookscript".into(), Some(HOOKSCRIPT.into())));
    }
    for key in ["onboot", "protection"]
        .into_iter()
        .filter(|key| copy.flag(key))
    {
        changes.push((key.into(), None));
    }
    for entry in copy.numbered("net") {
        let nic = Nic::parse(entry)?;
        let mut value = match range.take() {
            Some(range) => {
                let Some(gateway) = nic.gateway.filter(|gateway| range.first.contains(*gateway))
                else {
                    return Err(format!(
                        "--ip needs a source whose {} has a gateway in that subnet",
                        entry.key
                    ));
                };
                let reserved = [range.first.network(), range.first.broadcast(), gateway];
                let free = range.addresses().find(|candidate| {
                    !taken.contains(&candidate.ip()) && !reserved.contains(&candidate.ip())
                });
                let address = free.ok_or("every address of --ip is in use; name a wider range")?;
                format!("{},ip={address}", without(&entry.value, &["ip"]))
            }
            None if nic.address.is_some() => {
                format!("{},ip=dhcp", without(&entry.value, &["ip", "gw"]))
            }
            None => entry.value.clone(),
        };
        if let Some(mac) = mac_of(nic.index).filter(|mac| *mac != nic.mac) {
            value = format!(
                "{},hwaddr={}",
                without(&value, &["hwaddr"]),
                mac.to_string().to_uppercase()
            );
        }
        if value != entry.value {
            changes.push((entry.key.clone(), Some(value)));
        }
    }
    Ok(changes)
}

/// Returns the containers whose volumes are linked clones of this template's volumes, and would be
/// lost with them.
pub fn dependants(template: &ConfigSection, others: &[(Vmid, Config)]) -> Vec<Vmid> {
    let prefixes: Vec<_> = disks(template)
        .map(|disk| format!("{}:{}/", disk.storage, disk.name))
        .collect();
    let is_linked = |config: &Config| {
        config
            .current
            .entries()
            .any(|entry| prefixes.iter().any(|prefix| entry.value.contains(prefix)))
    };
    others
        .iter()
        .filter(|(_, config)| is_linked(config))
        .map(|(vmid, _)| *vmid)
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn section(text: &str) -> ConfigSection {
        Config::parse(text.as_bytes()).current
    }

    #[test]
    fn the_storages_decide_how_a_copy_is_made() {
        let storages =
            Storages::parse("lvmthin: thin\n\nzfspool: tank\n\nbtrfs: pool\n\nother: odd\n");
        for (config, expected) in [
            (
                "rootfs: thin:vm-1\nmp0: pool:1/a,mp=/a",
                CloneMethod::Linked,
            ),
            ("rootfs: tank:subvol-1", CloneMethod::ThroughTemplate),
            ("rootfs: tank:basevol-1\ntemplate: 1", CloneMethod::Linked),
            ("rootfs: tank:subvol-1\nmp0: odd:a,mp=/a", CloneMethod::Full),
        ] {
            assert_eq!(method(&section(config), &storages), expected, "{config}");
        }
    }

    #[test]
    fn a_copy_never_keeps_its_sources_address() {
        let nic = "name=eth0,bridge=vmbr1,hwaddr=02:00:00:00:00:01";
        let copy = section(&format!(
            "hookscript: {HOOKSCRIPT}\nnet0: {nic},ip=10.77.0.2/24,gw=10.77.0.1"
        ));
        let taken = static_addresses(&copy).collect();
        let net0 = |range: Option<&str>| {
            settings(
                &copy,
                |_| None,
                range.map(|text| text.parse().unwrap()),
                &taken,
            )
            .map(|all| all[0].1.clone().unwrap())
        };
        assert_eq!(net0(None).unwrap(), format!("{nic},ip=dhcp"));
        assert_eq!(
            net0(Some("10.77.0.0-10.77.0.9/24")).unwrap(),
            format!("{nic},gw=10.77.0.1,ip=10.77.0.3/24")
        );
        assert!(net0(Some("10.77.0.2/24")).unwrap_err().contains("in use"));
        assert!(net0(Some("10.78.0.2/24")).unwrap_err().contains("gateway"));
    }

    #[test]
    fn a_template_knows_its_linked_clones() {
        let clone =
            |vmid: u32, text: &str| (vmid.try_into().unwrap(), Config::parse(text.as_bytes()));
        let others = [
            clone(102, "rootfs: tank:basevol-101-disk-0/subvol-102-disk-0"),
            clone(103, "rootfs: tank:subvol-103-disk-0"),
        ];
        assert_eq!(
            dependants(&section("rootfs: tank:basevol-101-disk-0,size=8G"), &others),
            [others[0].0]
        );
    }
}
