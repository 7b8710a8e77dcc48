//! Generates random trees.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;

use proptest::prelude::*;

use crate::saved::SavedEntry;

/// Generates a tree with these names and file modes. Directories get the first mode.
pub fn any_tree(
    names: &'static [&'static [u8]],
    modes: &'static [u32],
) -> impl Strategy<Value = SavedEntry> {
    let name = move || prop::sample::select(names).prop_map(|name| OsString::from_vec(name.into()));
    let target_parts: &[&[u8]] = &[
        b"..",
        b"../",
        b"./",
        b"/",
        b"//",
        b"a",
        b"/srv/app/",
        b"\xff",
        &[b'x'; 60],
    ];
    let content_parts: &[&[u8]] = &[
        b"a\n", b"b\n", b"c", b"\r\n", b"\r", b"\0", b"\xff", b"\x1b[2J", b"-- \n",
    ];
    let joined = |parts: &[&'static [u8]], count| {
        prop::collection::vec(prop::sample::select(parts.to_vec()), count)
            .prop_map(|parts| parts.concat())
    };
    let leaf = prop_oneof![
        3 => (prop::sample::select(modes), joined(content_parts, 0..5))
            .prop_map(|(mode, content)| SavedEntry::File { mode, content }),
        1 => joined(target_parts, 1..6).prop_map(|target| SavedEntry::Link(OsString::from_vec(target))),
    ];
    let directory = move |entries: BTreeMap<_, _>| SavedEntry::Directory {
        mode: modes[0],
        entries,
    };
    let entry = leaf.prop_recursive(3, 40, 6, move |inner| {
        prop::collection::btree_map(name(), inner, 0..6).prop_map(directory)
    });
    prop::collection::btree_map(name(), entry, 0..7).prop_map(directory)
}
