//! Distinguishes a truncated policy file from an edited one by comparing it with its last known
//! settings.
//!
//! A setting counts as lost if a truncation could have removed it and the policy is less
//! restrictive without it. The interrupted write may have had its sections in any order. A setting
//! stays lost, whatever else is written to the file, until it is set again or a command deletes it.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use agentguard_pve::id::Vmid;

use super::flat::{Outline, with_settings};
use super::section_path::SectionPath;
use super::setting::{Setting, SettingValue};
use super::settings::{EffectivePolicy, LostSettings, Policy, Waiver};
use crate::model::credentials::{self, Confidence};

/// The last known settings of the policy file, and those lost to truncation.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PolicyHistory {
    /// The settings of the file when it was last valid TOML, in file order.
    seen: Vec<Setting>,
    lost: Vec<Setting>,
}

/// The policy file together with its up-to-date history.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TrackedPolicy {
    /// The file's contents, or `None` if it does not exist.
    pub file: Option<Vec<u8>>,
    pub history: PolicyHistory,
}

fn absent_from(present: &[Setting], settings: &[Setting]) -> Vec<Setting> {
    let paths: BTreeSet<_> = present.iter().map(Setting::path).collect();
    settings
        .iter()
        .filter(|setting| !paths.contains(&setting.path()))
        .cloned()
        .collect()
}

fn also_in(present: &[Setting], settings: &[Setting]) -> Vec<Setting> {
    absent_from(&absent_from(present, settings), settings)
}

/// Returns the sections whose owner was lost, and which have since been written for another
/// container.
fn reassigned(lost: &[Setting], present: &[Setting]) -> BTreeSet<SectionPath> {
    let owners = present.iter().filter(|setting| setting.identifies_owner());
    let owners: BTreeMap<_, _> = owners
        .map(|setting| (setting.path(), &setting.value))
        .collect();
    let differs = |old: &&Setting| {
        owners
            .get(&old.path())
            .is_some_and(|value| **value != old.value)
    };
    lost.iter()
        .filter(differs)
        .map(|setting| setting.place.clone())
        .collect()
}

/// Returns whether `is_looser` holds for the defaults, any profile or any container when the file
/// lacks these settings.
fn is_loosened(
    file: &[u8],
    missing: &[Setting],
    is_looser: fn(&EffectivePolicy, &EffectivePolicy) -> bool,
) -> bool {
    if !missing.iter().any(Setting::can_restrict) {
        return false;
    }
    let Ok(restored) = with_settings(file, missing) else {
        return true;
    };
    let (now, before) = (Policy::parse(file), Policy::parse(&restored));
    let profiles = before.profile_names().map(|name| (None, Some(name)));
    let containers = before.containers().map(|vmid| (Some(vmid), None));
    let mut subjects = [(None, None)].into_iter().chain(profiles).chain(containers);
    subjects.any(|(vmid, profile)| {
        is_looser(&now.resolve(vmid, profile), &before.resolve(vmid, profile))
    })
}

/// Drops the settings that have been turned into comments, which a truncation cannot do.
fn not_commented_out(mut vanished: Vec<Setting>, file: &[u8], outline: &Outline) -> Vec<Setting> {
    let comments = outline.commented_settings(file);
    let values: BTreeMap<_, _> = comments
        .iter()
        .map(|comment| (comment.path(), &comment.value))
        .collect();
    vanished.retain(|setting| values.get(&setting.path()) != Some(&&setting.value));
    vanished
}

/// Returns the missing settings that still count as lost. They are kept only while their absence
/// loosens the policy, so that a restore cannot bring back an old `allow` entry.
fn still_lost(file: &[u8], present: &[Setting], mut missing: Vec<Setting>) -> Vec<Setting> {
    if !is_loosened(file, &missing, EffectivePolicy::is_looser_than) {
        // Without its owner, a section would apply to a later container with the same VMID.
        let places: BTreeSet<_> = present.iter().map(|setting| &setting.place).collect();
        missing.retain(|setting| setting.identifies_owner() && places.contains(&setting.place));
    }
    missing
}

/// Writes `settings` into the file, applies a command's change, and returns the resulting valid
/// settings.
fn after_change<E>(
    file: &[u8],
    settings: &[Setting],
    change: impl Fn(Option<&[u8]>) -> Result<Option<Vec<u8>>, E>,
) -> Option<Vec<Setting>> {
    let changed = change(Some(&with_settings(file, settings).ok()?)).ok()??;
    Some(Outline::of(&changed)?.settings(&[]))
}

/// Removes the waivers that repeat an API key or a password from the container's config.
fn without_credentials(mut setting: Setting) -> Setting {
    if let ("waive", SettingValue::List(lines)) = (setting.key.as_str(), &mut setting.value) {
        lines.retain(|line| {
            let confidence = if Waiver::may_hold_credential(line) {
                Confidence::Possible
            } else {
                Confidence::Certain
            };
            !credentials::contains(line, confidence)
        });
    }
    setting
}

impl PolicyHistory {
    fn new(seen: Vec<Setting>, lost: Vec<Setting>) -> Self {
        Self {
            seen: seen.into_iter().map(without_credentials).collect(),
            lost,
        }
    }

    /// Returns the missing settings that a truncation may have removed.
    fn truncated_settings(
        &self,
        file: &[u8],
        outline: &Outline,
        present: &[Setting],
    ) -> Vec<Setting> {
        let mut vanished = absent_from(present, &self.seen);
        let positions: BTreeMap<_, _> = self.seen.iter().map(Setting::path).zip(0..).collect();
        let kept: Vec<usize> = present
            .iter()
            .filter_map(|setting| positions.get(&setting.path()).copied())
            .collect();
        let sections = outline.sections();
        let has_lost_section = vanished
            .iter()
            .any(|setting| !sections.contains(&setting.place));
        let last = present.last();
        // In a reordered file, any setting may have been at the end.
        if kept.is_sorted() {
            vanished.retain(|setting| {
                let was_at_end = positions.get(&setting.path()) > kept.last();
                let is_in_last_section = last.is_some_and(|last| last.place == setting.place);
                was_at_end
                    || !sections.contains(&setting.place)
                    || (has_lost_section && is_in_last_section)
            });
        }
        let is_unchanged = |last: &Setting| {
            self.seen
                .iter()
                .any(|old| old == last || last.is_truncated_from(old))
        };
        let mut vanished = not_commented_out(vanished, file, outline);
        // A file that ends in a new setting, or has an invalid one, was edited. It may also have
        // been truncated, so a loosened `egress` still counts as a loss.
        let was_edited = outline.has_errors() || !last.is_none_or(is_unchanged);
        if was_edited && !is_loosened(file, &vanished, |now, before| now.egress > before.egress) {
            vanished.clear();
        }
        vanished
    }

    /// Returns the original setting, if the file was truncated in the middle of its number.
    fn truncated_number(&self, outline: &Outline, present: &[Setting]) -> Option<Setting> {
        let last = present.last().filter(|_| outline.ends_in_value)?;
        self.lost
            .iter()
            .chain(&self.seen)
            .find(|old| last.is_truncated_from(old))
            .cloned()
    }

    /// Returns the lost settings, except those that are kept only while the file is empty.
    fn persistent_losses(&self) -> Vec<Setting> {
        if self.seen.is_empty() {
            still_lost(b"", &[], self.lost.clone())
        } else {
            self.lost.clone()
        }
    }

    /// Returns the history after the file was changed by something other than an agentguard
    /// command.
    fn after_external_change(&self, file: &[u8]) -> Self {
        let Some(outline) = Outline::of(file) else {
            return self.clone();
        };
        let present = outline.settings(&self.seen);
        if present.is_empty() {
            // Every setting of an emptied file can be restored, whether or not it restricted
            // anything.
            let vanished = not_commented_out(absent_from(&self.lost, &self.seen), file, &outline);
            let lost = [vanished, self.lost.clone()].concat();
            return Self::new(present, lost);
        }
        let earlier = self.persistent_losses();
        let reassigned = reassigned(&earlier, &present);
        // A truncated number is present in the file, but counts as lost until it changes.
        let seen: BTreeMap<_, _> = self
            .seen
            .iter()
            .map(|setting| (setting.path(), setting))
            .collect();
        let written: Vec<_> = present
            .iter()
            .filter(|setting| seen.get(&setting.path()) != Some(setting))
            .cloned()
            .collect();
        let mut missing = absent_from(&written, &earlier);
        missing.retain(|setting| !reassigned.contains(&setting.place));
        let mut truncated = self.truncated_settings(file, &outline, &present);
        truncated.extend(self.truncated_number(&outline, &present));
        let truncated = absent_from(&missing, &truncated);
        if !truncated.is_empty() {
            // Evaluate this truncation on its own, so that an earlier loss does not make every
            // later deletion a loss.
            let restored = with_settings(file, &missing).unwrap_or_else(|_| file.into());
            missing.splice(..0, still_lost(&restored, &present, truncated));
        }
        let lost = still_lost(file, &present, missing);
        Self::new(present, lost)
    }

    /// Returns a history that is correct both before and after the file changes to match `next`.
    pub fn before_writing(&self, next: &Self) -> Self {
        Self {
            seen: also_in(&next.seen, &self.seen),
            lost: self.lost.clone(),
        }
    }

    /// Drops the settings that cannot restrict a container, to make the history smaller.
    pub fn only_restrictions(&self) -> Self {
        let restrictions = |all: &[Setting]| {
            all.iter()
                .filter(|setting| setting.can_restrict())
                .cloned()
                .collect()
        };
        Self {
            seen: restrictions(&self.seen),
            lost: restrictions(&self.lost),
        }
    }
}

impl TrackedPolicy {
    pub fn new(file: Option<Vec<u8>>, stored: &PolicyHistory) -> Self {
        Self {
            history: stored.after_external_change(file.as_deref().unwrap_or_default()),
            file,
        }
    }

    /// Drops the lost sections of containers that no longer exist, so that the next container with
    /// the same VMID is neither blocked by them nor given their settings.
    pub fn forget_destroyed(&mut self, exists: impl Fn(Vmid) -> bool) {
        self.history.lost.retain(
            |setting| !matches!(setting.place, SectionPath::Container(vmid) if !exists(vmid)),
        );
    }

    pub fn bytes(&self) -> &[u8] {
        self.file.as_deref().unwrap_or_default()
    }

    pub fn lost(&self) -> &[Setting] {
        &self.history.lost
    }

    /// Returns the file with the lost settings restored. Fails if the file is not valid TOML.
    pub fn restored(&self) -> Result<Vec<u8>, String> {
        with_settings(self.bytes(), self.lost())
    }

    pub fn parse(&self) -> Policy {
        let mut policy = Policy::parse(self.bytes());
        if !self.lost().is_empty() && Outline::of(self.bytes()).is_some() {
            let before = self
                .restored()
                .map_or_else(|_| policy.clone(), |file| Policy::parse(&file));
            policy.lost = Some(Box::new(LostSettings {
                settings: self.lost().into(),
                before,
            }));
        }
        policy
    }

    /// Applies a command's change. Settings that the command removes do not count as lost.
    ///
    /// The change is applied to the lost settings too, so that they can be deleted, and so that a
    /// restore does not bring back an entry that was revoked.
    pub fn edit<E>(
        &self,
        change: impl Fn(Option<&[u8]>) -> Result<Option<Vec<u8>>, E>,
    ) -> Result<Self, E> {
        let mut file = change(self.file.as_deref())?;
        let Some(outline) = Outline::of(file.as_deref().unwrap_or_default()) else {
            return Ok(Self {
                file,
                history: self.history.clone(),
            });
        };
        // An invalid setting keeps its previous value, minus any entries that the command has
        // revoked.
        let previous = outline
            .has_errors()
            .then(|| after_change(self.bytes(), &self.history.seen, &change));
        let previous = previous
            .flatten()
            .unwrap_or_else(|| self.history.seen.clone());
        let mut present = outline.settings(&previous);
        let lost = self.history.persistent_losses();
        if lost.is_empty() {
            return Ok(Self {
                file,
                history: PolicyHistory::new(present, lost),
            });
        }
        let mut whole = after_change(self.bytes(), &lost, &change).unwrap_or_else(|| lost.clone());
        let reassigned = reassigned(&lost, &present);
        whole.retain(|setting| !reassigned.contains(&setting.place));

        // If the command has recreated a lost list, base it on the lost list instead of the
        // default.
        let missing = absent_from(&present, &whole);
        let mut rewritten = also_in(&present, &also_in(&lost, &whole));
        rewritten.retain(|setting| !present.contains(setting));
        if !rewritten.is_empty()
            && let Ok(merged) = with_settings(file.as_deref().unwrap_or_default(), &rewritten)
        {
            present = Outline::of(&merged).map_or(present, |outline| outline.settings(&previous));
            file = Some(merged);
        }
        let lost = still_lost(file.as_deref().unwrap_or_default(), &present, missing);
        Ok(Self {
            file,
            history: PolicyHistory::new(present, lost),
        })
    }
}
