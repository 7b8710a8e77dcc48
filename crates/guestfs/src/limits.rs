//! How much a copy may move, and what it has moved.

use std::path::Path;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use agentguard_plan::model::text::display_path;

pub const MAX_ENTRIES: u64 = 500_000;
/// Each level holds a descriptor, and a comparison holds two.
pub const MAX_DEPTH: usize = 200;
pub const MAX_PATH: usize = 4096;
/// A copy fails rather than leave out an entry without saying so.
const MAX_NOTE_BYTES: usize = 6 << 20;

/// What an entry may take beside its content: a block, and its share of ext4's inodes.
const ENTRY_SIZE: u64 = 16 << 10;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Limits {
    pub max_bytes: u64,
    /// What it may take of the node's file system. None for a copy into a guest.
    pub room: Option<u64>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tally {
    pub entries: u64,
    /// With the holes of sparse files, and a file once for each of its names.
    pub bytes: u64,
    /// What was left out or renamed, and why. Safe to show.
    pub notes: Vec<String>,
    #[serde(skip)]
    note_bytes: usize,
}

impl Tally {
    pub fn add(&mut self, bytes: u64, Limits { max_bytes, room }: Limits) -> Result<()> {
        self.entries += 1;
        self.bytes = self.bytes.saturating_add(bytes);
        self.require_room(0)?;
        ensure!(
            self.bytes <= max_bytes,
            "it is larger than {} MiB; copy a part of it, or raise --max-size",
            max_bytes >> 20
        );
        ensure!(
            room.is_none_or(|room| self.bytes.saturating_add(self.entries * ENTRY_SIZE) <= room),
            "it would leave less than 5% of the node's file system free; copy a part of it, or to another place"
        );
        Ok(())
    }

    pub fn require_room(&self, more: usize) -> Result<()> {
        ensure!(
            self.entries + more as u64 <= MAX_ENTRIES,
            "it has more than {MAX_ENTRIES} files; copy a part of it, or pack it into one archive first"
        );
        Ok(())
    }

    pub fn note(&mut self, path: &Path, what: &str) -> Result<()> {
        let note = format!("{} {what}", display_path(path));
        self.note_bytes += note.len();
        ensure!(
            self.note_bytes <= MAX_NOTE_BYTES,
            "the list of what would be left out exceeds 6 MiB; copy a part of it, or pack it into one archive first"
        );
        self.notes.push(note);
        Ok(())
    }
}
