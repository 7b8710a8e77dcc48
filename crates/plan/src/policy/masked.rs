//! Hides the unparsable sections of a policy file, so that a port can be closed without repairing
//! them first.

use std::collections::BTreeSet;

use toml_edit::Document;

use agentguard_pve::id::Vmid;

use super::parse::decode;

/// The prefix of the comment that replaces a hidden section. The section's index follows it.
const PLACEHOLDER: &str = "# hidden by agentguard: ";

/// A policy file whose unparsable sections are replaced with placeholder comments.
pub struct MaskedPolicy {
    /// The file, with a comment in place of each hidden section.
    pub readable: Vec<u8>,
    hidden: Vec<Vec<u8>>,
}

fn lines(file: &[u8]) -> impl Iterator<Item = &[u8]> {
    file.split_inclusive(|&b| b == b'\n')
}

/// Splits the file into the lines before the first header, followed by each header with its lines.
fn sections(file: &[u8]) -> Vec<Vec<u8>> {
    let mut sections: Vec<Vec<u8>> = Vec::new();
    for line in lines(file) {
        match sections.last_mut() {
            Some(section) if !line.trim_ascii_start().starts_with(b"[") => section.extend(line),
            _ => sections.push(line.into()),
        }
    }
    sections
}

fn is_toml(bytes: &[u8]) -> bool {
    decode(bytes).is_ok_and(|text| Document::parse(text).is_ok())
}

impl MaskedPolicy {
    /// Hides each section that is not valid TOML, or that repeats an earlier header.
    pub fn of(file: &[u8]) -> Self {
        if is_toml(file) {
            return Self {
                readable: file.into(),
                hidden: Vec::new(),
            };
        }
        let mut masked = Self {
            readable: Vec::new(),
            hidden: Vec::new(),
        };
        let mut headers = BTreeSet::new();
        for section in sections(file) {
            let header = section
                .split(|b| b"]\n".contains(b))
                .next()
                .unwrap_or_default()
                .to_vec();
            if headers.insert(header) && is_toml(&section) {
                masked.readable.extend(section);
            } else {
                masked
                    .readable
                    .extend(format!("{PLACEHOLDER}{}\n", masked.hidden.len()).bytes());
                masked.hidden.push(section);
            }
        }
        masked
    }

    /// Returns whether a hidden section may contain this container's settings, in any TOML syntax.
    pub fn hides(&self, vmid: Vmid) -> bool {
        let vmid = vmid.to_string();
        let names_container = |line: &[u8]| {
            let key = line.split(|b| b"=#".contains(b)).next().unwrap_or_default();
            // A list entry such as "192.168.1.101:80" does not match, because it contains other
            // numbers too.
            let numbers = key
                .split(|b| !b.is_ascii_digit())
                .filter(|number| !number.is_empty());
            numbers.eq([vmid.as_bytes()])
        };
        self.hidden
            .iter()
            .flat_map(|section| lines(section))
            .any(names_container)
    }

    /// Restores the hidden sections, unchanged, into an edited copy of [`Self::readable`].
    pub fn restore(&self, edited: &[u8]) -> Vec<u8> {
        let hidden_at = |line: &[u8]| {
            let number = str::from_utf8(line)
                .ok()?
                .trim()
                .strip_prefix(PLACEHOLDER)?;
            self.hidden.get(number.parse::<usize>().ok()?)
        };
        let mut file = Vec::new();
        for line in lines(edited) {
            if file.last().is_some_and(|last| *last != b'\n') {
                file.push(b'\n');
            }
            file.extend(hidden_at(line).map_or(line, Vec::as_slice));
        }
        file
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::{AccessEntry, Editor, Policy};
    use crate::testing::samples::vmid;

    #[test]
    fn a_section_is_edited_between_broken_ones_which_stay_as_they_are() {
        let file = |entries: &str| {
            let section = format!("[container.101]\nallow = [{entries}]\n");
            let before = b"admins = [\n[container.102]\nkeep = 1\n[container.102]\nkeep = 2\n";
            [before, section.as_bytes(), b"[container.103]\n# caf\xe9"].concat()
        };
        let masked = MaskedPolicy::of(&file("'10.0.0.1', '10.0.0.2'"));
        assert!(!masked.hides(vmid()) && masked.hides("102".parse().unwrap()));
        let mut editor = Editor::open(&masked.readable, vmid(), None).unwrap();
        let policy = Policy::parse(&masked.readable).effective(vmid());
        "10.0.0.2"
            .parse::<AccessEntry>()
            .unwrap()
            .remove(&mut editor, &policy)
            .unwrap();
        assert_eq!(masked.restore(&editor.finish()), file("'10.0.0.1'"));
    }

    #[test]
    fn a_broken_section_is_recognised_in_any_syntax() {
        for file in [
            "[container.101]\nallow = [",
            "container.101.allow = [",
            "[container]\n101 = {",
        ] {
            assert!(MaskedPolicy::of(file.as_bytes()).hides(vmid()), "{file}");
        }
        assert!(
            !MaskedPolicy::of(b"[container.102]\nallow = [\n  '192.168.1.101:80',\n").hides(vmid())
        );
    }
}
