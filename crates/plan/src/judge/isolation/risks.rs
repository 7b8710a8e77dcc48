//! Classifies the risk that a single config line poses to isolation.

use agentguard_pve::container::ConfigEntry;
use agentguard_pve::property::{IdRange, Volume, boolean, properties};

use crate::model::finding::Id;
use crate::model::text::join;

/// The first host id to which Proxmox maps containers. Lower ids belong to the node's users.
pub const FIRST_SUBORDINATE_ID: u32 = 100_000;

/// Raw LXC keys that grant the container no privileges. A key that ends in a dot is a prefix.
const HARMLESS: &[&str] = &[
    "lxc.arch",
    "lxc.environment",
    "lxc.environment.runtime",
    "lxc.group",
    "lxc.init.",
    "lxc.log.level",
    "lxc.prlimit.as",
    "lxc.prlimit.core",
    "lxc.prlimit.cpu",
    "lxc.prlimit.data",
    "lxc.prlimit.fsize",
    "lxc.prlimit.nofile",
    "lxc.prlimit.nproc",
    "lxc.prlimit.stack",
    "lxc.pty.max",
    "lxc.signal.",
    "lxc.start.",
    "lxc.sysctl.fs.mqueue",
    "lxc.sysctl.kernel.msgmax",
    "lxc.sysctl.kernel.msgmnb",
    "lxc.sysctl.kernel.msgmni",
    "lxc.sysctl.kernel.sem",
    "lxc.sysctl.kernel.shm_rmid_forced",
    "lxc.sysctl.kernel.shmall",
    "lxc.sysctl.kernel.shmmax",
    "lxc.sysctl.kernel.shmmni",
    // These apply to the container's own network namespace, where its root user can set them
    // anyway.
    "lxc.sysctl.net.",
    "lxc.tty.max",
    "lxc.uts.name",
];

/// cgroup controllers that only limit resources.
const LIMITS: &[&str] = &["blkio", "cpu", "cpuset", "hugetlb", "io", "memory", "pids"];

/// tmpfs options that neither expose anything from the node nor propagate mounts to it.
const TMPFS_FLAGS: &[&str] = &[
    "create=dir",
    "defaults",
    "exec",
    "noatime",
    "nodev",
    "nodiratime",
    "noexec",
    "nosuid",
    "optional",
    "relatime",
    "ro",
    "rw",
    "strictatime",
];
const TMPFS_SETTINGS: &[&str] = &["gid", "mode", "nr_blocks", "nr_inodes", "size", "uid"];

/// The isolation risk of one config line.
pub(super) struct Risk {
    pub id: Id,
    pub description: String,
    pub waivable: bool,
}

fn unwaivable(id: Id, what: impl Into<String>) -> Option<Risk> {
    Some(Risk {
        id,
        description: what.into(),
        waivable: false,
    })
}

fn waivable(id: Id, what: impl Into<String>) -> Option<Risk> {
    Some(Risk {
        id,
        description: what.into(),
        waivable: true,
    })
}

pub(super) fn risk_of(entry: &ConfigEntry) -> Option<Risk> {
    if entry.key.starts_with("lxc.") {
        raw_risk(entry)
    } else {
        ordinary_risk(entry)
    }
}

fn ordinary_risk(entry: &ConfigEntry) -> Option<Risk> {
    if entry.key == "rootfs" || entry.index("mp").is_some() {
        match Volume::parse(&entry.value) {
            Ok(Volume::Managed { .. })
                if properties(&entry.value, Some("volume"))
                    .is_ok_and(|all| all.contains_key("idmap")) =>
            {
                waivable(
                    Id::IdmapVolume,
                    "lets the container write files that belong to users of the node",
                )
            }
            Ok(Volume::Managed { .. }) => None,
            Ok(Volume::HostPath(path)) => {
                waivable(Id::BindMount, format!("shares the node's {path}"))
            }
            Err(problem) => unwaivable(Id::Malformed, format!("cannot be read: {problem}")),
        }
    } else if entry.index("dev").is_some() {
        waivable(Id::Device, "passes a device of the node through")
    } else if entry.key == "features" {
        features_risk(&entry.value)
    } else if entry.index("net").is_some() && has_host_dhcp(&entry.value) {
        waivable(
            Id::HostManaged,
            "makes the node run a DHCP client as its own root in the container's network",
        )
    } else {
        None
    }
}

/// Returns whether the node runs a DHCP client for this NIC. A NIC that cannot be parsed is
/// reported separately.
fn has_host_dhcp(nic: &str) -> bool {
    let all = properties(nic, None).unwrap_or_default();
    let is_host_managed = all
        .get("host-managed")
        .is_some_and(|flag| boolean(flag) != Some(false));
    is_host_managed
        && ["ip", "ip6"]
            .iter()
            .any(|key| all.get(key) == Some(&"dhcp"))
}

pub(super) fn risky_features(value: &str) -> Result<Vec<&str>, String> {
    let is_off = |name: &str, value: &str| name != "mount" && boolean(value) == Some(false);
    let mut features = properties(value, None)?;
    features.retain(|name, value| {
        !["nesting", "keyctl", "fuse"].contains(name) && !is_off(name, value)
    });
    Ok(features.into_keys().collect())
}

fn features_risk(value: &str) -> Option<Risk> {
    match risky_features(value) {
        Err(problem) => unwaivable(Id::Malformed, format!("cannot be read: {problem}")),
        Ok(names) if names.is_empty() => None,
        Ok(names) => waivable(
            Id::Feature,
            format!("exposes more of the node's kernel ({})", join(names)),
        ),
    }
}

/// Returns whether an `lxc.mount.entry` only mounts a new tmpfs inside the container.
fn is_plain_tmpfs(mount: &str) -> bool {
    let fields: Vec<_> = mount
        .split([' ', '\t'])
        .filter(|field| !field.is_empty())
        .collect();
    let [_, target, "tmpfs", options, ..] = fields[..] else {
        return false;
    };
    // LXC reads an absolute target as a path on the node, and a backslash as an escape.
    let is_inside = target
        .trim_end_matches('/')
        .split('/')
        .all(|name| !["", ".", ".."].contains(&name))
        && !matches!(target.split('/').next(), Some("proc" | "sys"))
        && !mount.contains(['\\', '\r']);
    let is_harmless = |option: &str| {
        TMPFS_FLAGS.contains(&option)
            || option
                .split_once('=')
                .is_some_and(|(name, _)| TMPFS_SETTINGS.contains(&name))
    };
    is_inside && options.split(',').all(is_harmless)
}

fn raw_risk(entry: &ConfigEntry) -> Option<Risk> {
    let key = entry.key.as_str();
    let value = entry.value.as_str();
    if HARMLESS
        .iter()
        .any(|known| key == *known || (known.ends_with('.') && key.starts_with(known)))
    {
        return None;
    }
    // An empty value clears Proxmox's earlier settings, so it never tightens isolation.
    match key.split('.').skip(1).collect::<Vec<_>>()[..] {
        ["net" | "network", ..] => unwaivable(
            Id::RawNetwork,
            "sets up networking that the filter cannot see",
        ),
        ["namespace", ..] => unwaivable(
            Id::Namespace,
            "shares a namespace with the node or another container",
        ),
        ["idmap" | "id_map"] => idmap_risk(value),
        ["cgroup" | "cgroup2", controller, _, ..] if LIMITS.contains(&controller) => None,
        ["cgroup" | "cgroup2", "devices", "deny"] | ["cap", "drop"] if !value.is_empty() => None,
        ["apparmor", "profile"] if value == "generated" => None,
        ["mount", "entry"] if is_plain_tmpfs(value) => None,
        ["no_new_privs"] if value == "1" => None,
        ["cgroup" | "cgroup2", "devices", ..] => {
            waivable(Id::Device, "gives access to devices of the node")
        }
        ["cap", ..] => waivable(Id::Capabilities, "keeps capabilities that Proxmox drops"),
        ["apparmor", ..] | ["aa_profile"] => waivable(Id::Apparmor, "loosens AppArmor"),
        ["seccomp", ..] => waivable(Id::Seccomp, "replaces the system call filter"),
        ["mount"] | ["mount", "entry" | "fstab"] => {
            waivable(Id::BindMount, "mounts something from the node")
        }
        ["hook", ..] => waivable(
            Id::Hook,
            "changes what the node runs as root for this container",
        ),
        ["include"] => waivable(
            Id::Include,
            "pulls in settings that agentguard does not read",
        ),
        _ => waivable(
            Id::RawKey,
            "is a raw LXC setting that is not known to be harmless",
        ),
    }
}

fn idmap_risk(value: &str) -> Option<Risk> {
    match IdRange::from_idmap(value) {
        None => unwaivable(Id::Malformed, "is not of the form `u 0 100000 65536`"),
        Some(IdRange { host: 0, .. }) => {
            unwaivable(Id::IdmapRoot, "maps an id inside onto root of the node")
        }
        Some(range) if range.host < FIRST_SUBORDINATE_ID => {
            waivable(Id::IdmapUser, "maps ids inside onto users of the node")
        }
        Some(_) => None,
    }
}
