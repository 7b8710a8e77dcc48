//! Edits a guest's configuration files, and records what it creates so that it can be removed.

use std::collections::BTreeSet;
use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use agentguard_guard::node::placeholders::DIRECTORY;
use agentguard_plan::model::text::display_path;
use agentguard_sys::dir::{Dir, read_up_to};

const MAX_FILE: u64 = 16 << 20;
const MAX_ENTRIES: usize = 10_000;

/// Returns the path of a file in agentguard's own directory in the guest.
pub fn own_path(name: &str) -> String {
    format!("{DIRECTORY}/{name}")
}

fn try_read(path: &Path) -> io::Result<Vec<u8>> {
    let file = Dir::open("/")?.file_beneath(path);
    match file.and_then(|file| read_up_to(file, MAX_FILE)) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
        other => other,
    }
}

/// Reads a file. A file that is missing or unreadable is treated as empty.
pub fn read(path: impl AsRef<Path>) -> Vec<u8> {
    try_read(path.as_ref()).unwrap_or_default()
}

/// Like [`read`], for text that is only searched and never written back.
pub fn read_text(path: impl AsRef<Path>) -> String {
    String::from_utf8_lossy(&read(path)).into_owned()
}

/// Returns the sorted paths of a directory's entries.
pub fn entries(directory: impl AsRef<Path>) -> Vec<PathBuf> {
    let directory = directory.as_ref();
    let names = Dir::open(directory).and_then(|dir| dir.names(MAX_ENTRIES));
    let names = names.unwrap_or_default();
    names.iter().map(|name| directory.join(name)).collect()
}

/// Returns the paths that exist, with symbolic links resolved and without duplicates.
pub fn existing(paths: &[&str]) -> BTreeSet<PathBuf> {
    paths.iter().flat_map(fs::canonicalize).collect()
}

/// Replaces a file atomically. An existing file keeps its owner and mode, and a new one gets `mode`.
fn replace(path: &Path, content: &[u8], mode: u32) -> io::Result<()> {
    let real = fs::canonicalize(path).unwrap_or(path.into());
    let partial = real.with_extension("agentguard-partial");
    let _ = fs::remove_file(&partial);
    let write = || {
        let mut options = File::options();
        let mut file = options
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(&partial)?;
        file.write_all(content)?;
        let old = real.metadata().ok();
        if let Some(old) = &old {
            fchown(&file, Some(old.uid()), Some(old.gid()))?;
        }
        file.set_permissions(old.map_or(Permissions::from_mode(mode), |old| old.permissions()))?;
        fs::rename(&partial, &real)
    };
    write().inspect_err(|_| {
        let _ = fs::remove_file(&partial);
    })
}

/// Makes changes to the guest's files, and collects the failures.
pub struct GuestEditor {
    /// The directories and shared files that did not exist until agentguard needed them.
    created: BTreeSet<PathBuf>,
    failures: Vec<String>,
}

impl GuestEditor {
    pub fn open() -> Self {
        let record = read_text(own_path("created"));
        Self {
            created: record.lines().map(PathBuf::from).collect(),
            failures: Vec::new(),
        }
    }

    /// Records the failure, if any, of a change to `path`.
    pub fn report(&mut self, path: &Path, result: io::Result<()>) {
        if let Err(error) = result {
            self.failures
                .push(format!("{}: {error}", display_path(path)));
        }
    }

    fn write(&mut self, path: &Path, content: &[u8], mode: u32) -> io::Result<()> {
        let parent = path.parent().unwrap_or(path);
        let missing = parent.ancestors().take_while(|path| !path.exists());
        self.created.extend(missing.map(PathBuf::from));
        fs::create_dir_all(parent)?;
        replace(path, content, mode)
    }

    /// Applies `change` to a file that belongs to the guest. A missing file is treated as empty.
    pub fn edit(&mut self, path: impl AsRef<Path>, change: impl FnOnce(&[u8]) -> Vec<u8>) {
        let path = path.as_ref();
        let result = try_read(path).and_then(|old| {
            let new = change(&old);
            if new == old {
                return Ok(());
            }
            if !path.exists() {
                self.created.insert(path.into());
            }
            self.write(path, &new, 0o644)
        });
        self.report(path, result);
    }

    /// Writes a file that belongs to agentguard, or removes it if `content` is empty.
    pub fn put(&mut self, path: impl AsRef<Path>, content: &str, mode: u32) {
        let path = path.as_ref();
        if content.is_empty() {
            self.remove(path);
        } else if read(path) != content.as_bytes() {
            let result = self.write(path, content.as_bytes(), mode);
            self.report(path, result);
        }
    }

    /// Removes a file or a symbolic link, if it exists.
    pub fn remove(&mut self, path: &Path) {
        if path.symlink_metadata().is_ok() {
            self.report(path, fs::remove_file(path));
        }
    }

    /// Saves the record of created paths or, after a removal, deletes those that are now empty.
    pub fn finish(mut self, is_removal: bool) -> Result<()> {
        if is_removal {
            self.remove(own_path("created").as_ref());
            let _ = fs::remove_dir(DIRECTORY);
            for path in self.created.iter().rev() {
                let is_empty_file = path
                    .symlink_metadata()
                    .is_ok_and(|file| file.is_file() && file.len() == 0);
                let _ = if is_empty_file {
                    fs::remove_file(path)
                } else {
                    fs::remove_dir(path)
                };
            }
        } else {
            let paths = self.created.iter().filter_map(|path| path.to_str());
            let record: String = paths.flat_map(|path| [path, "\n"]).collect();
            self.put(own_path("created"), &record, 0o644);
        }
        ensure!(
            self.failures.is_empty(),
            "cannot update these files in the container: {}",
            self.failures.join("; ")
        );
        Ok(())
    }
}
