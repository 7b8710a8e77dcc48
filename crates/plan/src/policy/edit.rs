//! Edits one section of the policy file, preserving all comments and the rest of the file.

use std::fmt::Display;

use toml_edit::{Array, DocumentMut, InlineTable, Item, Key, RawString, Table, TableLike, Value};

use agentguard_pve::id::Vmid;

use super::parse::decode;
use super::section_path::SectionPath;
use super::settings::Policy;
use crate::model::container_id::ContainerId;
use crate::model::event::refusal_reasons;

const BOM: &str = "\u{feff}";

/// A format-preserving editor for one section of the policy file.
pub struct Editor {
    document: DocumentMut,
    section_path: SectionPath,
    /// The container id to write into the section, so that a later container with the same VMID
    /// does not inherit the section.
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

/// Converts an entry to a TOML value: an integer if it is numeric, such as a port, and otherwise a
/// string.
fn value_of(entry: impl Display) -> Value {
    let text = entry.to_string();
    text.parse::<i64>()
        .map_or_else(|_| text.into(), Value::from)
}

/// Returns the table under `key`. A missing table is created, and is inline if its parent is.
fn get_or_create_table<'a>(
    parent: &'a mut Item,
    key: &str,
    new: Table,
) -> Result<&'a mut Item, String> {
    let new = if parent.is_value() {
        Item::Value(InlineTable::new().into())
    } else {
        Item::Table(new)
    };
    let parent = parent
        .as_table_like_mut()
        .ok_or(format!("the parent of `{key}` is not a section"))?;
    Ok(parent.entry(key).or_insert(new))
}

pub(super) fn text_of(value: &Value) -> String {
    match value.as_integer() {
        Some(number) => number.to_string(),
        None => value.as_str().unwrap_or_default().into(),
    }
}

/// Returns the table with the first header after `position`.
fn next_header(table: &mut Table, position: Option<isize>) -> Option<&mut Table> {
    if table.position() > position && !table.is_implicit() && !table.is_dotted() {
        return Some(table);
    }
    let inner = table
        .iter_mut()
        .filter_map(|(_, item)| next_header(item.as_table_mut()?, position));
    inner.min_by_key(|table| table.position())
}

impl Editor {
    pub fn open(bytes: &[u8], vmid: Vmid, owner: Option<ContainerId>) -> Result<Self, String> {
        Ok(Self {
            owner,
            ..Self::open_at(bytes, SectionPath::Container(vmid))?
        })
    }

    pub fn open_at(bytes: &[u8], place: SectionPath) -> Result<Self, String> {
        let text = decode(bytes).map_err(|finding| finding.message)?;
        let document = text
            .replace("\r\n", "\n")
            .parse()
            .map_err(|_| "it is not valid TOML")?;
        let bom = bytes.starts_with(BOM.as_bytes());
        Ok(Self {
            document,
            section_path: place,
            owner: None,
            bom,
            crlf: text.contains("\r\n"),
        })
    }

    /// Selects the section that subsequent edits apply to.
    pub(super) fn move_to(&mut self, place: SectionPath) {
        self.section_path = place;
    }

    fn item(&mut self) -> Option<&mut Item> {
        let path = self.section_path.path();
        path.iter()
            .try_fold(self.document.as_item_mut(), |item, key| {
                item.as_table_like_mut()?.get_mut(key)
            })
    }

    fn existing(&mut self) -> Option<&mut dyn TableLike> {
        self.item()?.as_table_like_mut()
    }

    fn section(&mut self) -> Result<&mut dyn TableLike, String> {
        let path = self.section_path.path();
        let mut new_table = Table::new();
        let is_inline = path
            .first()
            .and_then(|key| self.document.get(key))
            .is_some_and(Item::is_value);
        if self.existing().is_none() && !is_inline {
            // Append the new section after any trailing comments, which belong to the text above
            // them.
            let comments = raw(Some(self.document.trailing())).trim_end().to_owned();
            let gap = match (comments.is_empty(), self.document.is_empty()) {
                (true, true) => "",
                (true, false) => "\n",
                (false, _) => "\n\n",
            };
            new_table.decor_mut().set_prefix(comments + gap);
            new_table.set_position(Some(isize::MAX));
            self.document.set_trailing("");
        }
        if let Some((last, parents)) = path.split_last() {
            let mut item = self.document.as_item_mut();
            for key in parents {
                let mut parent = Table::new();
                parent.set_implicit(true);
                item = get_or_create_table(item, key, parent)?;
            }
            get_or_create_table(item, last, new_table)?;
        }
        self.write_owner();
        self.existing().ok_or("the key is not a section".into())
    }

    /// Assigns the section to this container, even if it was written for another.
    pub fn adopt(&mut self, owner: ContainerId) {
        self.owner = Some(owner);
    }

    /// Writes the owner's `id` into the section. It replaces `hostname` and takes over its
    /// comments.
    fn write_owner(&mut self) {
        let Some(owner) = self.owner.map(|owner| owner.to_string()) else {
            return;
        };
        let Some(section) = self.existing() else {
            return;
        };
        if section.get("id").and_then(Item::as_str) == Some(&owner) {
            return;
        }
        let old = if section.contains_key("id") {
            "id"
        } else {
            "hostname"
        };
        let above = section
            .key(old)
            .map(|key| key.leaf_decor().clone())
            .unwrap_or_default();
        let mut value = Value::from(owner);
        if let Some(Item::Value(old)) = section.remove(old) {
            value.decor_mut().clone_from(old.decor());
        }
        section
            .entry_format(&Key::new("id").with_leaf_decor(above))
            .or_insert(Item::Value(value));
    }

    /// Removes the container's section, including the comments in it. Comments above its header are
    /// kept.
    pub fn remove_section(&mut self) {
        let &SectionPath::Container(vmid) = &self.section_path else {
            return;
        };
        let containers = self
            .document
            .get_mut("container")
            .and_then(Item::as_table_like_mut);
        let Some(Item::Table(section)) =
            containers.and_then(|containers| containers.remove(&vmid.to_string()))
        else {
            return;
        };
        let above = raw(section.decor().prefix());
        if above.contains('#') {
            self.document
                .set_trailing(above + &raw(Some(self.document.trailing())));
        }
    }

    /// Copies the keys of another container's section, except `id` and `hostname`, into this
    /// section.
    pub fn copy_section(&mut self, source: Vmid) -> Result<(), String> {
        let containers = self.document.get("container");
        let source_section =
            containers.and_then(|containers| containers.get(source.to_string())?.as_table_like());
        let source_section =
            source_section.ok_or(format!("there is no section [container.{source}]"))?;
        let settings = source_section
            .iter()
            .filter(|(key, _)| !["id", "hostname"].contains(key));
        let settings: Vec<_> = settings
            .map(|(key, item)| (key.to_owned(), item.clone()))
            .collect();
        for (key, item) in settings {
            self.section()?.insert(&key, item);
        }
        Ok(())
    }

    pub fn has(&mut self, key: &str) -> bool {
        self.existing()
            .is_some_and(|section| section.contains_key(key))
    }

    /// Sets a value, keeping the comments above the key and beside the old value.
    fn put(&mut self, key: &str, mut value: Value) -> Result<(), String> {
        let section = self.section()?;
        match section.get_mut(key) {
            Some(Item::Value(old)) => {
                value.decor_mut().clone_from(old.decor());
                *old = value;
            }
            _ => drop(section.insert(key, Item::Value(value))),
        }
        Ok(())
    }

    pub fn set(&mut self, key: &str, text: &str) -> Result<(), String> {
        self.put(
            key,
            if key == "keep" {
                value_of(text)
            } else {
                text.into()
            },
        )
    }

    /// Returns the entries of a list in this section, as written. Returns `None` if the key is
    /// missing or is not a list.
    pub fn entries(&mut self, key: &str) -> Option<Vec<String>> {
        Some(
            self.existing()?
                .get(key)?
                .as_array()?
                .iter()
                .map(text_of)
                .collect(),
        )
    }

    /// Replaces a list. An entry that keeps its position in the order also keeps its inline
    /// comment.
    pub fn set_list(&mut self, key: &str, entries: &[String]) -> Result<(), String> {
        if self.entries(key).is_none() {
            self.put(key, Array::new().into())?;
        }
        self.remove(key, |old| !entries.iter().any(|entry| entry == old));
        let old = self.entries(key).unwrap_or_default();
        let kept = entries
            .iter()
            .zip(&old)
            .take_while(|(new, old)| new == old)
            .count();
        self.remove(key, |old| {
            !entries.iter().take(kept).any(|entry| entry == old)
        });
        entries
            .iter()
            .skip(kept)
            .try_for_each(|entry| self.push(key, entry))
    }

    /// Removes a key, leaving its comments in place.
    pub fn unset(&mut self, key: &str) {
        self.remove(key, |_| true);
        let Some(section) = self.existing() else {
            return;
        };
        let keys = section
            .iter()
            .filter(|(_, item)| item.is_value())
            .map(|(name, _)| name.to_owned());
        let next = keys.skip_while(|name| name != key).nth(1);
        let above = raw(section.key(key).and_then(|key| key.leaf_decor().prefix()));
        let Some(Item::Value(removed)) = section.remove(key) else {
            return;
        };
        let inside = raw(removed.as_array().map(Array::trailing));
        let beside = raw(removed.decor().suffix());
        let lines = above
            .lines()
            .chain(inside.lines())
            .chain([&*beside])
            .map(str::trim);
        let comments: String = lines
            .filter(|line| !line.is_empty())
            .map(|line| format!("{line}\n"))
            .collect();
        if !comments.is_empty() {
            self.keep_comments(comments, next.as_deref());
        }
    }

    /// Inserts the comments above the key `next`, or at the end of the section if there is no such
    /// key.
    fn keep_comments(&mut self, comments: String, next: Option<&str>) {
        let mut table = self.item().and_then(Item::as_table_mut);
        let position = table.as_ref().and_then(|table| table.position());
        if let Some(mut key) = next.and_then(|next| table.as_mut()?.key_mut(next)) {
            let above = raw(key.leaf_decor().prefix());
            key.leaf_decor_mut().set_prefix(comments + &above);
        } else if let Some(header) =
            next_header(self.document.as_table_mut(), position.max(Some(0)))
        {
            let above = raw(header.decor().prefix());
            header.decor_mut().set_prefix(comments + &above);
        } else {
            self.document
                .set_trailing(comments + &raw(Some(self.document.trailing())));
        }
    }

    /// Fails if the current value of `key` is invalid. Errors in other keys are ignored.
    pub fn check(&self, key: &str) -> Result<(), String> {
        let mut errors = Policy::parse(self.document.to_string().as_bytes())
            .errors_at(&self.section_path)
            .to_vec();
        errors.retain(|error| error.key.as_deref() == Some(key));
        if errors.is_empty() {
            Ok(())
        } else {
            Err(refusal_reasons(&errors))
        }
    }

    /// Creates the list with these entries, unless the section already has it.
    pub fn init_list(&mut self, key: &str, entries: &[impl Display]) -> Result<(), String> {
        self.section()?.entry(key).or_insert(toml_edit::value(
            entries.iter().map(value_of).collect::<Array>(),
        ));
        Ok(())
    }

    /// Appends an entry to a list, following the list's existing layout.
    pub fn push(&mut self, key: &str, entry: impl Display) -> Result<(), String> {
        let item = self
            .section()?
            .entry(key)
            .or_insert(toml_edit::value(Array::new()));
        let array = item
            .as_array_mut()
            .ok_or(format!("`{key}` is not a list"))?;
        // The text before the closing bracket: the last entry's comment and the line break.
        let mut tail = raw(Some(array.trailing()));
        let mut indent = "    ".to_owned();
        if let Some(last) = array.iter_mut().last() {
            tail = raw(last.decor().suffix()) + &tail;
            last.decor_mut().set_suffix("");
            indent = raw(last.decor().prefix())
                .rsplit_once('\n')
                .map_or(indent, |(_, last_indent)| last_indent.into());
        }
        let (prefix, trailing) = match tail.rsplit_once('\n') {
            Some((comment, rest)) => (format!("{comment}\n{indent}"), format!("\n{rest}")),
            None => (if array.is_empty() { "" } else { " " }.into(), tail),
        };
        array.push_formatted(value_of(entry).decorated(prefix, ""));
        array.set_trailing(trailing);
        Ok(())
    }

    /// Removes the entries that match `unwanted` from a list in this section, keeping their
    /// comments.
    pub fn remove(&mut self, key: &str, unwanted: impl Fn(&str) -> bool) {
        let Some(array) = self
            .existing()
            .and_then(|section| section.get_mut(key)?.as_array_mut())
        else {
            return;
        };
        while let Some(at) = { array.iter().position(|value| unwanted(&text_of(value))) } {
            let removed = array.remove(at);
            let before = raw(removed.decor().prefix()) + &raw(removed.decor().suffix());
            let merged = |after: String| match (before.contains('#'), after.contains('\n')) {
                (true, true) if after.trim_start_matches([' ', '\t']).starts_with('\n') => {
                    before.trim_end().to_owned() + &after
                }
                (true, true) => before.clone() + after.trim_start(),
                // Put the comment on its own line, or it would appear to describe the previous
                // entry.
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

    /// Returns the edited file, with its original byte order mark and line endings.
    pub fn finish(mut self) -> Vec<u8> {
        self.write_owner();
        let text = self.document.to_string();
        let text = if self.crlf {
            text.replace('\n', "\r\n")
        } else {
            text
        };
        [if self.bom { BOM } else { "" }, &text]
            .concat()
            .into_bytes()
    }
}

#[cfg(test)]
mod tests;
