use crate::policy::{AccessEntry, Editor, EffectivePolicy, Policy};
use crate::testing::samples::{id, vmid};
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config as Runs, RngSeed};

fn opening(text: &str) -> AccessEntry {
    match text.strip_prefix("in ") {
        Some(port) => AccessEntry::Inbound(port.parse().unwrap()),
        None => text.parse().unwrap(),
    }
}

fn effective(file: &str) -> EffectivePolicy {
    let policy = Policy::parse(file.as_bytes());
    assert_eq!(policy.errors(vmid()), [], "{file}");
    policy.effective(vmid())
}

fn edited(
    file: &str,
    edit: impl FnOnce(&mut Editor, &EffectivePolicy) -> Result<(), String>,
) -> String {
    let mut editor = Editor::open(file.as_bytes(), vmid(), Some(id(1))).unwrap();
    edit(&mut editor, &effective(file)).unwrap();
    String::from_utf8(editor.finish()).unwrap()
}

fn allow(file: &str, entry: &str) -> String {
    edited(file, |editor, policy| opening(entry).add(editor, policy))
}

fn revoke(file: &str, entry: &str) -> String {
    edited(file, |editor, policy| opening(entry).remove(editor, policy))
}

const OWN: &str = "[container.101]\nid = \"101-000000000001\"\n";

#[test]
fn a_new_section_goes_last_and_names_its_container() {
    let new = format!("{OWN}allow = [\"10.0.0.1\"]\n");
    assert_eq!(allow("", "10.0.0.1"), new);
    let old = "[container.102]\nkeep = 2\n\n[defaults]\nkeep = 3\n# inbound = []\n";
    assert_eq!(allow(old, "10.0.0.1"), format!("{old}\n{new}"));
}

#[test]
fn a_comment_stays_beside_its_entry() {
    let file = |entries: &str| format!("{OWN}allow = [\n{entries}]\n");
    let nas = "  \"10.0.0.1\", # nas\n";
    let printer = "  \"10.0.0.2\", # printer\n";
    let old = file(&format!("{nas}{printer}"));
    assert_eq!(
        allow(&old, "10.0.0.3"),
        file(&format!("{nas}{printer}  \"10.0.0.3\",\n"))
    );
    assert_eq!(
        revoke(&old, "10.0.0.1"),
        file(&format!("  # nas\n{printer}"))
    );
    assert_eq!(
        revoke(&old, "10.0.0.2"),
        file(&format!("{nas}  # printer\n"))
    );
    let bare = "  \"10.0.0.9\",\n";
    assert_eq!(
        revoke(&file(&format!("{bare}{nas}")), "10.0.0.1"),
        file(&format!("{bare}  # nas\n"))
    );
}

#[test]
fn a_byte_order_mark_and_dos_line_endings_stay() {
    let dos = |text: &str| format!("\u{feff}{}", text.replace('\n', "\r\n"));
    assert_eq!(allow(&dos(OWN), "10.0.0.1"), dos(&allow(OWN, "10.0.0.1")));
}

#[test]
fn an_inbound_list_starts_as_the_default_that_it_replaces() {
    assert_eq!(
        allow(OWN, "in 3000"),
        format!("{OWN}inbound = [22, 3000]\n")
    );
    assert_eq!(
        effective(&revoke("[defaults]\ninbound = [22, 80]\n", "in 22")).inbound,
        ["80".parse().unwrap()]
    );
}

#[test]
fn a_wide_entry_covers_narrower_ones() {
    let wide = allow("", "10.0.0.0/24");
    assert_eq!(allow(&wide, "10.0.0.1:80"), wide);
    let still = opening("10.0.0.1:80").overlapping_entry(&effective(&revoke(&wide, "10.0.0.1:80")));
    assert_eq!(still, Some(opening("10.0.0.0/24")));
    assert_eq!(effective(&revoke(&wide, "10.0.0.0/8")).allow, []);
}

#[test]
fn a_removed_key_leaves_its_comments() {
    let old = format!("{OWN}# backups\nchain = \"local:snippets/mine.sh\" # since May\n");
    let new = edited(&old, |editor, _| {
        editor.unset("chain");
        Ok(())
    });
    assert_eq!(new, format!("{OWN}# backups\n# since May\n"));
}

#[test]
fn the_id_takes_the_place_of_the_hostname() {
    let old =
        "[container.101]\n# the agent\nhostname = 'claude' # since May\nallow = ['10.0.0.1']\n";
    let new = "[container.101]\nallow = []\n# the agent\nid = \"101-000000000001\" # since May\n";
    assert_eq!(revoke(old, "10.0.0.1"), new);
}

#[test]
fn a_section_is_copied_without_its_owner_and_removed_whole() {
    let source = "[container.100]\nid = '100-000000000002'\nkeep = 2\n";
    let copied = edited(source, |editor, _| {
        editor.copy_section("100".parse().unwrap())
    });
    assert_eq!(copied, format!("{source}\n{OWN}keep = 2\n"));
    let removed = edited(&copied, |editor, _| {
        editor.remove_section();
        Ok(())
    });
    assert_eq!(removed, source);
}

/// Sample policies in each of TOML's syntaxes for tables and arrays.
const FILES: &[&str] = &[
    "# top\n[container.101] # head\n# above\nallow = ['10.0.0.1', '10.0.0.2'] # beside\n# below\n[container.102]\nkeep = 2",
    "[container.101]\nallow = [ # open\n  # first\n  '10.0.0.1', # one\n  '10.0.0.2' # two\n  # last\n]\n[container.102]\nkeep = 2",
    "[container.101]\nallow = [\n'10.0.0.1' # one\n, '10.0.0.2' # two\n,\n]\n[container.102]\nkeep = 2",
    "[container] # all\n101 = { allow = ['10.0.0.1', '10.0.0.2'] } # inline\n102 = { keep = 2 }",
    "container.101.allow = ['10.0.0.1', '10.0.0.2'] # dotted\ncontainer.102.keep = 2 # other",
    "container = { 102 = { keep = 2 } } # inline",
    "container.102.keep = 2 # dotted\n[defaults] # last\n# end",
    "[container] # all\n102.keep = 2 # dotted",
];
const ENTRIES: &[&str] = &[
    "10.0.0.1",
    "10.0.0.2",
    "10.0.0.3:80/tcp",
    "in 22",
    "in 3000",
    "in 53/udp from 10.0.0.0/8",
];

proptest! {
    #![proptest_config(Runs { rng_seed: RngSeed::Fixed(101), failure_persistence: None, ..Runs::with_cases(500) })]

    #[test]
    fn any_edits_take_effect_and_lose_nothing(
        old in select(FILES),
        edits in prop::collection::vec((any::<bool>(), select(ENTRIES)), 1..10),
    ) {
        let is_open = |file: &str, entry: &str| opening(entry).overlapping_entry(&effective(file)).is_some();
        let mut file = old.to_owned();
        for (opens, entry) in edits {
            let new = if opens { allow(&file, entry) } else { revoke(&file, entry) };
            for other in ENTRIES {
                let expected = if *other == entry { opens } else { is_open(&file, other) };
                prop_assert_eq!(is_open(&new, other), expected, "{} in {}", other, new);
            }
            file = new;
        }
        let comments = |file: &str| file.lines().filter_map(|line| Some(line.split_once('#')?.1.to_owned())).collect::<Vec<_>>();
        prop_assert_eq!(comments(&file), comments(old), "{}", file);
        prop_assert_eq!(Policy::parse(file.as_bytes()).effective("102".parse().unwrap()).keep, 2);
    }
}
