//! Parses Proxmox's section config format: a `TYPE: ID` line, followed by indented `KEY VALUE`
//! lines.

use std::collections::BTreeMap;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TypedSection {
    pub kind: String,
    pub id: String,
    /// A key without a value is a flag, and has the value `1`.
    pub options: BTreeMap<String, String>,
}

pub fn parse(text: &str) -> Vec<TypedSection> {
    let mut all: Vec<TypedSection> = Vec::new();
    for line in text
        .lines()
        .filter(|line| !line.trim_start().starts_with('#'))
    {
        if !line.starts_with([' ', '\t']) {
            if let Some((kind, id)) = line.split_once(':') {
                all.push(TypedSection {
                    kind: kind.into(),
                    id: id.trim().into(),
                    options: BTreeMap::new(),
                });
            }
        } else if let Some(section) = all.last_mut() {
            let (key, value) = line
                .trim()
                .split_once([' ', '\t'])
                .unwrap_or((line.trim(), "1"));
            section.options.insert(key.into(), value.trim().into());
        }
    }
    all
}
