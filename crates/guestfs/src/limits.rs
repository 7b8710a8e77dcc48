//! Size limits and statistics for file transfers.

use std::path::Path;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use agentguard_plan::model::text::display_path;

pub const MAX_ENTRIES: u64 = 500_000;
/// The maximum directory depth. Each level keeps one file descriptor open, or two in a comparison.
pub const MAX_DEPTH: usize = 200;
pub const MAX_PATH: usize = 4096;
/// The maximum total size of the notes about skipped or renamed entries. A transfer fails rather
/// than skip an entry without reporting it.
const MAX_NOTE_BYTES: usize = 6 << 20;

/// The disk space that an entry may use besides its content: one block, and its share of ext4's
/// inodes.
const ENTRY_SIZE: u64 = 16 << 10;

/// The size limits of a transfer.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct TransferLimits {
    pub max_bytes: u64,
    /// The space that the transfer may use on the node's file system. `None` for a transfer into a
    /// guest.
    pub free_space: Option<u64>,
}

/// The statistics of a transfer.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TransferStats {
    pub entries: u64,
    /// The total size, including holes in sparse files, and counting a file once for each hard
    /// link.
    pub bytes: u64,
    /// Notes on the entries that were skipped or renamed. They are safe to print to a terminal.
    pub notes: Vec<String>,
    #[serde(skip)]
    note_bytes: usize,
}

impl TransferStats {
    /// Counts an entry of `bytes` bytes, and fails if that exceeds a limit.
    pub fn add(
        &mut self,
        bytes: u64,
        TransferLimits {
            max_bytes,
            free_space,
        }: TransferLimits,
    ) -> Result<()> {
        self.entries += 1;
        self.bytes = self.bytes.saturating_add(bytes);
        self.check_entry_limit(0)?;
        ensure!(
            self.bytes <= max_bytes,
            "the data is larger than {} MiB; copy a part of it, or raise --max-size",
            max_bytes >> 20
        );
        ensure!(
            free_space
                .is_none_or(
                    |free_space| self.bytes.saturating_add(self.entries * ENTRY_SIZE) <= free_space
                ),
            "the copy would leave less than 5% of the node's file system free; copy less, or choose another destination"
        );
        Ok(())
    }

    /// Fails if `more` additional entries would exceed [`MAX_ENTRIES`].
    pub fn check_entry_limit(&self, more: usize) -> Result<()> {
        ensure!(
            self.entries + more as u64 <= MAX_ENTRIES,
            "the tree has more than {MAX_ENTRIES} files; copy a part of it, or pack it into one archive first"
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
