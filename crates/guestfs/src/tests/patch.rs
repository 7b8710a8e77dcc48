//! Checks generated patches by applying them with the real git.

use std::collections::BTreeMap;
use std::fs;

use proptest::prelude::*;

use agentguard_plan::model::text::escape_line;
use agentguard_plan::testing::samples::seeded;
use agentguard_sys::dir::Dir;

use super::fixture::RoundTrip;
use super::strategies::any_tree;
use crate::patch::{self, Patch};
use crate::saved::SavedEntry;

const PLAIN_NAMES: &[&[u8]] = &[b"a", b"b", b"c d", b"\"q\\", b"\n\xe9\x1b"];

/// Removes empty directories, which a patch cannot represent.
fn without_empty_directories(tree: SavedEntry) -> Option<SavedEntry> {
    let SavedEntry::Directory { mode, entries } = tree else {
        return Some(tree);
    };
    let entries: BTreeMap<_, _> = entries
        .into_iter()
        .filter_map(|(name, entry)| Some((name, without_empty_directories(entry)?)))
        .collect();
    (!entries.is_empty()).then_some(SavedEntry::Directory { mode, entries })
}

proptest! {
    #![proptest_config(seeded(100))]

    #[test]
    fn git_applies_a_patch_byte_for_byte(
        old in any_tree(PLAIN_NAMES, &[0o755, 0o644]),
        new in any_tree(PLAIN_NAMES, &[0o755, 0o644]),
    ) {
        let trip = RoundTrip::new();
        let holder = Dir::open(trip.path("")).unwrap();
        let [old, new] = [old, new].map(without_empty_directories);
        for (name, tree) in [("old", &old), ("new", &new)] {
            let empty = SavedEntry::Directory { mode: 0o755, entries: BTreeMap::new() };
            tree.as_ref().unwrap_or(&empty).write(&holder, name.as_ref()).unwrap();
        }
        let roots = ["old", "new"].map(|name| Dir::open(trip.path(name)).unwrap());
        let mut text = Vec::new();
        let job = Patch { path: "/".into(), has_binary_data: true };
        prop_assert_eq!(patch::write([&roots[0], &roots[1]], &job, &mut text).unwrap(), None);
        prop_assert!(str::from_utf8(&text).unwrap().lines().all(|line| escape_line(line) == line));
        fs::write(trip.path("patch"), &text).unwrap();
        trip.shell("umask 022; cd old; git apply --allow-empty --whitespace=nowarn ../patch || { cat ../patch >&2; false; }");
        prop_assert_eq!(without_empty_directories(trip.tree("old")), new);
    }
}
