//! Lists a guest's tree with enough inode metadata to detect later modifications.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::path::Path;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use agentguard_plan::model::text::display_path;
use agentguard_sys::dir::Dir;

use crate::briefing;
use crate::changes::{FileKind, InodeStamp};
use crate::limits::{MAX_DEPTH, MAX_ENTRIES, MAX_PATH};
use crate::walk::{Timestamp, TreeEntry};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ListJob {
    pub path: OsString,
    /// If set, only the entries that have changed since then are listed. A file that contains only
    /// the briefing is omitted, because agentguard itself rewrites it.
    pub since: Option<Timestamp>,
}

/// The metadata of each entry, keyed by [`display_path`].
pub type InodeListing = BTreeMap<String, InodeStamp>;

struct Lister<'a> {
    since: Option<Timestamp>,
    report: &'a mut dyn FnMut(String, InodeStamp) -> Result<()>,
    count: u64,
}

impl Lister<'_> {
    fn entry(&mut self, parent: &Dir, name: &OsStr, path: &Path) -> Result<()> {
        let Ok(Some(stat)) = parent.stat(name) else {
            return Ok(());
        };
        let entry = TreeEntry { parent, name, stat };
        let stamp = InodeStamp {
            kind: entry.kind(),
            mode: stat.mode.raw(),
            inode: stat.inode,
            changed_at: entry.changed_at(),
        };
        let is_own_briefing =
            || path.as_os_str() == briefing::PATH && briefing::file::is_update(None, entry);
        if self
            .since
            .is_none_or(|since| stamp.changed_at >= since && !is_own_briefing())
        {
            self.count += 1;
            ensure!(
                self.count <= MAX_ENTRIES,
                "the tree has more than {MAX_ENTRIES} files"
            );
            (self.report)(display_path(path), stamp)?;
        }
        if stamp.kind != FileKind::Directory {
            return Ok(());
        }
        let is_within_limits =
            path.iter().count() <= MAX_DEPTH && path.as_os_str().len() <= MAX_PATH;
        ensure!(
            is_within_limits,
            "the tree is more than {MAX_DEPTH} directories deep"
        );
        // The guest's root cannot open lost+found.
        let Ok(directory) = parent.dir(name) else {
            return Ok(());
        };
        for name in directory.names(MAX_ENTRIES as usize)? {
            self.entry(&directory, &name, &path.join(&name))?;
        }
        Ok(())
    }
}

/// Reports the entry at the job's path and all entries below it. Reports nothing if the path does
/// not exist.
pub fn list(job: &ListJob, report: &mut dyn FnMut(String, InodeStamp) -> Result<()>) -> Result<()> {
    let path = Path::new(&job.path);
    let Ok(real) = path.canonicalize() else {
        return Ok(());
    };
    let parent = Dir::open(real.parent().unwrap_or(&real))?;
    Lister {
        since: job.since,
        report,
        count: 0,
    }
    .entry(&parent, real.file_name().unwrap_or(".".as_ref()), path)
}
