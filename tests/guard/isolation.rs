use agentguard::judge::{identity, isolation};
use agentguard::model::finding::{Finding, report};
use agentguard::model::mark::Mark;
use agentguard::policy::{Policy, Waiver};
use agentguard::pve::container::Config;

use crate::samples::{home, ids, plan_in, vmid};

fn refusals(config: &[u8], waive: &[&str]) -> Vec<Finding> {
    let waivers: Vec<_> = waive.iter().map(|line| Waiver::parse(line).unwrap()).collect();
    let mut findings = isolation::judge(vmid(), &Config::parse(config).next_start(), &waivers);
    findings.extend(plan_in(&home(), &String::from_utf8_lossy(config), "").1);
    findings.retain(Finding::refuses);
    findings
}

fn with(line: &str, waive: &[&str]) -> Vec<Finding> {
    refusals(format!("unprivileged: 1\n{line}\n").as_bytes(), waive)
}

#[test]
fn every_sample_config_is_judged_as_labelled() {
    let directory = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/containers");
    let index = std::fs::read_to_string(format!("{directory}/index.tsv")).unwrap();
    assert_eq!(index.lines().count(), 18);
    for row in index.lines().skip(1) {
        let [name, verdict, key, _] = row.split('\t').collect::<Vec<_>>()[..] else { panic!("{row}") };
        let found = refusals(&std::fs::read(format!("{directory}/{name}.conf")).unwrap(), &[]);
        let first = found.first().and_then(|finding| finding.key.as_deref());
        assert_eq!(first, (verdict == "unsafe").then_some(key), "{name}: {found:?}");
    }
}

#[test]
fn a_waiver_accepts_exactly_its_line() {
    for (line, id) in [
        ("mp0: /srv/share,mp=/mnt", "bind-mount"),
        ("mp7: mp=/mnt,volume=/dev/sdb1", "bind-mount"),
        ("rootfs: /srv/tree", "bind-mount"),
        ("mp0: pool:101/vm-101-disk-1.raw,mp=/data,idmap=passthrough", "idmap-volume"),
        ("lxc.mount.entry: /srv srv none bind 0 0", "bind-mount"),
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
fn no_waiver_helps_the_worst() {
    for (line, id) in [
        ("unprivileged: 0", "privileged"),
        ("unprivileged: 1 # yes", "privileged"),
        ("lxc.idmap: g 5 0 1", "idmap-root"),
        ("lxc.idmap: u 0 00 1", "malformed"),
        ("lxc.net.0.type: none", "raw-network"),
        ("lxc.network.type: macvlan", "raw-network"),
        ("lxc.namespace.share.net: 1", "namespace"),
        ("mp0: mp=/a,/srv,volume=pool:x", "malformed"),
        ("net0: name=eth0,bridge=ovs0,hwaddr=BC:24:11:00:01:01", "unfiltered-nic"),
        ("net32: name=eth0,bridge=vmbr0,hwaddr=BC:24:11:00:01:01", "nic"),
        ("net01: name=eth0,bridge=vmbr0,hwaddr=BC:24:11:00:01:01", "nic"),
        ("net0: name=eth0,bridge=vmbr0", "nic"),
    ] {
        assert_eq!(ids(&with(line, &[line])), [id], "{line}");
    }
}

#[test]
fn what_only_tightens_or_is_unknown_and_ordinary_is_fine() {
    for line in [
        "features: nesting=1,keyctl=1,fuse=1,mknod=0",
        "lxc.cap.drop: net_raw",
        "lxc.cgroup2.devices.deny: c 10:200 rwm",
        "lxc.cgroup2.pids.max: 500",
        "lxc.idmap: u 0 200000 65536",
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
fn a_pending_change_counts() {
    assert_eq!(ids(&with("[pve:pending]\nmp0: /srv,mp=/srv", &[])), ["bind-mount"]);
    assert_eq!(ids(&with("[pve:pending]\ndelete: unprivileged", &[])), ["privileged"]);
}

#[test]
fn a_refusal_lists_every_reason_with_its_fix() {
    let config =
        b"rootfs: local-lvm:vm-101-disk-0\nmp0: /srv/\x1b[2Jshare,mp=/mnt\nlxc.net.1.type: macvlan\n";
    insta::assert_snapshot!(report("refusing to start CT 101", &refusals(config, &[])).join("\n"));
}

fn identity(config: &str, mark: &str, policy: &str) -> Vec<Finding> {
    let mark = Mark::find(format!("IN DROP # [agentguard] {mark}").as_bytes()).unwrap();
    identity::judge(
        vmid(),
        &Config::parse(config.as_bytes()).current,
        mark.as_ref(),
        &Policy::parse(policy.as_bytes()),
    )
}

#[test]
fn a_reused_vmid_does_not_inherit_a_policy() {
    let config = "hookscript: local:snippets/agentguard\nhostname: codex\n";
    assert_eq!(ids(&identity(config, "", "[container.101]\nhostname = 'claude'")), ["hostname"]);
    assert_eq!(identity(config, "", "[container.101]\nhostname = 'codex'"), []);
}

#[test]
fn a_clone_is_never_looser_than_its_source() {
    let key = |mark, policy| {
        identity("hookscript: local:snippets/agentguard", mark, policy).pop().and_then(|finding| finding.key)
    };
    let source = "v1 vmid=100 egress=internet";
    assert_eq!(key(source, "[container.100]\nallow = ['10.0.0.1']"), None);
    assert_eq!(key("v1 vmid=100 egress=allowlist", "").unwrap(), "egress");
    assert_eq!(key(source, "[container.100]\ndeny = ['203.0.113.7']").unwrap(), "deny");
    assert_eq!(key(source, "[container.100]\ninbound = []").unwrap(), "inbound");
    assert_eq!(key(source, "[container.100]\ndns = ['10.0.0.1']").unwrap(), "dns");
}
