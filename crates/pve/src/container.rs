//! Parses `/etc/pve/lxc/VMID.conf` line by line, in the same way as Proxmox's `parse_pct_config`.

use std::collections::BTreeMap;

use crate::value::{boolean, is_space};

/// One setting in a container's config, with its line number.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ConfigEntry {
    pub key: String,
    pub value: String,
    pub line: usize,
}

impl ConfigEntry {
    /// Returns the line as Proxmox writes it.
    pub fn text(&self) -> String {
        format!("{}: {}", self.key, self.value)
            .trim_end()
            .to_owned()
    }

    /// Returns the digits that follow `prefix` in the key, such as `3` for the key `net3` and the
    /// prefix `net`.
    pub fn index(&self, prefix: &str) -> Option<&str> {
        self.key
            .strip_prefix(prefix)
            .filter(|rest| !rest.is_empty() && rest.bytes().all(|b| b.is_ascii_digit()))
    }
}

/// One section of a container's config: the current settings, the pending changes or a snapshot.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ConfigSection {
    /// The ordinary keys. If a key is repeated, the last value wins.
    pub keys: BTreeMap<String, ConfigEntry>,
    /// The `lxc.*` lines, in order. This includes lines that this Proxmox version drops, because
    /// another version may keep them. It also includes lines that only LXC sees, which follow a
    /// carriage return inside a value.
    pub raw: Vec<ConfigEntry>,
    /// The container's Notes, percent-decoded. They can be in any character encoding.
    pub notes: Vec<u8>,
}

impl ConfigSection {
    pub fn get(&self, key: &str) -> Option<&str> {
        self.keys.get(key).map(|entry| entry.value.as_str())
    }

    /// Returns whether the boolean option `key` is present and true.
    pub fn flag(&self, key: &str) -> bool {
        self.get(key).and_then(boolean) == Some(true)
    }

    /// Returns the entries `PREFIX0`, `PREFIX1` and so on.
    pub fn numbered(&self, prefix: &'static str) -> impl Iterator<Item = &ConfigEntry> {
        self.keys
            .values()
            .filter(move |entry| entry.index(prefix).is_some())
    }

    /// Returns the ordinary keys, followed by the raw `lxc.*` lines.
    pub fn entries(&self) -> impl Iterator<Item = &ConfigEntry> {
        self.keys.values().chain(&self.raw)
    }

    /// Sets an ordinary key as `pct set` would. A value of `None` deletes the key.
    pub fn set(&mut self, key: &str, value: Option<&str>) {
        let line = self.keys.remove(key).map_or(0, |old| old.line);
        if let Some(value) = value {
            self.keys.insert(
                key.into(),
                ConfigEntry {
                    key: key.into(),
                    value: value.into(),
                    line,
                },
            );
        }
    }

    /// Returns the `rootfs` entry and every `mpN` entry.
    pub fn mounts(&self) -> impl Iterator<Item = &ConfigEntry> {
        self.keys
            .get("rootfs")
            .into_iter()
            .chain(self.numbered("mp"))
    }
}

/// A parsed container config file.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Config {
    pub current: ConfigSection,
    pub pending: ConfigSection,
    pub snapshots: BTreeMap<String, ConfigSection>,
    /// The numbers of the lines outside snapshots that Proxmox drops with a warning.
    pub dropped: Vec<usize>,
    /// The numbers of the lines outside snapshots and Notes that are not valid UTF-8.
    pub undecodable: Vec<usize>,
}

/// The section that the parser is currently in.
enum SectionId {
    Current,
    Pending,
    Snapshot(String),
}

impl Config {
    pub fn parse(bytes: &[u8]) -> Self {
        let mut config = Self::default();
        let mut place = SectionId::Current;
        for (raw, number) in bytes.split(|&b| b == b'\n').zip(1..) {
            let line = String::from_utf8_lossy(raw);
            let trimmed = line.trim_end_matches(is_space);
            if trimmed.is_empty() {
                continue;
            }
            // A repeated header discards the earlier section of that name.
            if trimmed.eq_ignore_ascii_case("[pve:pending]") {
                place = SectionId::Pending;
                config.pending = ConfigSection::default();
                continue;
            }
            if let Some(name) = snapshot_header(trimmed) {
                config
                    .snapshots
                    .insert(name.into(), ConfigSection::default());
                place = SectionId::Snapshot(name.into());
                continue;
            }
            let (section, may_delete) = match &place {
                SectionId::Current => (&mut config.current, false),
                SectionId::Pending => (&mut config.pending, true),
                SectionId::Snapshot(name) => (
                    config.snapshots.entry(name.clone()).or_default(),
                    name == "pending",
                ),
            };
            if let Some(note) = raw.strip_prefix(b"#") {
                section.notes.extend(percent_decode(note));
                section.notes.push(b'\n');
                continue;
            }
            let understood = read_line(section, &line, number, may_delete);
            if !matches!(place, SectionId::Snapshot(_)) {
                if !understood {
                    config.dropped.push(number);
                }
                if str::from_utf8(raw).is_err() {
                    config.undecodable.push(number);
                }
            }
        }
        config.current.keys.remove("snapstate");
        config
    }

    /// Returns the config as it will be after Proxmox has applied `[pve:pending]` on a start or a
    /// reboot.
    ///
    /// The result has the raw lines of both sections, because pending raw lines replace the current
    /// ones only if the installed Proxmox version knows their keys.
    pub fn next_start(&self) -> ConfigSection {
        let mut next = self.current.clone();
        let deleted = self.pending.get("delete").unwrap_or_default();
        for key in deleted.split(|c| c == ',' || c == ';' || is_space(c)) {
            next.keys.remove(key.strip_prefix('!').unwrap_or(key));
        }
        next.keys.extend(
            self.pending
                .keys
                .clone()
                .into_iter()
                .filter(|(key, _)| key != "delete"),
        );
        next.raw.extend(self.pending.raw.clone());
        next
    }
}

pub fn is_snapshot_name(name: &str) -> bool {
    name.len() >= 2
        && name.starts_with(|c: char| c.is_ascii_alphabetic())
        && name
            .bytes()
            .all(|b| b.is_ascii_alphanumeric() || b == b'_' || b == b'-')
}

fn snapshot_header(line: &str) -> Option<&str> {
    line.strip_prefix('[')?
        .strip_suffix(']')
        .filter(|name| is_snapshot_name(name))
}

/// Splits `lxc.key: value` or `lxc.key = value`.
pub fn raw_line(line: &str) -> Option<(&str, &str)> {
    let in_key = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || "_-.".contains(c);
    let (key, rest) = line.split_at(line.find(|c| !in_key(c))?);
    if key.strip_prefix("lxc.")?.is_empty() {
        return None;
    }
    let value = rest
        .strip_prefix(':')
        .or_else(|| rest.trim_start_matches(is_space).strip_prefix('='))?;
    Some((key, value.trim_matches(is_space)))
}

/// Splits `key: value`.
pub fn ordinary_line(line: &str) -> Option<(&str, &str)> {
    let (key, rest) = line.split_once(':')?;
    let stem = key.trim_end_matches(|c: char| c.is_ascii_digit());
    let well_formed = stem.starts_with(|c: char| c.is_ascii_lowercase())
        && stem.bytes().all(|b| b.is_ascii_lowercase() || b == b'_');
    let value = match rest.trim_matches(is_space) {
        // Proxmox's pattern requires at least one character, so an all-whitespace value yields its
        // last character.
        "" => rest.get(rest.len().checked_sub(1)?..)?,
        value => value,
    };
    well_formed.then_some((key, value))
}

/// Returns the state if the line ends in a `snapstate` setting. Proxmox's pattern is not anchored,
/// so it consumes the whole line, whatever comes first.
fn snapstate(line: &str) -> Option<&str> {
    let (_, state) = line.rsplit_once("snapstate:")?;
    Some(state.trim_matches(is_space)).filter(|state| ["prepare", "delete"].contains(state))
}

/// Returns the `lxc.*` settings embedded in a value. Proxmox copies values verbatim into LXC's
/// config, and LXC treats a carriage return as the end of a line.
fn embedded_raw_lines(value: &str) -> impl Iterator<Item = (&str, &str)> {
    let settings = value
        .split('\r')
        .skip(1)
        .filter_map(|line| line.split_once('='));
    settings
        .map(|(key, value)| (key.trim_matches(is_space), value.trim_matches(is_space)))
        .filter(|(key, _)| key.starts_with("lxc."))
}

/// Adds one line to `section`. Returns false if Proxmox would drop the line.
fn read_line(section: &mut ConfigSection, line: &str, number: usize, may_delete: bool) -> bool {
    let entry = |key: &str, value: &str| ConfigEntry {
        key: key.into(),
        value: value.into(),
        line: number,
    };
    if let Some((key, value)) = raw_line(line) {
        section.raw.push(entry(key, value));
        section
            .raw
            .extend(embedded_raw_lines(value).map(|(key, value)| entry(key, value)));
        return true;
    }
    let has_text = |value: &str| !value.trim_matches(is_space).is_empty();
    let (key, value) = match (ordinary_line(line), snapstate(line)) {
        (Some(("description", text)), _) if has_text(text) => {
            section.notes.extend(percent_decode(text.as_bytes()));
            return true;
        }
        (_, Some(state)) => ("snapstate", state),
        (Some(("delete", keys)), _) if has_text(keys) && !may_delete => return false,
        (Some(pair), _) => pair,
        (None, None) => return false,
    };
    section.keys.insert(key.into(), entry(key, value));
    section
        .raw
        .extend(embedded_raw_lines(value).map(|(key, value)| entry(key, value)));
    true
}

fn percent_decode(mut text: &[u8]) -> Vec<u8> {
    let digit = |byte: u8| char::from(byte).to_digit(16);
    let mut decoded = Vec::with_capacity(text.len());
    while let [first, rest @ ..] = text {
        text = rest;
        if *first == b'%'
            && let [high, low, after @ ..] = rest
            && let Some(high) = digit(*high)
            && let Some(low) = digit(*low)
        {
            decoded.push((high * 16 + low) as u8);
            text = after;
        } else {
            decoded.push(*first);
        }
    }
    decoded
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_duplicate_wins_in_any_accepted_spelling() {
        let config = Config::parse(b"unprivileged: 0\r\nunprivileged:YES \t\r\n");
        assert!(config.current.flag("unprivileged"));
        assert_eq!(config.current.keys["unprivileged"].line, 2);
    }

    #[test]
    fn malformed_lines_are_dropped() {
        let config =
            Config::parse(b" unprivileged: 1\nUnprivileged: 1\nunprivileged = 1\ndelete: mp0\n");
        assert!(config.current.keys.is_empty());
        assert_eq!(config.dropped, [1, 2, 3, 4]);
    }

    #[test]
    fn snapstate_swallows_a_line() {
        assert_eq!(
            Config::parse(b"unprivileged: 1 snapstate: delete\n").current,
            ConfigSection::default()
        );
    }

    #[test]
    fn a_carriage_return_hides_no_raw_line() {
        let config = Config::parse(
            b"hostname: a\rlxc.cap.drop =\r\nlxc.environment: A=b\r lxc.include = /x\rB=c\n#\rlxc.no = 1\n",
        );
        let raw: Vec<_> = config
            .current
            .raw
            .iter()
            .map(|entry| (entry.line, entry.key.as_str()))
            .collect();
        assert_eq!(
            raw,
            [
                (1, "lxc.cap.drop"),
                (2, "lxc.environment"),
                (2, "lxc.include")
            ]
        );
    }

    #[test]
    fn pending_changes_and_deletes_apply_at_the_next_start() {
        let config = Config::parse(
            b"cores: 1\nmp0: /a,mp=/a\n[PVE:Pending]\ndelete: !mp0\ncores: 2\n[old]\ncores: 3\n",
        );
        let next = config.next_start();
        assert_eq!(
            (next.get("cores"), next.get("mp0"), next.get("delete")),
            (Some("2"), None, None)
        );
        assert_eq!(config.snapshots["old"].get("cores"), Some("3"));
    }

    #[test]
    fn notes_keep_their_bytes() {
        let config = Config::parse(b"#caf\xe9 100%25 a%3Ab %zz\ncores: 1\n");
        assert_eq!(config.current.notes, b"caf\xe9 100% a:b %zz\n");
        assert!(config.undecodable.is_empty());
    }
}
