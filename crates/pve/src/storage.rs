//! Parses `/etc/pve/storage.cfg`.

use std::collections::BTreeMap;
use std::path::PathBuf;

use crate::sections::{self, TypedSection};
use crate::value::list;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Storage {
    pub id: String,
    pub kind: String,
    options: BTreeMap<String, String>,
}

impl Storage {
    pub fn get(&self, key: &str) -> Option<&str> {
        self.options.get(key).map(String::as_str)
    }

    pub fn is_enabled(&self) -> bool {
        self.get("disable").is_none_or(|flag| flag == "0")
    }

    /// Returns whether the storage can snapshot a container's volume, or `None` for a third-party
    /// plugin.
    pub fn can_snapshot(&self) -> Option<bool> {
        match self.kind.as_str() {
            "lvmthin" | "zfspool" | "rbd" | "btrfs" => Some(true),
            "dir" | "lvm" | "nfs" | "cifs" | "glusterfs" | "cephfs" | "iscsi" => Some(false),
            _ => None,
        }
    }

    /// Returns the hostnames and addresses of the storage's servers.
    pub fn servers(&self) -> impl Iterator<Item = &str> {
        let values = ["server", "server2", "portal", "monhost"]
            .into_iter()
            .filter_map(|key| self.get(key));
        values
            .flat_map(list)
            .map(|server| match server.split_once(':') {
                Some((host, port)) if port.parse::<u16>().is_ok() => host,
                _ => server,
            })
    }

    /// Returns the directory in which `ID:snippets/NAME` is stored.
    pub fn snippets(&self) -> Option<PathBuf> {
        let is_mounted = matches!(self.kind.as_str(), "nfs" | "cifs" | "cephfs" | "glusterfs");
        let path = match self.get("path") {
            Some(path) => path.to_owned(),
            None if is_mounted => format!("/mnt/pve/{}", self.id),
            None => return None,
        };
        let moved = list(self.get("content-dirs").unwrap_or_default())
            .find_map(|item| item.strip_prefix("snippets="));
        Some(PathBuf::from(path).join(moved.unwrap_or("snippets").trim_start_matches('/')))
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Storages(pub Vec<Storage>);

impl Storages {
    pub fn parse(text: &str) -> Self {
        let storage = |TypedSection { kind, id, options }| Storage { id, kind, options };
        let mut all: Vec<_> = sections::parse(text).into_iter().map(storage).collect();
        // Proxmox always defines `local`, and replaces a definition that is not the directory
        // /var/lib/vz.
        let is_stock =
            |s: &Storage| s.kind == "dir" && s.get("path").is_none_or(|path| path == "/var/lib/vz");
        all.retain(|storage| storage.id != "local" || is_stock(storage));
        if !all.iter().any(|storage| storage.id == "local") {
            let options = BTreeMap::from([(
                "content".into(),
                "images,rootdir,vztmpl,iso,backup,snippets".into(),
            )]);
            all.push(Storage {
                id: "local".into(),
                kind: "dir".into(),
                options,
            });
        }
        for local in all.iter_mut().filter(|storage| storage.id == "local") {
            local.options.insert("path".into(), "/var/lib/vz".into());
        }
        Self(all)
    }

    pub fn get(&self, id: &str) -> Option<&Storage> {
        self.0.iter().find(|storage| storage.id == id)
    }

    /// Returns the storages that `node` can use for this content type.
    pub fn usable(&self, node: &str, content: &str) -> impl Iterator<Item = &Storage> {
        self.0.iter().filter(move |storage| {
            let is_here = storage
                .get("nodes")
                .is_none_or(|nodes| list(nodes).any(|name| name == node));
            let has_content =
                list(storage.get("content").unwrap_or_default()).any(|kind| kind == content);
            storage.is_enabled() && is_here && has_content
        })
    }

    /// Returns the directory of a volume such as `pool:101/subvol-101-disk-0.subvol`, if it is a
    /// btrfs subvolume.
    pub fn btrfs_subvolume(&self, volume: &str) -> Option<PathBuf> {
        let (id, name) = volume
            .split_once(':')
            .filter(|(_, name)| name.ends_with(".subvol"))?;
        let storage = self.get(id).filter(|storage| storage.kind == "btrfs")?;
        Some(
            PathBuf::from(storage.get("path")?)
                .join("images")
                .join(name),
        )
    }

    /// Returns the path of a volume ID such as `local:snippets/mine.sh`.
    pub fn snippet(&self, volume: &str) -> Option<PathBuf> {
        let (id, name) = split_snippet(volume)?;
        Some(self.get(id)?.snippets()?.join(name))
    }
}

/// Splits `STORAGE:snippets/NAME`.
pub fn split_snippet(volume: &str) -> Option<(&str, &str)> {
    volume
        .split_once(":snippets/")
        .filter(|(id, name)| !id.is_empty() && !name.is_empty() && !name.contains('/'))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn snippets_follow_content_dirs() {
        let path = |text| {
            Storages::parse(text)
                .snippet("local:snippets/agentguard")
                .unwrap()
        };
        assert_eq!(path(""), PathBuf::from("/var/lib/vz/snippets/agentguard"));
        let moved = "dir: local\n\tpath /var/lib/vz\n\tcontent-dirs iso=i,snippets=/hooks/lxc\n";
        assert_eq!(
            path(moved),
            PathBuf::from("/var/lib/vz/hooks/lxc/agentguard")
        );
    }

    #[test]
    fn servers_lose_their_ports() {
        let storages = Storages::parse("rbd: ceph\n\tmonhost 203.0.113.1:6789;mon2 2001:db8::1\n");
        let servers: Vec<_> = storages.get("ceph").unwrap().servers().collect();
        assert_eq!(servers, ["203.0.113.1", "mon2", "2001:db8::1"]);
    }
}
