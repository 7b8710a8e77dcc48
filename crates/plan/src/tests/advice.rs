//! Applies the commands that findings suggest, and checks that each one resolves its finding.

use std::io::Write;
use std::process::{Command, Stdio};

use crate::judge::assess::Assessment;
use crate::model::facts::config_file;
use crate::model::finding::{Finding, Id};
use crate::model::fix::CommandLine;
use crate::policy::{Editor, KeyChange};
use crate::testing::facts::{GUARDED, OWN_MARK, container, node, start_facts};
use crate::testing::samples::{id, vmid};

/// The lines that cause a finding when they are added to a container that has none.
pub struct Case {
    pub id: Id,
    config: &'static str,
    policy: &'static str,
}

const fn in_config(id: Id, config: &'static str) -> Case {
    Case {
        id,
        config,
        policy: "",
    }
}

const fn in_policy(id: Id, policy: &'static str) -> Case {
    Case {
        id,
        config: "",
        policy,
    }
}

pub const CASES: &[Case] = &[
    in_config(Id::Apparmor, "lxc.apparmor.profile: unconfined"),
    in_config(Id::BindMount, "mp0: /srv/my data,mp=/data"),
    in_config(Id::BindMount, "lxc.mount.entry: /srv srv none bind 0 0"),
    in_config(Id::Capabilities, "lxc.cap.drop:"),
    in_config(Id::Device, "dev0: /dev/kvm"),
    in_policy(Id::DomainsIdle, "domains = ['a.example']"),
    in_policy(Id::DoubtfulEntry, "allow = ['127.0.0.1:80', '10.0.0.1:80']"),
    in_policy(Id::DoubtfulEntry, "gateway = '0.0.0.0'"),
    in_config(Id::Feature, "features: nesting=1,mount=nfs"),
    in_config(Id::Hook, "lxc.hook.pre-start: /bin/echo 'a' $b"),
    in_config(
        Id::IdmapRoot,
        "lxc.idmap: u 0 0 1\nlxc.idmap: u 1 100001 65535",
    ),
    in_config(
        Id::IdmapVolume,
        "mp0: tank:subvol-101-disk-1,mp=/data,idmap=passthrough",
    ),
    in_config(
        Id::Ipv6,
        "net1: name=eth1,hwaddr=BC:24:11:00:01:02,type=veth,bridge=vmbr0,ip=dhcp,ip6=auto",
    ),
    in_config(
        Id::NoAddress,
        "net1: name=eth1,hwaddr=BC:24:11:00:01:02,type=veth,bridge=vmbr0,ip=manual",
    ),
    in_policy(Id::Policy, "egres = 'none'"),
    in_config(Id::Seccomp, "lxc.seccomp.profile: /dev/null"),
    in_config(Id::Snapshot, "lock: backup"),
    in_config(
        Id::UnfilteredNic,
        "net1: name=eth1,hwaddr=BC:24:11:00:01:02,type=veth,bridge=ovs0,ip=dhcp",
    ),
];

/// The files that a fix can change.
#[derive(Clone, Debug)]
struct Files {
    config: String,
    policy: String,
}

impl Files {
    fn of(case: &Case) -> Self {
        Self {
            config: format!("{GUARDED}{}\n", case.config),
            policy: format!("[container.101]\nid = '{}'\n{}\n", id(1), case.policy),
        }
    }

    fn findings(&self) -> Vec<Finding> {
        let mut container = container(&self.config, OWN_MARK);
        container.ovs_bridges.insert("ovs0".into());
        let section = &container.config.current;
        Assessment::of_start(&node(&self.policy), &container, section, &start_facts()).findings
    }

    fn apply(&mut self, command: &CommandLine) {
        let words: Vec<_> = command.0.iter().map(String::as_str).collect();
        match words[..] {
            ["pct", "unlock", "101"] => self.delete_key("lock"),
            ["pct", "set", "101", "--delete", key] => self.delete_key(key),
            ["pct", "set", "101", option, value] => {
                let key = option.strip_prefix("--").unwrap();
                self.delete_key(key);
                self.config.insert_str(0, &format!("{key}: {value}\n"));
            }
            ["sed", "-i", ref script @ .., file] if file == config_file(vmid()) => self.sed(script),
            ["agentguard", "set", "101", ref options @ ..] => options
                .chunks(2)
                .for_each(|pair| self.set_policy(pair[0], pair[1])),
            _ => panic!("this test cannot apply `{command}`"),
        }
    }

    fn delete_key(&mut self, key: &str) {
        let prefix = format!("{key}:");
        let lines = self.config.split_inclusive('\n');
        self.config = lines.filter(|line| !line.starts_with(&prefix)).collect();
    }

    fn sed(&mut self, script: &[&str]) {
        let mut sed = Command::new("sed")
            .args(script)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        sed.stdin
            .take()
            .unwrap()
            .write_all(self.config.as_bytes())
            .unwrap();
        let output = sed.wait_with_output().unwrap();
        assert!(output.status.success());
        self.config = String::from_utf8(output.stdout).unwrap();
    }

    fn set_policy(&mut self, option: &str, value: &str) {
        let change = match option {
            "--allow" => KeyChange::List("allow", value.split(',').map(String::from).collect()),
            "--delete" => KeyChange::Delete(value.into()),
            "--egress" => KeyChange::Value("egress", value.into()),
            "--snapshots" => KeyChange::Value("snapshots", value.into()),
            "--waive" => KeyChange::Waive(value.into()),
            _ => panic!("this test cannot apply {option}"),
        };
        let mut editor = Editor::open(self.policy.as_bytes(), vmid(), Some(id(1))).unwrap();
        change.apply(&mut editor).unwrap();
        self.policy = String::from_utf8(editor.finish()).unwrap();
    }
}

#[test]
fn each_alternative_of_a_fix_resolves_its_finding() {
    let mut failures = Vec::new();
    for case in CASES {
        let files = Files::of(case);
        let findings = files.findings();
        let Some(finding) = findings.iter().find(|finding| finding.id == case.id) else {
            failures.push(format!("{:?} is not among {findings:?}", case.id));
            continue;
        };
        let fix = finding.fix.as_ref().unwrap();
        assert_ne!(fix.commands().count(), 0, "{finding:?}");
        for step in fix.steps.iter().filter(|step| !step.commands.is_empty()) {
            let mut fixed = files.clone();
            step.commands
                .iter()
                .for_each(|command| fixed.apply(command));
            let mut remaining = fixed.findings();
            remaining.retain(|after| match case.id {
                // `--snapshots best-effort` turns the refusal into a warning.
                Id::Snapshot => after.refuses(),
                _ => after.id == case.id || after.refuses(),
            });
            if !remaining.is_empty() {
                failures.push(format!("`{step}` leaves {remaining:?}"));
            }
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}
