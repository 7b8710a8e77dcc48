//! The changes that the `set` command makes to the policy.

use std::fmt;

use super::edit::Editor;
use super::section_path::{SECTION_KEYS, SectionPath};
use super::settings::{Policy, Waiver};
use super::temporary;
use crate::model::profile::ProfileName;
use crate::model::text::{count, join};

/// The top-level keys that hold a value instead of a section.
const TOP_VALUES: [&str; 2] = ["admins", "lockout"];

/// A change to one policy key.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum KeyChange {
    Value(&'static str, String),
    List(&'static str, Vec<String>),
    /// Adds entries to `domains`.
    AddDomains(Vec<String>),
    /// Adds one line to `waive`.
    Waive(String),
    /// Deletes a key. Any name is accepted, so that a misspelt key can be removed too.
    Delete(String),
}

impl KeyChange {
    pub fn key(&self) -> &str {
        match self {
            Self::Value(key, _) | Self::List(key, _) => key,
            Self::AddDomains(_) => "domains",
            Self::Waive(_) => "waive",
            Self::Delete(key) => key,
        }
    }

    /// Returns whether this change sets a top-level key, which no container section can have.
    pub fn sets_top_level_key(&self) -> bool {
        TOP_VALUES.contains(&self.key()) && !matches!(self, Self::Delete(_))
    }

    /// Applies the change to the editor's section. Fails if the resulting value is invalid.
    pub fn apply(&self, editor: &mut Editor) -> Result<(), String> {
        match self {
            Self::Value(key, text) => editor.set(key, text)?,
            Self::List(key, entries) => editor.set_list(key, entries)?,
            Self::AddDomains(names) => {
                let listed = editor.entries("domains").unwrap_or_default();
                for name in names.iter().filter(|name| !listed.contains(name)) {
                    editor.push("domains", name)?;
                }
            }
            Self::Waive(line) => {
                let waiver = Waiver::parse(line)?;
                let listed = editor.entries("waive").unwrap_or_default();
                if !listed
                    .iter()
                    .any(|old| Waiver::parse(old).as_ref() == Ok(&waiver))
                {
                    editor.push("waive", line.trim())?;
                }
            }
            Self::Delete(key) => return delete(editor, key),
        }
        editor.check(self.key())
    }

    /// Applies the change for `set profile.NAME`, and returns the updated file.
    pub fn apply_to_profile(&self, file: &[u8], name: &ProfileName) -> Result<Vec<u8>, String> {
        let mut editor = Editor::open_at(file, SectionPath::Profile(name.clone()))?;
        self.apply(&mut editor)?;
        Ok(editor.finish())
    }

    /// Applies the change for `set defaults`, and returns the updated file.
    pub fn apply_to_defaults(&self, file: &[u8]) -> Result<Vec<u8>, String> {
        let is_top = TOP_VALUES.contains(&self.key());
        let mut section = if is_top {
            SectionPath::Top
        } else {
            SectionPath::Defaults
        };
        if let Self::Delete(key) = self {
            if let Some(preset) = key.strip_prefix("presets.") {
                let mut editor = Editor::open_at(file, SectionPath::Presets)?;
                // A truncation may have removed the admin's version of a built-in preset.
                if !editor.has(preset) && !Policy::parse(b"").presets.0.contains_key(preset) {
                    return Err(format!("[presets] has no `{preset}`"));
                }
                editor.unset(preset);
                return Ok(editor.finish());
            }
            if ["container", "defaults", "presets"].contains(&&**key) {
                return Err(format!("`{key}` is a whole section; name one key"));
            }
            // If the key also appears in the wrong section, delete that occurrence.
            let wrong = if is_top {
                SectionPath::Defaults
            } else {
                SectionPath::Top
            };
            if key != "profile" && Editor::open_at(file, wrong.clone())?.has(key) {
                section = wrong;
            }
        }
        let mut editor = Editor::open_at(file, section)?;
        self.apply(&mut editor)?;
        Ok(editor.finish())
    }
}

fn delete(editor: &mut Editor, key: &str) -> Result<(), String> {
    let is_known = ["profile", temporary::KEY].contains(&key)
        || SECTION_KEYS.contains(&key)
        || TOP_VALUES.contains(&key);
    if !is_known && !editor.has(key) {
        return Err(format!(
            "there is no key `{key}` to delete; the keys are {}",
            join(SECTION_KEYS)
        ));
    }
    editor.unset(key);
    Ok(())
}

/// Describes the change in the imperative, like every other step of a command.
impl fmt::Display for KeyChange {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Value(key, text) => write!(f, "set {key} = {text}"),
            Self::List(key, entries) if entries.len() > 8 => {
                write!(
                    f,
                    "set {key} to a list of {}",
                    count(entries.len() as u64, "item")
                )
            }
            Self::List(key, entries) => write!(f, "set {key} = [{}]", join(entries)),
            Self::AddDomains(names) => {
                write!(f, "add {} to `domains`", count(names.len() as u64, "name"))
            }
            Self::Waive(line) => write!(f, "waive `{line}`"),
            Self::Delete(key) => write!(f, "delete `{key}`"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::samples::vmid;

    fn changed(section: &str, change: &KeyChange) -> Result<String, String> {
        let mut editor = Editor::open(
            format!("[container.101]\n{section}").as_bytes(),
            vmid(),
            None,
        )?;
        change.apply(&mut editor)?;
        Ok(String::from_utf8(editor.finish())
            .unwrap()
            .replacen("[container.101]\n", "", 1))
    }

    fn list(key: &'static str, entries: &str) -> KeyChange {
        KeyChange::List(key, entries.split(',').map(String::from).collect())
    }

    #[test]
    fn a_change_keeps_the_comments_in_their_place() {
        let delete = KeyChange::Delete("dns".into());
        for (old, change, new) in [
            (
                "# few\nkeep = 2 # May\n",
                &KeyChange::Value("keep", "3".into()),
                "# few\nkeep = 3 # May\n",
            ),
            (
                "dns = '10.0.0.1' # a\n",
                &list("dns", "10.0.0.1"),
                "dns = [\"10.0.0.1\"] # a\n",
            ),
            (
                "inbound = [\n  22, # a\n  80, # b\n]\n",
                &list("inbound", "22,81"),
                "inbound = [\n  22, # a\n  # b\n  81,\n]\n",
            ),
            (
                "inbound = [22, 80]\n",
                &list("inbound", "80,22"),
                "inbound = [80, 22]\n",
            ),
            (
                "# a\ndns = [\n'10.0.0.1', # b\n] # c\nkeep = 2\n",
                &delete,
                "# a\n# b\n# c\nkeep = 2\n",
            ),
            (
                "dns = [] # a\n\n[container.102]\n",
                &delete,
                "# a\n\n[container.102]\n",
            ),
            (
                "waive = ['lxc.a = b']\n",
                &KeyChange::Waive("lxc.a: b".into()),
                "waive = ['lxc.a = b']\n",
            ),
        ] {
            assert_eq!(changed(old, change).unwrap(), new);
        }
    }

    #[test]
    fn only_an_error_in_the_changed_key_stops_a_change() {
        let broken = "alow = []\nkeep = 0\n";
        assert_eq!(
            changed(broken, &KeyChange::Delete("alow".into())).unwrap(),
            "keep = 0\n"
        );
        assert_eq!(
            changed(broken, &KeyChange::Value("keep", "1".into())).unwrap(),
            "alow = []\nkeep = 1\n"
        );
        assert!(
            changed(broken, &list("domains", "@cluade"))
                .unwrap_err()
                .contains("no preset")
        );
        assert!(
            changed(broken, &KeyChange::Delete("kep".into()))
                .unwrap_err()
                .contains("no key `kep`")
        );
    }

    #[test]
    fn the_defaults_and_the_top_each_get_their_own_keys() {
        let mut file = b"keep = 9\n[container.101]\nkeep = 1\n".to_vec();
        for change in [
            KeyChange::Delete("keep".into()),
            KeyChange::Value("keep", "2".into()),
            KeyChange::Value("lockout", "warn".into()),
        ] {
            file = change.apply_to_defaults(&file).unwrap();
        }
        let expected = "lockout = \"warn\"\n[container.101]\nkeep = 1\n\n[defaults]\nkeep = 2\n";
        assert_eq!(String::from_utf8(file).unwrap(), expected);
    }
}
