//! Changes one container's section of the policy file, and keeps every comment and all the rest.

use std::fmt::Display;

use toml_edit::{Array, DocumentMut, InlineTable, Item, RawString, Table, TableLike, Value};

use super::parse::decode;
use crate::pve::id::Vmid;

const BOM: &str = "\u{feff}";

pub struct Editor {
    document: DocumentMut,
    id: String,
    /// Written into a section that lacks it, so that a later owner of the VMID does not inherit the section.
    hostname: Option<String>,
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
    pub fn open(bytes: &[u8], vmid: Vmid, hostname: Option<&str>) -> Result<Self, String> {
        let text = decode(bytes).map_err(|finding| finding.message)?;
        let document = text.replace("\r\n", "\n").parse().map_err(|_| "it is not valid TOML")?;
        let (bom, crlf) = (bytes.starts_with(BOM.as_bytes()), text.contains("\r\n"));
        Ok(Self { document, id: vmid.to_string(), hostname: hostname.map(String::from), bom, crlf })
    }

    fn existing(&mut self) -> Option<&mut dyn TableLike> {
        let containers = self.document.as_table_mut().get_mut("container")?.as_table_like_mut()?;
        containers.get_mut(&self.id)?.as_table_like_mut()
    }

    fn section(&mut self) -> Result<&mut dyn TableLike, String> {
        let (mut containers, mut own) = (Table::new(), Table::new());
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
        let section = descend(containers, &self.id, own)?.as_table_like_mut().ok_or("it is not a section")?;
        if let Some(hostname) = &self.hostname {
            section.entry("hostname").or_insert(toml_edit::value(hostname));
        }
        Ok(section)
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
            .or_insert(toml_edit::value(Array::from_iter(entries.iter().map(value_of))));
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

    pub fn finish(self) -> Vec<u8> {
        let text = self.document.to_string();
        let text = if self.crlf { text.replace('\n', "\r\n") } else { text };
        [if self.bom { BOM } else { "" }, &text].concat().into_bytes()
    }
}
