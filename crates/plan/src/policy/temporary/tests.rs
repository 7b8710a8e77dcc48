//! Tests of temporary entries, from the policy file to the plan.

use super::*;
use crate::judge::approve;
use crate::model::finding::Id;
use crate::model::net::{Protocol, Service};
use crate::model::plan::NetworkPlan;
use crate::policy::{PolicyHistory, TrackedPolicy};
use crate::testing::facts::{node, running};
use crate::testing::samples::{STATIC, home, plan, plan_in, vmid, with_guard};

const TIME: &str = "2026-03-01T14:30:00Z";
const UNTIL: i64 = 1_772_375_400;

fn section(entries: &[&str]) -> String {
    let entries: Vec<_> = entries
        .iter()
        .map(|it| format!("{it} until {TIME}"))
        .collect();
    format!("[container.101]\negress = 'allowlist'\ntemporary = {entries:?}\n")
}

fn edited(
    file: &str,
    edit: impl Fn(&mut Editor, &EffectivePolicy) -> Result<(), String>,
) -> String {
    let mut editor = Editor::open(file.as_bytes(), vmid(), None).unwrap();
    edit(
        &mut editor,
        &Policy::parse(file.as_bytes()).effective(vmid()),
    )
    .unwrap();
    String::from_utf8(editor.finish()).unwrap()
}

fn allowed_until(file: &str, entry: &str, until: i64) -> String {
    let entry = TemporaryEntry {
        entry: entry.parse().unwrap(),
        until,
    };
    edited(file, |editor, policy| entry.add(editor, policy, UNTIL - 60))
}

#[test]
fn an_entry_may_be_typed_in_any_case_spacing_and_time_zone() {
    for text in [
        "inbound 3000 from 10.0.0.0/8 until 2026-03-01T14:30:00Z",
        " Inbound  3000/tcp FROM 10.0.0.0/8\u{a0}UNTIL 2026-03-01 15:30:00+01:00 ",
    ] {
        assert_eq!(
            text.parse::<TemporaryEntry>().unwrap().to_string(),
            format!("inbound 3000 from 10.0.0.0/8 until {TIME}")
        );
    }
}

#[test]
fn an_error_names_its_cause() {
    let with = |entry: &str| format!("[container.101]\ntemporary = ['{entry}']");
    for (file, cause) in [
        (with("a.example"), "not of the form"),
        (with("a.example until 2026-03-01T14:30:00"), "time zone"),
        (with("a.example until 9999-03-01T14:30:00Z"), "not a date"),
        (section(&["3000 from 10.0.0.1"]), "starts with `inbound`"),
        (section(&["@nothing"]), "no preset"),
        (section(&["a.example"; 65]), "64 entries at most"),
        ("[defaults]\ntemporary = []".into(), "[container.VMID]"),
    ] {
        let errors = Policy::parse(file.as_bytes()).errors(vmid());
        assert!(errors[0].message.contains(cause), "{errors:?}");
    }
    assert_eq!(parse_lifetime("30 days"), Ok(MAX_LIFETIME));
    assert!(parse_lifetime("31d").unwrap_err().contains("30d"));
    assert!(parse_lifetime("0s").is_err());
}

#[test]
fn a_plan_allows_an_entry_only_before_its_deadline() {
    let plan = plan(STATIC, &section(&["10.0.0.1:80", "@github", "inbound 80"]));
    let allows = |plan: &NetworkPlan| {
        let (peer, web) = ([10, 0, 0, 1].into(), Service::Port(Protocol::Tcp, 80));
        [
            plan.decide(peer, web, &[]).is_allowed(),
            plan.allows_name(&"github.com".parse().unwrap()),
            plan.decide_inbound(peer, web).is_some(),
        ]
    };
    assert_eq!(allows(&plan.at(UNTIL - 1)), [true; 3]);
    assert_eq!(allows(&plan.at(UNTIL)), [false; 3]);
    assert_eq!(allows(&plan), [false; 3]);

    let stored = serde_json::to_string(&plan).unwrap();
    assert_eq!(serde_json::from_str::<NetworkPlan>(&stored).unwrap(), plan);
}

#[test]
fn the_findings_take_temporary_entries_into_account() {
    let reports = |entry: &str, id| {
        plan_in(&home(), STATIC, &section(&[entry]))
            .1
            .iter()
            .any(|it| it.id == id)
    };
    let node = home().node_addresses().next().unwrap();
    for (port, is_login) in [(22, true), (8006, true), (80, false)] {
        assert_eq!(reports(&format!("{node}:{port}"), Id::DoorToNode), is_login);
    }
    assert!(reports("inbound 80", Id::NoDomains));
    assert!(!reports("a.example", Id::NoDomains));
}

#[test]
fn removing_an_expired_entry_does_not_outdate_the_plan() {
    let [with, without] = [&["10.0.0.1"][..], &[]].map(|it| plan(STATIC, &section(it)));
    assert!(with.differs_at(&without, UNTIL - 1));
    assert!(!with.differs_at(&without, UNTIL));
}

#[test]
fn proxmox_accepts_a_temporary_entry_like_a_permanent_one() {
    let permanent = section(&[]) + "allow = ['10.0.0.1:80']\ninbound = [22, 80]";
    assert_eq!(
        with_guard(
            None,
            &plan(STATIC, &section(&["10.0.0.1:80", "inbound 80"]))
        ),
        with_guard(None, &plan(STATIC, &permanent))
    );
}

#[test]
fn a_new_deadline_replaces_the_old_one_but_never_a_permanent_entry() {
    let old = section(&["a.example"]);
    for (until, time) in [(UNTIL + 60, "14:31"), (UNTIL - 30, "14:29:30")] {
        let new = allowed_until(&old, "a.example", until);
        assert!(new.contains(time) && !new.contains(TIME), "{new}");
    }
    let permanent = "[defaults]\ndomains = ['@github']\nallow = ['10.0.0.0/8']\n";
    for entry in ["github.com", "@github", "10.0.0.1:80"] {
        assert_eq!(allowed_until(permanent, entry, UNTIL), permanent);
    }
}

#[test]
fn a_permanent_entry_replaces_the_temporary_ones_that_it_covers() {
    let wide: AccessEntry = "10.0.0.1".parse().unwrap();
    let new = edited(&section(&["10.0.0.1:80", "10.0.0.2"]), |editor, policy| {
        wide.add(editor, policy)
    });
    assert_eq!(new, section(&["10.0.0.2"]) + "allow = [\"10.0.0.1\"]\n");
}

#[test]
fn an_entry_can_be_revoked_while_the_policy_is_broken() {
    let container = running(&section(&["10.0.0.1:80", "a.example"]));
    let revoked = ["10.0.0.1", "a.example"].map(|text| text.parse().unwrap());
    let remaining = |revoked| {
        let (_, approved) = approve::change(&node("["), &container, revoked);
        approved.network().temporary.len()
    };
    assert_eq!([remaining(&[]), remaining(&revoked)], [2, 0]);
}

#[test]
fn expired_entries_are_removed_without_counting_as_a_truncation() {
    let later = "[container.102]\ntemporary = ['b.example until 2026-03-01T14:30:01Z'] # mine\n";
    let file = format!("{later}{}", section(&["a.example", "inbound 80"]));
    assert_eq!(Policy::parse(file.as_bytes()).first_deadline(), Some(UNTIL));
    assert_eq!(
        without_expired(file.as_bytes(), UNTIL - 1).unwrap(),
        file.as_bytes()
    );

    let before = TrackedPolicy::new(Some(file.into()), &PolicyHistory::default());
    let after = before
        .edit(|file| without_expired(file.unwrap(), UNTIL).map(Some))
        .unwrap();
    let expected = format!("{later}[container.101]\negress = 'allowlist'\n");
    assert_eq!(after.bytes(), expected.as_bytes());
    for history in [&before.history, &after.history] {
        assert_eq!(TrackedPolicy::new(after.file.clone(), history).lost(), []);
    }
}
