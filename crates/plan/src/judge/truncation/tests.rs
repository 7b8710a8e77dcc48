use crate::judge::approve;
use crate::judge::facts::{ActiveRules, Container, Node};
use crate::model::finding::Id;
use crate::model::plan::{Egress, NetworkPlan};
use crate::policy::{AccessEntry, Editor, KeyChange, Policy, PolicyHistory, TrackedPolicy};
use crate::testing::facts::{GUARDED, OWN_MARK, container, node, start_facts};
use crate::testing::samples::vmid;

const POLICY: &str = r#"# Ask Kim first.
admins = ["192.168.20.0/24"]

[defaults]
egress = "internet"
inbound = [22, 80]
keep = 10
deny = ["203.0.113.7"]

[container.100]
allow = ["10.0.0.1"]

[profile.coding]
domains = ["@claude"]
secrets = ["anthropic"]
egress = "allowlist" # für alle

[container.101]
allow = ["192.168.1.20:11434"]
profile = "coding"
keep = 25
egress = "strict"
deny = [
    "203.0.113.8",
    "203.0.113.9",
]
inbound = ["80 from 192.168.20.0/24"]
secrets = []
id = "101-000000000001"

[presets]
claude = ["api.anthropic.com"]
"#;
const STRICT: &str = "[container.101]\nallow = ['10.0.0.1', '10.0.0.2']\negress = 'strict'\n";

fn tracked(file: &str) -> TrackedPolicy {
    TrackedPolicy::new(Some(file.into()), &PolicyHistory::default())
}

fn edited(old: &TrackedPolicy, file: impl AsRef<[u8]>) -> TrackedPolicy {
    TrackedPolicy::new(Some(file.as_ref().into()), &old.history)
}

fn node_with(policy: &TrackedPolicy) -> Node {
    Node {
        policy: policy.parse(),
        ..node("")
    }
}

/// Returns CT 101 running under this policy, with the mark that its start wrote.
fn started(policy: &TrackedPolicy) -> Container {
    let stopped = container(GUARDED, OWN_MARK);
    let approved = approve::start(&node_with(policy), &stopped, &start_facts())
        .1
        .unwrap();
    let rules = ActiveRules {
        id: approved.id(),
        plan: approved.network().clone(),
        chain: None,
    };
    Container {
        active_rules: Some(rules),
        mark: Ok(approved.mark().cloned()),
        ..stopped
    }
}

fn is_refused_as_truncated(container: &Container, policy: &TrackedPolicy) -> bool {
    let (findings, _) = approve::change(&node_with(policy), container, &[]);
    findings
        .iter()
        .any(|finding| finding.id == Id::PolicyTruncated)
}

fn command(
    policy: &TrackedPolicy,
    vmid: &str,
    change: impl Fn(&mut Editor, &Policy),
) -> TrackedPolicy {
    let apply = |file: Option<&[u8]>| {
        let file = file.unwrap_or_default();
        let mut editor = Editor::open(file, vmid.parse()?, None)?;
        change(&mut editor, &Policy::parse(file));
        Ok::<_, String>(Some(editor.finish()))
    };
    policy.edit(apply).unwrap_or_else(|_| policy.clone())
}

fn assert_not_looser(plan: &NetworkPlan, good: &NetworkPlan, cut: &str) {
    assert!(plan.egress <= good.egress, "{cut}");
    assert!(
        good.local
            .iter()
            .all(|net| plan.local.iter().any(|local| local.covers(*net))),
        "{cut}"
    );
    assert!(
        plan.inbound
            .iter()
            .all(|entry| good.inbound.contains(entry)),
        "{cut}"
    );
    assert!(
        plan.allow.iter().all(|entry| good.allow.contains(entry)),
        "{cut}"
    );
    assert!(
        plan.domains
            .iter()
            .all(|entry| good.domains.contains(entry)),
        "{cut}"
    );
    assert!(
        plan.resolvers
            .iter()
            .all(|entry| good.resolvers.contains(entry)),
        "{cut}"
    );
}

#[test]
fn no_cut_makes_the_plan_looser() {
    let earlier_section =
        "[defaults]\nkeep = 2\n[container.101]\nallow = ['10.0.0.1']\nid = '101-00000000000f'\n";
    let built_in = "[container.101]\nprofile = 'claude'\n[profile.claude]\negress = 'none'\n";
    let dotted = "container.101.dns = ['10.0.0.53']\ndefaults = { inbound = [] }\ncontainer.101.deny = ['203.0.113.7']";
    let base = node("");
    let example_above = "[defaults]\nkeep = 2\n# egress = 'strict'\n# [container.101]\n# egress = 'strict'\n[container.101]\negress = 'strict'\n";
    for text in [POLICY, earlier_section, built_in, dotted, example_above] {
        let whole = tracked(text);
        let running = started(&whole);
        let stopped = Container {
            active_rules: None,
            ..running.clone()
        };
        let good = &running.active_rules.as_ref().unwrap().plan;
        let mut gradually = whole.clone();
        // The verdict depends only on the parsed policy, and most truncations within a line parse
        // the same.
        let mut checked = Vec::new();
        for length in (0..text.len()).rev() {
            let bytes = &text.as_bytes()[..length];
            let cut = edited(&whole, bytes);
            gradually = edited(&gradually, bytes);
            let padded = edited(&whole, [bytes, &vec![0; text.len() - length]].concat());
            // The administrator saves an unrelated change, and that write is truncated.
            let changed = edited(&whole, [b"lockout = 'warn'\n", bytes].concat());
            let after_command = command(&cut, "102", |editor, _| editor.set("keep", "3").unwrap());
            let truncated_text = String::from_utf8_lossy(bytes);
            for policy in [&cut, &gradually, &padded, &after_command] {
                let parsed = policy.parse();
                if checked.contains(&parsed) {
                    continue;
                }
                checked.push(parsed.clone());
                let node = Node {
                    policy: parsed,
                    ..base.clone()
                };
                assert_not_looser(
                    approve::change(&node, &running, &[]).1.network(),
                    good,
                    &truncated_text,
                );
                if let Some(approved) = approve::start(&node, &stopped, &start_facts()).1 {
                    assert_not_looser(approved.network(), good, &truncated_text);
                    assert_eq!(
                        node.policy.effective(vmid()).listed_secrets(),
                        [],
                        "{truncated_text}"
                    );
                }
            }
            let node = Node {
                policy: changed.parse(),
                ..base.clone()
            };
            assert!(approve::change(&node, &running, &[]).1.network().egress <= good.egress);
        }
    }
}

#[test]
fn a_file_without_settings_is_reported_and_can_be_restored() {
    let whole = tracked(POLICY);
    let running = started(&whole);
    for file in [
        None,
        Some(""),
        Some(" \n\n"),
        Some("# Nothing.\n"),
        Some("\u{feff}"),
    ] {
        let empty = TrackedPolicy::new(file.map(Vec::from), &whole.history);
        assert!(is_refused_as_truncated(&running, &empty), "{file:?}");
        let restored = edited(&empty, empty.restored().unwrap());
        assert_eq!(restored.parse(), whole.parse());
    }
}

#[test]
fn the_profile_in_the_mark_does_not_hide_a_lost_section() {
    let whole = tracked("[container.101]\nprofile = 'claude'\ndomains = ['a.example']\n");
    assert!(is_refused_as_truncated(
        &started(&whole),
        &edited(&whole, "")
    ));
}

#[test]
fn a_hand_edit_that_is_no_truncation_applies() {
    for (old, new) in [
        (STRICT, "[container.101]\negress = 'internet'\n"),
        (
            "[container.101]\negress = 'none'\n",
            "[container.101]\n# egress = \"none\"\n",
        ),
        (
            "[defaults]\ndeny = ['203.0.113.7']\n",
            "[container.101]\nkeep = 2\n",
        ),
        (
            "[container.101]\negress = 'none'\nkeep = 2\n",
            "[container.101]\nkeep = 2\n",
        ),
        (
            "[container.101]\negress = 'none'\n[defaults]\nkeep = 2\n",
            "[container.101]\n[defaults]\nkeep = 2\n",
        ),
        (
            "[container.101]\negress = 'none'\nkeep = 2\n[defaults]\nkeep = 2\n",
            "[defaults]\nkeep = 2\n[container.101]\negress = 'internet'\n",
        ),
        ("[defaults]\nkeep = 25\n", "[defaults]\nkeep = 2\n"),
        (
            "[defaults]\nkeep = 2\nsnapshots = 'off'\n",
            "[defaults]\nkeep = 2\n",
        ),
        (
            "[defaults]\ndeny = ['203.0.113.7', '203.0.113.8']\n",
            "[defaults]\ndeny = ['203.0.113.7']\n",
        ),
        (
            "[defaults]\ndeny = ['203.0.113.7']\n",
            "[defaults]\nallow = ['10.0.0.1']\n",
        ),
        (
            "[container.101]\nprofile = 'claude'\n",
            "[container.101]\negress = 'internet'\n",
        ),
        (
            "[defaults]\nkeep = 2\n[container.101]\nallow = ['10.0.0.1']\n",
            "[defaults]\nkeep = 2\n",
        ),
    ] {
        let policy = edited(&tracked(old), new);
        assert!(
            policy.lost().is_empty() && !is_refused_as_truncated(&started(&tracked(old)), &policy),
            "{new}"
        );
    }
}

#[test]
fn a_loss_ends_only_when_the_setting_is_written_or_deleted() {
    let whole = tracked(STRICT);
    let running = started(&whole);
    let empty = edited(&whole, "");
    assert!(is_refused_as_truncated(
        &running,
        &edited(&empty, "[container.101]\nallow = []\n")
    ));
    assert!(is_refused_as_truncated(
        &running,
        &command(&empty, "101", |editor, _| editor.set("keep", "3").unwrap())
    ));
    for policy in [
        edited(&empty, "[container.101]\negress = 'internet'\n"),
        command(&empty, "101", |editor, _| {
            editor.set("egress", "internet").unwrap()
        }),
        command(&empty, "101", |editor, _| {
            KeyChange::Delete("egress".into()).apply(editor).unwrap()
        }),
        command(&empty, "101", |editor, _| editor.remove_section()),
        command(&whole, "101", |editor, _| editor.remove_section()),
    ] {
        assert_eq!(policy.lost(), []);
        assert_eq!(
            approve::change(&node_with(&policy), &running, &[])
                .1
                .network()
                .egress,
            Egress::Internet
        );
    }
}

#[test]
fn revoke_applies_to_the_lost_settings() {
    let revoke = |policy: &TrackedPolicy, opening: AccessEntry| {
        command(policy, "101", |editor, file| {
            opening.remove(editor, &file.effective(vmid())).unwrap()
        })
    };
    let revoked = revoke(&edited(&tracked(STRICT), ""), "10.0.0.1".parse().unwrap());
    let restored = Policy::parse(&revoked.restored().unwrap()).effective(vmid());
    assert_eq!(restored.allow, ["10.0.0.2".parse().unwrap()]);

    // The section's own list must not start as a copy of the wider default.
    let cut = edited(
        &tracked(POLICY),
        &POLICY[..POLICY.rfind("inbound").unwrap()],
    );
    let revoked = revoke(&cut, AccessEntry::Inbound("22".parse().unwrap()));
    assert_eq!(
        revoked.parse().effective(vmid()).inbound,
        ["80 from 192.168.20.0/24".parse().unwrap()]
    );
}

#[test]
fn a_new_container_does_not_inherit_the_lost_section_of_its_vmid() {
    let empty = edited(&tracked(&format!("{STRICT}id = '101-00000000000f'\n")), "");
    assert!(!is_refused_as_truncated(
        &container(GUARDED, OWN_MARK),
        &empty
    ));
    let claimed = command(&empty, "101", |editor, _| {
        editor.set("id", "101-000000000001").unwrap()
    });
    assert_eq!(claimed.lost(), []);
}

#[test]
fn an_entry_that_was_deleted_by_hand_is_not_restored() {
    let first = "[container.100]\nkeep = 2\n";
    let second = format!("{first}allow = ['10.0.0.9']\n");
    let cut = edited(&tracked(&format!("{second}{STRICT}")), &second);
    let restored = String::from_utf8(edited(&cut, first).restored().unwrap()).unwrap();
    assert!(
        restored.contains("strict") && !restored.contains("10.0.0.9"),
        "{restored}"
    );
}

#[test]
fn an_interrupted_command_is_not_taken_for_a_truncation() {
    let (strict, open) = (tracked(STRICT), tracked("[container.101]\nallow = []\n"));
    for (old, new) in [(&strict, &open), (&open, &strict)] {
        let between = old.history.before_writing(&new.history);
        for file in [&old.file, &new.file] {
            assert_eq!(TrackedPolicy::new(file.clone(), &between).lost(), []);
        }
    }
}

#[test]
fn no_cut_of_a_reordered_file_makes_the_plan_looser() {
    let sections = [
        "[container.101]\nkeep = 2\negress = 'strict'\n",
        "[defaults]\nkeep = 3\ndeny = ['203.0.113.7']\n",
        "[container.102]\nkeep = 4\n",
    ];
    let orders = [
        [0, 1, 2],
        [0, 2, 1],
        [1, 0, 2],
        [1, 2, 0],
        [2, 0, 1],
        [2, 1, 0],
    ];
    let files = orders.map(|order| order.map(|index| sections[index]).concat());
    let base = node("");
    for old in &files {
        let whole = tracked(old);
        let running = started(&whole);
        for new in &files {
            assert_eq!(edited(&whole, new).lost(), []);
            for cut in (0..new.len()).map(|length| &new[..length]) {
                let node = Node {
                    policy: edited(&whole, cut).parse(),
                    ..base.clone()
                };
                let good = &running.active_rules.as_ref().unwrap().plan;
                assert_not_looser(approve::change(&node, &running, &[]).1.network(), good, cut);
            }
        }
    }
}

#[test]
fn overwriting_the_file_with_one_section_does_not_widen_egress() {
    for old in [
        "[defaults]\negress = 'none'",
        "[container.101]\nprofile = 'claude'",
    ] {
        let whole = tracked(old);
        let overwritten = edited(&whole, "[container.102]\nkeep = 2\n");
        assert!(
            is_refused_as_truncated(&started(&whole), &overwritten),
            "{old}"
        );
        assert_eq!(
            Policy::parse(&overwritten.restored().unwrap()).effective(vmid()),
            whole.parse().effective(vmid())
        );
    }
}

#[test]
fn a_mistake_or_a_key_is_not_recorded() {
    let whole = tracked(STRICT);
    for line in [
        "dns = ['dns.lan']",
        "inbound = ['22x']",
        "profile = 'nonesuch'",
        "[presets]\nclaude = ['a..b']",
    ] {
        let mistyped = edited(&whole, format!("{STRICT}{line}\n"));
        assert_eq!(mistyped.history, whole.history, "{line}");
        assert_eq!(edited(&mistyped, STRICT).lost(), []);
    }
    let key = format!("sk-ant-{}", "madeup".repeat(4));
    for line in [
        "dns = ['@']",
        "domains = ['@']",
        "waive = ['lxc.environment: A=@']",
        "[profile.@]\nkeep = 2",
        "[presets]\n@ = []",
    ] {
        let pasted = edited(&whole, format!("{STRICT}{}\n", line.replace('@', &key)));
        let changed = command(&pasted, "102", |editor, _| editor.set("keep", "3").unwrap());
        assert!(
            !format!("{:?} {:?}", pasted.history, changed.history).contains("madeup"),
            "{line}"
        );
    }
    let mistyped = edited(&whole, STRICT.replace("strict", "strct"));
    assert_eq!(
        Policy::parse(&edited(&mistyped, "").restored().unwrap()),
        whole.parse()
    );
}

#[test]
fn the_lost_section_of_a_destroyed_container_is_forgotten() {
    let mut deleted = edited(
        &tracked(&format!("[defaults]\nkeep = 2\n{STRICT}")),
        "[defaults]\nkeep = 2\n",
    );
    let next = container(GUARDED, OWN_MARK);
    deleted.forget_destroyed(|_| true);
    assert!(is_refused_as_truncated(&next, &deleted));
    deleted.forget_destroyed(|_| false);
    let later = edited(&deleted, deleted.bytes());
    assert!(!is_refused_as_truncated(&next, &later) && later.restored().unwrap() == later.bytes());
}

#[test]
fn snapshots_and_the_chained_hookscript_are_protected() {
    let start = "[defaults]\nsnapshots = 'best-effort'\n[container.101]\nblocked = 'drop'\n";
    for (line, rest) in [
        ("keep = 25", ""),
        ("keep = 25", "keep = 2"),
        ("snapshots = 'required'", ""),
        ("chain = 'local:snippets/a.sh'", ""),
    ] {
        let whole = tracked(&format!("{start}{line}\n"));
        let running = started(&whole);
        let cut = edited(&whole, format!("{start}{rest}"));
        let later = edited(&cut, format!("{start}{rest}\n[container.102]\nkeep = 3\n"));
        assert!(
            is_refused_as_truncated(&running, &cut) && is_refused_as_truncated(&running, &later),
            "{line}"
        );
        let restored = edited(&cut, cut.restored().unwrap());
        assert_eq!(restored.parse(), whole.parse());
        let key = line.split(' ').next().unwrap();
        let confirmed = command(&cut, "101", |editor, _| {
            KeyChange::Delete(key.into()).apply(editor).unwrap()
        });
        assert!(
            !is_refused_as_truncated(&running, &edited(&confirmed, confirmed.bytes())),
            "{line}"
        );
    }
}

#[test]
fn an_emptied_file_without_restrictions_can_be_restored_until_it_is_written_again() {
    let whole = tracked("[container.101]\nallow = ['10.0.0.1']\n");
    let empty = edited(&edited(&whole, ""), "");
    assert!(!is_refused_as_truncated(&started(&whole), &empty));
    assert_eq!(Policy::parse(&empty.restored().unwrap()), whole.parse());
    assert_eq!(edited(&empty, "[defaults]\nkeep = 2\n").lost(), []);
    let allowed = command(&empty, "101", |editor, _| {
        editor.set_list("allow", &["10.0.0.2".into()]).unwrap()
    });
    assert!(
        !String::from_utf8(allowed.restored().unwrap())
            .unwrap()
            .contains("10.0.0.1")
    );
}
