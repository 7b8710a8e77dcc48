//! Reads and writes the policy file as a flat list of settings, in file order.

use std::collections::{BTreeMap, BTreeSet};

use toml_edit::{Document, Item, TableLike};

use super::edit::{Editor, text_of};
use super::parse::{decode, invalid_keys};
use super::section_path::SectionPath;
use super::setting::{Setting, SettingValue};

struct OutlineEntry {
    offset: Option<usize>,
    place: SectionPath,
    key: String,
    /// The value, or `None` if the key or the value is invalid, since either may be a pasted
    /// credential.
    value: Option<SettingValue>,
}

/// The keys and sections of a policy file.
#[derive(Default)]
pub(super) struct Outline {
    entries: Vec<OutlineEntry>,
    /// The offset of each section's header.
    headers: BTreeMap<SectionPath, usize>,
    /// Whether the file ends directly after a value, without even a line break.
    pub ends_in_value: bool,
}

impl Outline {
    /// Parses the file. Returns `None` if it is not valid TOML.
    pub fn of(file: &[u8]) -> Option<Self> {
        let text = decode(file).ok()?;
        let document = Document::parse(text).ok()?;
        let mut outline = Self::default();
        outline.collect(
            document.as_table(),
            "",
            &invalid_keys(document.as_table()),
            text.len(),
        );
        outline.entries.sort_by_key(|entry| entry.offset);
        Some(outline)
    }

    fn collect(
        &mut self,
        table: &dyn TableLike,
        path: &str,
        invalid: &BTreeSet<(SectionPath, String)>,
        end: usize,
    ) {
        if invalid.contains(&(SectionPath::Top, path.into())) {
            return;
        }
        let place = path.parse::<SectionPath>().ok();
        for (key, item) in table.iter() {
            let offset = item.span().map(|span| span.start);
            let inner_path = if path.is_empty() {
                key.into()
            } else {
                format!("{path}.{key}")
            };
            if let Some(inner) = item.as_table_like() {
                self.headers.extend(inner_path.parse().ok().zip(offset));
                self.collect(inner, &inner_path, invalid, end);
            } else if let Some(place) = place.clone() {
                let is_valid = !invalid.contains(&(place.clone(), key.into()))
                    && !invalid.contains(&(SectionPath::Top, inner_path))
                    && (place != SectionPath::Top || ["admins", "lockout"].contains(&key));
                let value = value_of(item).filter(|_| is_valid);
                self.ends_in_value |= item.span().is_some_and(|span| span.end == end);
                self.entries.push(OutlineEntry {
                    offset,
                    place,
                    key: key.into(),
                    value,
                });
            }
        }
    }

    pub fn has_errors(&self) -> bool {
        self.entries.iter().any(|entry| entry.value.is_none())
    }

    /// Lists the settings. An invalid setting takes its value from `previous`, or is omitted if it
    /// is not there.
    pub fn settings(&self, previous: &[Setting]) -> Vec<Setting> {
        let previous: BTreeMap<_, _> = previous
            .iter()
            .map(|setting| (setting.path(), &setting.value))
            .collect();
        let setting = |OutlineEntry {
                           place, key, value, ..
                       }: &OutlineEntry| {
            let value = value
                .as_ref()
                .or(previous.get(&(place, key.as_str())).copied())?;
            Some(Setting {
                place: place.clone(),
                key: key.clone(),
                value: value.clone(),
            })
        };
        self.entries.iter().filter_map(setting).collect()
    }

    /// Returns each commented-out `key = value` line as a setting of the section that contains it.
    pub fn commented_settings(&self, file: &[u8]) -> Vec<Setting> {
        let sections: BTreeMap<_, _> = self
            .headers
            .iter()
            .map(|(place, offset)| (*offset, place))
            .collect();
        let mut offset = 0;
        let parse = |line: &str| {
            offset += line.len();
            let document =
                Document::parse(line.trim_start().strip_prefix('#')?.trim_start_matches('#'))
                    .ok()?;
            let (key, item) = document.iter().next()?;
            let place = sections
                .range(..offset)
                .next_back()
                .map_or(SectionPath::Top, |(_, place)| (*place).clone());
            Some(Setting {
                place,
                key: key.into(),
                value: value_of(item)?,
            })
        };
        decode(file)
            .map(|text| text.split_inclusive('\n').filter_map(parse).collect())
            .unwrap_or_default()
    }

    /// Returns the sections that begin before the last key. Any other section may have been
    /// truncated.
    pub fn sections(&self) -> BTreeSet<&SectionPath> {
        let Some(last) = self.entries.last() else {
            return BTreeSet::new();
        };
        let headers = self
            .headers
            .iter()
            .filter(|(_, offset)| Some(**offset) < last.offset);
        let places = self.entries.iter().map(|entry| &entry.place);
        headers
            .map(|(place, _)| place)
            .chain(places)
            .chain([&SectionPath::Top])
            .collect()
    }
}

fn value_of(item: &Item) -> Option<SettingValue> {
    Some(match item.as_array() {
        Some(array) => SettingValue::List(array.iter().map(text_of).collect()),
        None => SettingValue::One(text_of(item.as_value()?)),
    })
}

/// Returns the file with these settings written into it.
pub(super) fn with_settings(file: &[u8], settings: &[Setting]) -> Result<Vec<u8>, String> {
    let mut editor = Editor::open_at(file, SectionPath::Top)?;
    for Setting { place, key, value } in settings {
        editor.move_to(place.clone());
        match value {
            SettingValue::One(text) => editor.set(key, text)?,
            SettingValue::List(entries) => editor.set_list(key, entries)?,
        }
    }
    Ok(editor.finish())
}
