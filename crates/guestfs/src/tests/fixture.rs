//! The temporary trees and the streams that the tests work on.

use std::fmt::Debug;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use tar::{EntryType, Header};
use tempfile::TempDir;

use agentguard_sys::dir::Dir;
use agentguard_sys::fs::Owner;

use crate::limits::{TransferLimits, TransferStats};
use crate::originals::Originals;
use crate::pack::{Pack, pack};
use crate::saved::SavedEntry;
use crate::unpack::{FileOwnership, Unpack, unpack, unpack_on_node};

/// The size of a tar header, and the unit to which contents are padded.
pub const BLOCK: usize = 512;
pub const LIMITS: TransferLimits = TransferLimits {
    max_bytes: 1 << 30,
    free_space: None,
};
/// The tree's path in the simulated guest.
pub const IN_GUEST: &str = "/srv/app";

/// A temporary directory with the trees `in`, `guest` and `out`.
pub struct RoundTrip {
    directory: TempDir,
    originals: Originals,
}

pub fn stream(path: &Path) -> Vec<u8> {
    let mut stream = Vec::new();
    pack(&Pack::new(path, LIMITS), &mut stream).unwrap();
    stream
}

impl RoundTrip {
    pub fn new() -> Self {
        Self {
            directory: tempfile::tempdir().unwrap(),
            originals: Originals::default(),
        }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    pub fn job(&self, name: &str) -> Unpack {
        Unpack {
            path: self.path(name).into(),
            name: None,
            limits: LIMITS,
            take_ownership: false,
        }
    }

    pub fn shell(&self, script: &str) -> String {
        let mut shell = Command::new("sh");
        shell
            .args(["-ec", script])
            .current_dir(self.path(""))
            .env_clear()
            .env("PATH", "/usr/bin:/bin");
        let config =
            "[user]\nname = a\nemail = a@example.org\n[protocol \"file\"]\nallow = always\n";
        fs::write(self.path(".gitconfig"), config).unwrap();
        let output = shell.env("HOME", self.path("")).output().unwrap();
        assert!(
            output.status.success(),
            "{script}: {}",
            String::from_utf8_lossy(&output.stderr)
        );
        String::from_utf8_lossy(&output.stdout).into_owned()
    }

    pub fn copy_in(&mut self) -> anyhow::Result<()> {
        self.originals.add(&self.path("in"), IN_GUEST.as_ref())?;
        let owner = FileOwnership::Guest(Owner::effective());
        unpack(&self.job("guest"), owner, &stream(&self.path("in"))[..]).map(drop)
    }

    /// Unpacks `stream` on the node, and returns the transfer's notes.
    pub fn receive(&self, stream: &[u8]) -> anyhow::Result<Vec<String>> {
        Ok(unpack_on_node(&self.job("out"), IN_GUEST.as_ref(), &self.originals, stream)?.notes)
    }

    pub fn copy_out(&self) -> Vec<String> {
        self.receive(&stream(&self.path("guest"))).unwrap()
    }

    pub fn tree(&self, name: &str) -> SavedEntry {
        SavedEntry::read(&Dir::open(self.path("")).unwrap(), name.as_ref(), &mut {
            u64::MAX
        })
        .unwrap()
        .unwrap()
    }

    /// Unpacks `stream` into `guest`.
    pub fn send(&self, owner: FileOwnership, stream: &[u8]) -> anyhow::Result<TransferStats> {
        unpack(&self.job("guest"), owner, stream)
    }

    /// Unpacks `stream` into `out` on the node and into `guest`, and returns the two errors.
    pub fn errors(&self, stream: &[u8]) -> [String; 2] {
        let guest = FileOwnership::Guest(Owner::effective());
        [cause(self.receive(stream)), cause(self.send(guest, stream))]
    }

    /// Lists the entries below a directory in sorted order, each in a format of `find -printf`.
    pub fn list(&self, name: &str, format: &str) -> Vec<String> {
        let script = format!("cd {name}; find . -mindepth 1 -printf '{format}\\n' | sort");
        self.shell(&script).lines().map(String::from).collect()
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }
}

/// Returns the message of the innermost cause of an expected error.
pub fn cause<T: Debug>(result: anyhow::Result<T>) -> String {
    result.unwrap_err().root_cause().to_string()
}

/// Builds tar streams, including those that the packer would never write.
#[derive(Default)]
pub struct RawStream(Vec<u8>);

impl RawStream {
    /// Starts a stream with the top directory.
    pub fn with_top() -> Self {
        Self::default().directory("top")
    }

    /// Appends an entry without validating its path. For a link, `data` is the target.
    pub fn entry(mut self, kind: EntryType, path: &str, mode: u32, data: &str) -> Self {
        let mut header = Header::new_gnu();
        header.as_old_mut().name[..path.len()].copy_from_slice(path.as_bytes());
        let is_link = kind.is_symlink() || kind.is_hard_link();
        let (target, content) = if is_link { (data, "") } else { ("", data) };
        header.set_link_name_literal(target).unwrap();
        header.set_entry_type(kind);
        header.set_mode(mode);
        header.set_mtime(0);
        header.set_size(content.len() as u64);
        header.set_cksum();
        self.0.extend(header.as_bytes());
        self.0.extend(content.as_bytes());
        self.0.resize(self.0.len().next_multiple_of(BLOCK), 0);
        self
    }

    pub fn directory(self, path: &str) -> Self {
        self.entry(EntryType::Directory, path, 0o755, "")
    }

    pub fn file(self, path: &str, content: &str) -> Self {
        self.entry(EntryType::Regular, path, 0o644, content)
    }

    pub fn symlink(self, path: &str, target: &str) -> Self {
        self.entry(EntryType::Symlink, path, 0o777, target)
    }

    pub fn finish(mut self) -> Vec<u8> {
        self.0.extend([0; 2 * BLOCK]);
        self.0
    }
}
