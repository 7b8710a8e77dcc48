//! A container's volumes on Proxmox's storages.

use crate::container::ConfigSection;
use crate::property::{boolean, properties};

/// A storage-backed volume of a container.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Disk<'a> {
    /// `rootfs` or `mpN`.
    pub key: &'a str,
    pub storage: &'a str,
    /// The volume's name on the storage.
    pub name: &'a str,
    /// The size in bytes, according to the config. It is 0 for a volume without a size limit.
    pub size: u64,
    pub is_read_only: bool,
}

/// Parses a size such as `16G` or `1.5T` into bytes.
fn parse_size(text: &str) -> Option<u64> {
    let units = [
        ('K', 1_u64 << 10),
        ('M', 1 << 20),
        ('G', 1 << 30),
        ('T', 1 << 40),
    ];
    let with_unit = units
        .into_iter()
        .find_map(|(letter, unit)| Some((text.strip_suffix(letter)?, unit)));
    let (number, unit) = with_unit.unwrap_or((text, 1));
    Some((number.parse::<f64>().ok()? * unit as f64) as u64)
}

fn disk<'a>(key: &'a str, value: &'a str) -> Option<Disk<'a>> {
    let properties = properties(value, Some("volume")).ok()?;
    let volume = properties.get("volume")?;
    if volume.starts_with('/') {
        return None;
    }
    let (storage, path) = volume.split_once(':')?;
    Some(Disk {
        key,
        storage,
        // The volume of a linked clone has the form BASE/VOLUME.
        name: path.rsplit('/').next()?,
        size: properties
            .get("size")
            .and_then(|size| parse_size(size))
            .unwrap_or(0),
        is_read_only: properties
            .get("ro")
            .and_then(|flag| boolean(flag))
            .unwrap_or(false),
    })
}

/// Returns the container's storage-backed volumes. Bind mounts and device mounts are excluded.
pub fn disks(section: &ConfigSection) -> impl Iterator<Item = Disk<'_>> {
    section
        .mounts()
        .filter_map(|entry| disk(&entry.key, &entry.value))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::container::Config;

    #[test]
    fn volumes_have_their_own_names_and_sizes() {
        let config = Config::parse(
            b"rootfs: tank:basevol-100-disk-0/subvol-101-disk-0,size=1.5G\n\
              mp0: /srv/a:b,mp=/a\n\
              mp1: mp=/b,volume=thin:vm-101-disk-1,ro=1,size=512M\n\
              mp2: pool:101/subvol-101-disk-2.subvol,mp=/c,size=0T\n",
        );
        let found: Vec<_> = disks(&config.current)
            .map(|d| (d.key, d.name, d.size, d.is_read_only))
            .collect();
        let expected = [
            ("rootfs", "subvol-101-disk-0", 1536 << 20, false),
            ("mp1", "vm-101-disk-1", 512 << 20, true),
            ("mp2", "subvol-101-disk-2.subvol", 0, false),
        ];
        assert_eq!(found, expected);
    }
}
