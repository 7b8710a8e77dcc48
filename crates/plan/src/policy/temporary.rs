//! The `temporary` list of a container's section, whose entries expire at a fixed time.
//!
//! Nothing here reads a clock, and an expired entry stays in the plan until it is removed from the
//! file. The rules, the DNS server and the proxy each compare its deadline with the current time.

use std::fmt;
use std::str::FromStr;

use time::OffsetDateTime;
use time::format_description::well_known::Rfc3339;

use super::access_entry::AccessEntry;
use super::domains::DomainEntry;
use super::edit::Editor;
use super::masked::MaskedPolicy;
use super::section_path::SectionPath;
use super::settings::{EffectivePolicy, Policy};
use crate::model::duration::{format_seconds, parse_seconds};
use crate::model::net::serde_as_text;
use crate::model::temporary::{TemporaryGrant, format_deadline};

pub(super) const KEY: &str = "temporary";
/// The maximum number of entries. Each deadline of a name needs its own sets and rules.
pub(crate) const MAX_TEMPORARY: usize = 64;
/// The longest duration that `allow --for` accepts, in seconds.
const MAX_LIFETIME: u32 = 30 * 86_400;

/// Parses the value of `allow --for` into seconds.
pub fn parse_lifetime(text: &str) -> Result<u32, String> {
    match parse_seconds(text)? {
        0 => Err("the duration must be longer than zero".into()),
        seconds @ ..=MAX_LIFETIME => Ok(seconds),
        _ => Err(format!(
            "the maximum is {}; give no duration to allow it permanently",
            format_seconds(MAX_LIFETIME)
        )),
    }
}

/// An entry of `temporary`: `[inbound ]ENTRY until TIME`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TemporaryEntry {
    pub entry: AccessEntry,
    /// The first second at which the entry no longer applies, counted from the epoch.
    pub until: i64,
}

impl FromStr for TemporaryEntry {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let words: Vec<_> = text.split_whitespace().collect();
        let mut parts = words.splitn(2, |word| word.eq_ignore_ascii_case("until"));
        let (Some([first, rest @ ..]), Some(time)) = (parts.next(), parts.next()) else {
            return Err(format!(
                "`{text}` is not of the form `example.org until 2026-03-01T14:30:00Z`"
            ));
        };
        let entry = if first.eq_ignore_ascii_case("inbound") {
            AccessEntry::Inbound(rest.join(" ").parse()?)
        } else if rest.is_empty() {
            first.parse()?
        } else {
            return Err(format!(
                "`{text}` has more than one target; an inbound entry starts with `inbound`"
            ));
        };
        let time = time.join(" ");
        // The kernel counts nanoseconds since the epoch in 64 bits.
        let until = OffsetDateTime::parse(&time, &Rfc3339)
            .ok()
            .filter(|until| (2000..2200).contains(&until.year()))
            .ok_or(format!(
                "`{time}` is not a date and time with seconds and a time zone, such as 2026-03-01T14:30:00Z"
            ))?;
        Ok(Self {
            entry,
            until: until.unix_timestamp(),
        })
    }
}

impl fmt::Display for TemporaryEntry {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} until {}", self.entry, format_deadline(self.until))
    }
}

serde_as_text!(TemporaryEntry);

/// Removes the matching entries from the editor's section, and the key if no entry remains.
pub(super) fn remove_where(editor: &mut Editor, unwanted: impl Fn(&TemporaryEntry) -> bool) {
    editor.remove(KEY, |text| text.parse().is_ok_and(|old| unwanted(&old)));
    if editor.entries(KEY).is_some_and(|rest| rest.is_empty()) {
        editor.unset(KEY);
    }
}

impl TemporaryEntry {
    /// Adds this entry, or replaces its deadline. Does nothing if the policy allows it permanently.
    pub fn add(
        &self,
        editor: &mut Editor,
        policy: &EffectivePolicy,
        now: i64,
    ) -> Result<(), String> {
        if policy.allows_permanently(&self.entry) {
            return Ok(());
        }
        remove_where(editor, |old| old.entry == self.entry || old.until <= now);
        editor.push(KEY, self)
    }
}

impl EffectivePolicy {
    /// Returns whether an entry without a deadline covers this one.
    fn allows_permanently(&self, entry: &AccessEntry) -> bool {
        let mut domains = self.domains.iter().flat_map(|(_, domains)| domains);
        match entry {
            AccessEntry::Name(DomainEntry::Domain(domain)) => domains.any(|it| it.covers(domain)),
            _ => AccessEntry::all_in(self).any(|other| other.covers(entry)),
        }
    }

    /// Returns the time at which the policy stops allowing `entry`, or `None` if no temporary entry
    /// is needed to allow it.
    pub fn expiry_of(&self, entry: &AccessEntry) -> Option<i64> {
        if self.allows_permanently(entry) {
            return None;
        }
        let covers = |grant: &&TemporaryGrant| match entry {
            AccessEntry::Name(DomainEntry::Domain(domain)) => {
                grant.domains.iter().any(|it| it.covers(domain))
            }
            _ => grant.entry().covers(entry),
        };
        let covering = self.temporary.iter().filter(covers);
        covering.map(TemporaryGrant::until).max()
    }

    /// Returns the policy with the temporary entries that apply at `time` in its ordinary lists.
    pub fn at(&self, time: i64) -> Self {
        let mut policy = self.clone();
        for grant in std::mem::take(&mut policy.temporary) {
            match grant.entry().clone() {
                _ if !grant.applies_at(time) => {}
                AccessEntry::Allow(entry) => policy.allow.push(entry),
                AccessEntry::Inbound(entry) => policy.inbound.push(entry),
                AccessEntry::Name(entry) => policy.domains.push((entry, grant.domains)),
            }
        }
        policy
    }
}

impl Policy {
    /// Returns the earliest deadline in any section.
    pub fn first_deadline(&self) -> Option<i64> {
        let entries = self.containers.values().flat_map(|it| &it.temporary);
        entries.map(|entry| entry.until).min()
    }
}

/// Returns the policy file without the entries that have expired at `now`.
pub fn without_expired(file: &[u8], now: i64) -> Result<Vec<u8>, String> {
    let masked = MaskedPolicy::of(file);
    let is_expired = |entry: &TemporaryEntry| entry.until <= now;
    let mut sections = Policy::parse(&masked.readable).containers;
    sections.retain(|_, section| section.temporary.iter().any(is_expired));
    if sections.is_empty() {
        return Ok(file.into());
    }
    let mut editor = Editor::open_at(&masked.readable, SectionPath::Top)?;
    for vmid in sections.into_keys() {
        editor.move_to(SectionPath::Container(vmid));
        remove_where(&mut editor, is_expired);
    }
    Ok(masked.restore(&editor.finish()))
}

#[cfg(test)]
mod tests;
