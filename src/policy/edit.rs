//! Changes one container's section of the policy file, and keeps every comment and all the rest.

use std::fmt::Display;

use toml_edit::{Array, DocumentMut, InlineTable, Item, Key, RawString, Table, TableLike, Value};

use super::parse::decode;
use crate::model::container_id::ContainerId;
use crate::pve::id::Vmid;

const BOM: &str = "\u{feff}";

pub struct Editor {
    document: DocumentMut,
    vmid: String,
    /// Written into the section, so that a later container with this VMID does not inherit it.
    owner: Option<ContainerId>,
    bom: bool,
    crlf: bool,
}

fn raw(text: Option<&RawString>) -> String {
    text.and_then(RawString::as_str).unwrap_or_default().into()
}

fn starts_with_comment(text: &str) -> bool {
    text.trim_start_matches([' ', '\t']).starts_with('#')
}

/// A port is a number, and anything else is text.
fn value_of(entry: impl Display) -> Value {
    let text = entry.to_string();
    text.parse::<i64>().map_or_else(|_| text.into(), Value::from)
}

/// The table under `key`, made in its parent's style if there is none.
fn descend<'a>(parent: &'a mut Item, key: &str, new: Table) -> Result<&'a mut Item, String> {
    let new = if parent.is_value() { Item::Value(InlineTable::new().into()) } else { Item::Table(new) };
    let parent = parent.as_table_like_mut().ok_or(format!("what holds `{key}` is not a section"))?;
    Ok(parent.entry(key).or_insert(new))
}

impl Editor {
    pub fn open(bytes: &[u8], vmid: Vmid, owner: Option<ContainerId>) -> Result<Self, String> {
        let text = decode(bytes).map_err(|finding| finding.message)?;
        let document = text.replace("\r\n", "\n").parse().map_err(|_| "it is not valid TOML")?;
        let bom = bytes.starts_with(BOM.as_bytes());
        Ok(Self { document, vmid: vmid.to_string(), owner, bom, crlf: text.contains("\r\n") })
    }

    fn existing(&mut self) -> Option<&mut dyn TableLike> {
        let containers = self.document.as_table_mut().get_mut("container")?.as_table_like_mut()?;
        containers.get_mut(&self.vmid)?.as_table_like_mut()
    }

    fn section(&mut self) -> Result<&mut dyn TableLike, String> {
        let mut containers = Table::new();
        let mut own = Table::new();
        containers.set_implicit(true);
        if self.existing().is_none() && !self.document.get("container").is_some_and(Item::is_value) {
            // At the end, and after the comments there, which belong to what is above them.
            let comments = raw(Some(self.document.trailing())).trim_end().to_owned();
            let gap = match (comments.is_empty(), self.document.is_empty()) {
                (true, true) => "",
                (true, false) => "\n",
                (false, _) => "\n\n",
            };
            own.decor_mut().set_prefix(comments + gap);
            own.set_position(Some(isize::MAX));
            self.document.set_trailing("");
        }
        let containers = descend(self.document.as_item_mut(), "container", containers)?;
        descend(containers, &self.vmid, own)?;
        self.write_owner();
        self.existing().ok_or("it is not a section".into())
    }

    /// Makes the section this container's, whoever it was written for.
    pub fn adopt(&mut self, owner: ContainerId) {
        self.owner = Some(owner);
    }

    /// `id` takes the place of `hostname`, and gets its comments.
    fn write_owner(&mut self) {
        let Some(owner) = self.owner.map(|owner| owner.to_string()) else { return };
        let Some(section) = self.existing() else { return };
        if section.get("id").and_then(Item::as_str) == Some(&owner) {
            return;
        }
        let old = if section.contains_key("id") { "id" } else { "hostname" };
        let above = section.key(old).map(|key| key.leaf_decor().clone()).unwrap_or_default();
        let mut value = Value::from(owner);
        if let Some(Item::Value(old)) = section.remove(old) {
            value.decor_mut().clone_from(old.decor());
        }
        section.entry_format(&Key::new("id").with_leaf_decor(above)).or_insert(Item::Value(value));
    }

    /// Removes the container's whole section, with the comments in it. Those above its header stay.
    pub fn remove_section(&mut self) {
        let containers = self.document.get_mut("container").and_then(Item::as_table_like_mut);
        let Some(Item::Table(section)) = containers.and_then(|containers| containers.remove(&self.vmid))
        else {
            return;
        };
        let above = raw(section.decor().prefix());
        if above.contains('#') {
            self.document.set_trailing(above + &raw(Some(self.document.trailing())));
        }
    }

    /// Gives the container the keys of another's section.
    pub fn copy_section(&mut self, source: Vmid) -> Result<(), String> {
        let containers = self.document.get("container");
        let theirs = containers.and_then(|containers| containers.get(source.to_string())?.as_table_like());
        let theirs = theirs.ok_or(format!("there is no section [container.{source}]"))?;
        let settings = theirs.iter().filter(|(key, _)| !["id", "hostname"].contains(key));
        let settings: Vec<_> = settings.map(|(key, item)| (key.to_owned(), item.clone())).collect();
        for (key, item) in settings {
            self.section()?.insert(&key, item);
        }
        Ok(())
    }

    pub fn set(&mut self, key: &str, text: &str) -> Result<(), String> {
        self.section()?.insert(key, toml_edit::value(text));
        Ok(())
    }

    pub fn unset(&mut self, key: &str) {
        let Some(section) = self.existing() else { return };
        let above = raw(section.key(key).and_then(|key| key.leaf_decor().prefix()));
        let beside =
            raw(section.remove(key).as_ref().and_then(Item::as_value).and_then(|v| v.decor().suffix()));
        let comments = above.lines().chain([beside.trim()]).filter(|line| !line.trim().is_empty());
        let comments: String = comments.map(|line| format!("{line}\n")).collect();
        self.document.set_trailing(raw(Some(self.document.trailing())) + &comments);
    }

    /// Gives the container a list of its own with these entries, unless it has one.
    pub fn seed(&mut self, key: &str, entries: &[impl Display]) -> Result<(), String> {
        self.section()?
            .entry(key)
            .or_insert(toml_edit::value(entries.iter().map(value_of).collect::<Array>()));
        Ok(())
    }

    pub fn push(&mut self, key: &str, entry: impl Display) -> Result<(), String> {
        let item = self.section()?.entry(key).or_insert(toml_edit::value(Array::new()));
        let array = item.as_array_mut().ok_or(format!("`{key}` is not a list"))?;
        // What stands before the closing bracket: the last entry's comment, and the line break.
        let mut tail = raw(Some(array.trailing()));
        let mut indent = "    ".to_owned();
        if let Some(last) = array.iter_mut().last() {
            tail = raw(last.decor().suffix()) + &tail;
            last.decor_mut().set_suffix("");
            indent = raw(last.decor().prefix()).rsplit_once('\n').map_or(indent, |(_, own)| own.into());
        }
        let (prefix, trailing) = match tail.rsplit_once('\n') {
            Some((comment, rest)) => (format!("{comment}\n{indent}"), format!("\n{rest}")),
            None => (if array.is_empty() { "" } else { " " }.into(), tail),
        };
        array.push_formatted(value_of(entry).decorated(prefix, ""));
        array.set_trailing(trailing);
        Ok(())
    }

    /// Takes the entries for which `unwanted` holds out of the container's own list. Their comments stay.
    pub fn remove(&mut self, key: &str, unwanted: impl Fn(&str) -> bool) {
        let Some(array) = self.existing().and_then(|section| section.get_mut(key)?.as_array_mut()) else {
            return;
        };
        let text = |value: &Value| match value.as_integer() {
            Some(number) => number.to_string(),
            None => value.as_str().unwrap_or_default().into(),
        };
        while let Some(at) = { array.iter().position(|value| unwanted(&text(value))) } {
            let gone = array.remove(at);
            let before = raw(gone.decor().prefix()) + &raw(gone.decor().suffix());
            let merged = |after: String| match (before.contains('#'), after.contains('\n')) {
                (true, true) if after.trim_start_matches([' ', '\t']).starts_with('\n') => {
                    before.trim_end().to_owned() + &after
                }
                (true, true) => before.clone() + after.trim_start(),
                // On a line of its own, or it would seem to describe the entry above.
                (false, true) if before.contains('\n') && starts_with_comment(&after) => {
                    before.clone() + after.trim_start()
                }
                (false, true) => after,
                (_, false) => before.clone(),
            };
            let tail = raw(Some(array.trailing()));
            match array.get_mut(at) {
                Some(next) => {
                    let prefix = merged(raw(next.decor().prefix()));
                    next.decor_mut().set_prefix(prefix);
                }
                None if before.contains('#') || starts_with_comment(&tail) => {
                    array.set_trailing(merged(tail))
                }
                None => {}
            }
        }
    }

    pub fn finish(mut self) -> Vec<u8> {
        self.write_owner();
        let text = self.document.to_string();
        let text = if self.crlf { text.replace('\n', "\r\n") } else { text };
        [if self.bom { BOM } else { "" }, &text].concat().into_bytes()
    }
}

#[cfg(test)]
mod tests {
    use crate::policy::{Editor, Effective, Opening, Policy};
    use crate::tests::samples::{id, vmid};
    use proptest::prelude::*;
    use proptest::sample::select;
    use proptest::test_runner::{Config as Runs, RngSeed};

    fn opening(text: &str) -> Opening {
        match text.strip_prefix("in ") {
            Some(port) => Opening::Inbound(port.parse().unwrap()),
            None => text.parse().unwrap(),
        }
    }

    fn effective(file: &str) -> Effective {
        let policy = Policy::parse(file.as_bytes());
        assert_eq!(policy.errors(vmid()), [], "{file}");
        policy.effective(vmid())
    }

    fn edited(file: &str, edit: impl FnOnce(&mut Editor, &Effective) -> Result<(), String>) -> String {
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
        assert_eq!(allow(&old, "10.0.0.3"), file(&format!("{nas}{printer}  \"10.0.0.3\",\n")));
        assert_eq!(revoke(&old, "10.0.0.1"), file(&format!("  # nas\n{printer}")));
        assert_eq!(revoke(&old, "10.0.0.2"), file(&format!("{nas}  # printer\n")));
        let bare = "  \"10.0.0.9\",\n";
        assert_eq!(revoke(&file(&format!("{bare}{nas}")), "10.0.0.1"), file(&format!("{bare}  # nas\n")));
    }

    #[test]
    fn a_byte_order_mark_and_dos_line_endings_stay() {
        let dos = |text: &str| format!("\u{feff}{}", text.replace('\n', "\r\n"));
        assert_eq!(allow(&dos(OWN), "10.0.0.1"), dos(&allow(OWN, "10.0.0.1")));
    }

    #[test]
    fn an_inbound_list_starts_as_the_default_that_it_replaces() {
        assert_eq!(allow(OWN, "in 3000"), format!("{OWN}inbound = [22, 3000]\n"));
        assert_eq!(
            effective(&revoke("[defaults]\ninbound = [22, 80]\n", "in 22")).inbound,
            ["80".parse().unwrap()]
        );
    }

    #[test]
    fn a_wide_entry_stands_for_the_narrower_ones() {
        let wide = allow("", "10.0.0.0/24");
        assert_eq!(allow(&wide, "10.0.0.1:80"), wide);
        let still = opening("10.0.0.1:80").left_open_by(&effective(&revoke(&wide, "10.0.0.1:80")));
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
        let old = "[container.101]\n# the agent\nhostname = 'claude' # since May\nallow = ['10.0.0.1']\n";
        let new = "[container.101]\nallow = []\n# the agent\nid = \"101-000000000001\" # since May\n";
        assert_eq!(revoke(old, "10.0.0.1"), new);
    }

    #[test]
    fn a_section_is_copied_without_its_owner_and_removed_whole() {
        let source = "[container.100]\nid = '100-000000000002'\nkeep = 2\n";
        let copied = edited(source, |editor, _| editor.copy_section("100".parse().unwrap()));
        assert_eq!(copied, format!("{source}\n{OWN}keep = 2\n"));
        let removed = edited(&copied, |editor, _| {
            editor.remove_section();
            Ok(())
        });
        assert_eq!(removed, source);
    }

    /// One policy in each of TOML's spellings.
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
    const ENTRIES: &[&str] =
        &["10.0.0.1", "10.0.0.2", "10.0.0.3:80/tcp", "in 22", "in 3000", "in 53/udp from 10.0.0.0/8"];

    proptest! {
        #![proptest_config(Runs { rng_seed: RngSeed::Fixed(101), failure_persistence: None, ..Runs::with_cases(500) })]

        #[test]
        fn any_edits_take_effect_and_lose_nothing(
            old in select(FILES),
            edits in prop::collection::vec((any::<bool>(), select(ENTRIES)), 1..10),
        ) {
            let is_open = |file: &str, entry: &str| opening(entry).left_open_by(&effective(file)).is_some();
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
}
