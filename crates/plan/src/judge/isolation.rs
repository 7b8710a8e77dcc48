//! Checks that a container's config isolates it from the node.

use std::collections::BTreeMap;

use agentguard_pve::container::{Config, ConfigEntry, ConfigSection};
use agentguard_pve::id::Vmid;
use agentguard_pve::property::{IdRange, Volume, boolean, properties};

use super::facts::Node;
use super::fixes::{self, without_properties};
use crate::model::facts::config_file;
use crate::model::finding::{Finding, Id};
use crate::model::fix::Fix;
use crate::model::text::join;
use crate::policy::Waiver;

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
struct Risk {
    id: Id,
    description: String,
    waivable: bool,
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

fn risk_of(entry: &ConfigEntry) -> Option<Risk> {
    if entry.key.starts_with("lxc.") {
        raw_risk(entry)
    } else {
        ordinary_risk(entry)
    }
}

/// Returns a NIC's properties, except those that `enable` and `pct set` add automatically.
fn nic_properties(value: &str) -> Option<BTreeMap<&str, &str>> {
    let mut all = properties(value, None).ok()?;
    all.remove("firewall");
    all.remove("type");
    Some(all)
}

fn is_waived(entry: &ConfigEntry, risk: &Risk, waivers: &[Waiver]) -> bool {
    let is_same_nic = |waiver: &Waiver| {
        risk.id == Id::HostManaged
            && waiver.key == entry.key
            && nic_properties(&waiver.value) == nic_properties(&entry.value)
    };
    risk.waivable
        && waivers
            .iter()
            .any(|waiver| waiver.matches(entry) || is_same_nic(waiver))
}

/// Returns whether this config line would cause a start to be refused.
pub fn is_refused(entry: &ConfigEntry, waivers: &[Waiver]) -> bool {
    risk_of(entry).is_some_and(|risk| !is_waived(entry, &risk, waivers))
}

/// Returns a refusal for each setting that weakens isolation, or a note if the setting is waived.
pub fn judge(node: &Node, vmid: Vmid, section: &ConfigSection, waivers: &[Waiver]) -> Vec<Finding> {
    let mut findings = Vec::new();
    findings.extend(privileged(node, vmid, section));
    for entry in section.entries() {
        let Some(risk) = risk_of(entry) else { continue };
        let message = format!("`{}` {}", entry.text(), risk.description);
        let finding = if is_waived(entry, &risk, waivers) {
            Finding::note(Id::Waived, format!("waived: {message}"))
        } else {
            Finding::refuse(risk.id, message).fix(fix(vmid, section, entry, &risk))
        };
        findings.push(
            finding
                .key(&entry.key)
                .at(config_file(vmid), Some(entry.line)),
        );
    }
    findings
}

/// Warns about config lines that Proxmox ignores, or that are not valid UTF-8.
pub fn unreadable_lines(vmid: Vmid, config: &Config) -> Vec<Finding> {
    let report = |id: Id, lines: &[usize], what: &str, fix: &str| {
        let message = format!(
            "line {} of the container's config {what}",
            join(lines.iter().take(10))
        );
        lines.first().map(|first| {
            Finding::warn(id, message)
                .at(config_file(vmid), Some(*first))
                .fix(fix)
        })
    };
    let spelling = "write `key: value` in lower case, without leading whitespace";
    let dropped = report(
        Id::LineIgnored,
        &config.dropped,
        "is ignored by Proxmox",
        spelling,
    );
    let undecodable = report(
        Id::NotUtf8,
        &config.undecodable,
        "is not UTF-8",
        "retype the line",
    );
    dropped.into_iter().chain(undecodable).collect()
}

fn privileged(node: &Node, vmid: Vmid, section: &ConfigSection) -> Option<Finding> {
    if section.flag("unprivileged") {
        return None;
    }
    let line = section.keys.get("unprivileged").map(|entry| entry.line);
    let finding = Finding::refuse(
        Id::Privileged,
        "the container is privileged: root inside would be root on this node",
    );
    Some(
        finding
            .key("unprivileged")
            .at(config_file(vmid), line)
            .because("its config lacks `unprivileged: 1`")
            .fix(fixes::make_unprivileged(vmid, section, node)),
    )
}

/// Returns the fix that removes the risky part of a line and keeps the rest.
fn removal(vmid: Vmid, section: &ConfigSection, entry: &ConfigEntry, risk: &Risk) -> Fix {
    let key = &entry.key;
    let shares_line = section
        .entries()
        .filter(|other| other.line == entry.line)
        .count()
        > 1;
    match risk.id {
        Id::Feature => without_properties(
            vmid,
            entry,
            &risky_features(&entry.value).unwrap_or_default(),
        )
        .into(),
        Id::IdmapVolume => without_properties(vmid, entry, &["idmap"]).into(),
        Id::HostManaged if entry.value.split(',').any(|part| part == "ip=dhcp") => Fix::run(
            format!("give {key} a static address, or if the guest has a DHCP client of its own"),
            without_properties(vmid, entry, &["host-managed"]),
        ),
        Id::HostManaged => without_properties(vmid, entry, &["ip6"]).into(),
        _ if key == "rootfs" => {
            "copy its files into a container whose rootfs is on a storage".into()
        }
        _ if !key.starts_with("lxc.") => fixes::delete_config(vmid, key).into(),
        _ if shares_line => "retype that line without the carriage return in it".into(),
        _ => fixes::delete_line(vmid, entry, None).into(),
    }
}

fn fix(vmid: Vmid, section: &ConfigSection, entry: &ConfigEntry, risk: &Risk) -> Fix {
    let removal = removal(vmid, section, entry, risk);
    if !risk.waivable {
        return removal;
    }
    let waive = fixes::set(vmid, ["--waive", &entry.text()]);
    removal.and(if risk.id != Id::BindMount {
        Fix::run("or accept the risk", waive)
    } else if entry.key.starts_with("lxc.") {
        Fix::run("or accept the risk, and that no snapshot covers it", waive)
    } else {
        Fix::run(
            "or accept the risk, and that Proxmox cannot snapshot it",
            waive.args(["--snapshots", "off"]),
        )
    })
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

fn risky_features(value: &str) -> Result<Vec<&str>, String> {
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::finding::report;
    use crate::testing::facts::node;
    use crate::testing::samples::{home, ids, plan_in, vmid};

    fn refusals(config: &[u8], waive: &[&str]) -> Vec<Finding> {
        let waivers: Vec<_> = waive
            .iter()
            .map(|line| Waiver::parse(line).unwrap())
            .collect();
        let mut findings = judge(
            &node(""),
            vmid(),
            &Config::parse(config).next_start(),
            &waivers,
        );
        findings.extend(plan_in(&home(), &String::from_utf8_lossy(config), "").1);
        findings.retain(Finding::refuses);
        findings
    }

    fn with(line: &str, waive: &[&str]) -> Vec<Finding> {
        refusals(format!("unprivileged: 1\n{line}\n").as_bytes(), waive)
    }

    #[test]
    fn every_sample_config_is_judged_as_labelled() {
        let directory = concat!(
            env!("CARGO_MANIFEST_DIR"),
            "/../../tests/fixtures/containers"
        );
        let index = std::fs::read_to_string(format!("{directory}/index.tsv")).unwrap();
        assert_eq!(index.lines().count(), 19);
        for row in index.lines().skip(1) {
            let [name, verdict, key, _] = row.split('\t').collect::<Vec<_>>()[..] else {
                panic!("{row}")
            };
            let found = refusals(
                &std::fs::read(format!("{directory}/{name}.conf")).unwrap(),
                &[],
            );
            let first = found.first().and_then(|finding| finding.key.as_deref());
            assert_eq!(
                first,
                (verdict == "unsafe").then_some(key),
                "{name}: {found:?}"
            );
        }
    }

    #[test]
    fn a_waiver_accepts_exactly_its_line() {
        for (line, id) in [
            ("mp0: /srv/share,mp=/mnt", "bind-mount"),
            ("mp7: mp=/mnt,volume=/dev/sdb1", "bind-mount"),
            ("rootfs: /srv/tree", "bind-mount"),
            (
                "mp0: pool:101/vm-101-disk-1.raw,mp=/data,idmap=passthrough",
                "idmap-volume",
            ),
            ("lxc.mount.entry: /srv srv none bind 0 0", "bind-mount"),
            ("lxc.mount.entry: /srv srv tmpfs bind 0 0", "bind-mount"),
            (
                "lxc.mount.entry: tmpfs srv tmpfs size=1G,rshared 0 0",
                "bind-mount",
            ),
            ("lxc.mount.entry: tmpfs srv tmpfs remount 0 0", "bind-mount"),
            (
                "lxc.mount.entry: tmpfs /srv tmpfs defaults 0 0",
                "bind-mount",
            ),
            (
                "lxc.mount.entry: tmpfs a/../../srv tmpfs defaults 0 0",
                "bind-mount",
            ),
            (
                "lxc.mount.entry: tmpfs proc tmpfs defaults 0 0",
                "bind-mount",
            ),
            ("lxc.sysctl.kernel.core_pattern: x", "raw-key"),
            ("dev3: /dev/dri/renderD128", "device"),
            ("lxc.cgroup2.devices.allow: c 226:* rwm", "device"),
            ("lxc.cgroup2.devices.deny:", "device"),
            ("lxc.idmap: g 44 44 1", "idmap-user"),
            ("lxc.apparmor.raw: mount,", "apparmor"),
            ("lxc.seccomp.profile:", "seccomp"),
            ("lxc.cap.keep: sys_admin", "capabilities"),
            ("lxc.include: /etc/lxc/more.conf", "include"),
            ("lxc.hook.mount: /bin/true", "hook"),
            ("lxc.mount.auto: proc:rw sys:rw", "raw-key"),
            ("lxc.prlimit.rtprio: 99", "raw-key"),
            ("features: nesting=1,mount=nfs", "feature"),
            ("features: mknod=yes", "feature"),
            ("features: force_rw_sys=1", "feature"),
        ] {
            assert_eq!(ids(&with(line, &[])), [id], "{line}");
            assert_eq!(with(line, &[line]), [], "{line}");
            assert_eq!(ids(&with(line, &[&format!("{line}0")])), [id], "{line}");
        }
    }

    #[test]
    fn the_most_dangerous_settings_cannot_be_waived() {
        for (line, id) in [
            ("unprivileged: 0", "privileged"),
            ("unprivileged: 1 # yes", "privileged"),
            ("lxc.idmap: g 5 0 1", "idmap-root"),
            ("lxc.idmap: u 0 00 1", "malformed"),
            ("lxc.net.0.type: none", "raw-network"),
            ("lxc.network.type: macvlan", "raw-network"),
            ("lxc.namespace.share.net: 1", "namespace"),
            ("mp0: mp=/a,/srv,volume=pool:x", "malformed"),
            (
                "net0: name=eth0,bridge=ovs0,hwaddr=BC:24:11:00:01:01",
                "unfiltered-nic",
            ),
            (
                "net32: name=eth0,bridge=vmbr0,hwaddr=BC:24:11:00:01:01",
                "nic",
            ),
            (
                "net01: name=eth0,bridge=vmbr0,hwaddr=BC:24:11:00:01:01",
                "nic",
            ),
            ("net0: name=eth0,bridge=vmbr0", "nic"),
        ] {
            assert_eq!(ids(&with(line, &[line])), [id], "{line}");
        }
    }

    #[test]
    fn tightening_settings_and_unknown_ordinary_keys_are_allowed() {
        for line in [
            "features: nesting=1,keyctl=1,fuse=1,mknod=0",
            "lxc.cap.drop: net_raw",
            "lxc.cgroup2.devices.deny: c 10:200 rwm",
            "lxc.cgroup2.pids.max: 500",
            "lxc.idmap: u 0 200000 65536",
            "lxc.mount.entry: tmpfs dev/shm tmpfs size=2G,nosuid,mode=1777,create=dir 0 0",
            "lxc.mount.entry: none tmp tmpfs defaults",
            "lxc.sysctl.net.ipv6.conf.all.disable_ipv6: 1",
            "newsetting: 1",
            "unused0: /srv/old",
            "net0: name=eth0,bridge=ovs0,firewall=1,hwaddr=BC:24:11:00:01:01,newproperty=1",
            "[before]\nlxc.apparmor.profile: unconfined",
            "#lxc.apparmor.profile: unconfined",
        ] {
            assert_eq!(with(line, &[]), [], "{line}");
        }
    }

    #[test]
    fn dhcp_by_the_node_needs_a_waiver_which_outlasts_enable() {
        let nic =
            |rest: &str| format!("net0: name=eth0,bridge=vmbr0,hwaddr=BC:24:11:00:01:01,{rest}");
        for rest in [
            "host-managed=1,ip=dhcp",
            "host-managed=yes,ip=192.168.1.51/24,ip6=dhcp",
        ] {
            assert_eq!(ids(&with(&nic(rest), &[])), ["host-managed"]);
            assert_eq!(
                with(&nic(&format!("firewall=1,{rest},type=veth")), &[&nic(rest)]),
                []
            );
            assert_eq!(
                ids(&with(&nic(&format!("{rest},tag=5")), &[&nic(rest)])),
                ["host-managed"]
            );
        }
        assert_eq!(with(&nic("host-managed=0,ip=dhcp"), &[]), []);
    }

    #[test]
    fn a_fix_takes_out_only_the_risk() {
        for (line, command) in [
            (
                "features: fuse=1,mknod=1,nesting=1",
                "pct set 101 --features fuse=1,nesting=1",
            ),
            ("features: mount=nfs", "pct set 101 --delete features"),
            (
                "mp0: pool:a,idmap=passthrough,mp=/a",
                "pct set 101 --mp0 pool:a,mp=/a",
            ),
        ] {
            assert_eq!(
                with(line, &[])[0].fix.as_ref().unwrap().steps[0].to_string(),
                command
            );
        }
    }

    #[test]
    fn a_pending_change_counts() {
        assert_eq!(
            ids(&with("[pve:pending]\nmp0: /srv,mp=/srv", &[])),
            ["bind-mount"]
        );
        assert_eq!(
            ids(&with("[pve:pending]\ndelete: unprivileged", &[])),
            ["privileged"]
        );
    }

    #[test]
    fn a_refusal_lists_every_reason_with_its_fix() {
        let config =
            b"rootfs: local-lvm:vm-101-disk-0\nmp0: /srv/\x1b[2Jshare,mp=/mnt\nlxc.net.1.type: macvlan\n";
        insta::assert_snapshot!(
            report("refusing to start CT 101", &refusals(config, &[])).join("\n")
        );
    }
}
