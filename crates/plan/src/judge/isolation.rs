//! Checks that a container's config isolates it from the node.

mod risks;

pub use risks::FIRST_SUBORDINATE_ID;

use std::collections::BTreeMap;

use agentguard_pve::container::{Config, ConfigEntry, ConfigSection};
use agentguard_pve::id::Vmid;
use agentguard_pve::property::properties;

use self::risks::{Risk, risk_of, risky_features};
use super::facts::Node;
use super::fixes::{self, without_properties};
use crate::model::facts::config_file;
use crate::model::finding::{Finding, Id};
use crate::model::fix::Fix;
use crate::model::text::join;
use crate::policy::Waiver;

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
            .because("the container's config lacks `unprivileged: 1`")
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
            "copy the files into a container whose rootfs is on a storage".into()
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
            "or accept the risk, and that Proxmox cannot snapshot the container",
            waive.args(["--snapshots", "off"]),
        )
    })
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
