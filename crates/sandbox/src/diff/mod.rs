//! The `diff` command.

pub(crate) mod states;

use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use serde::Serialize;

use agentguard_guard::gather;
use agentguard_guestfs::changes::ContainerChanges;
use agentguard_guestfs::client;
use agentguard_guestfs::compare::Compare;
use agentguard_guestfs::spool::Spool;
use agentguard_guestfs::view::View;
use agentguard_pve::id::Vmid;
use agentguard_sys::run;

use states::FileState;

/// The maximum size of a patch that is held in memory.
const MAX_PATCH_TEXT: u64 = 32 << 20;

/// Two states of a container, open for reading.
pub struct StatePair {
    vmid: Vmid,
    from: FileState,
    to: FileState,
    old: View,
    new: View,
}

/// Opens the two named states of a container for comparison.
pub fn open(vmid: Vmid, from: &str, to: &str) -> Result<StatePair> {
    let container = gather::guarded_container(vmid)?;
    let from = FileState::named(&container, from)?;
    let to = FileState::named(&container, to)?;
    ensure!(
        from != to,
        "both states are `{from}`; name two different ones"
    );
    // Open both states in parallel, because each may have to load the Proxmox Perl modules.
    let older = run::background({
        let container = container.clone();
        let from = from.clone();
        move || states::volumes(&container, &from)
    })?;
    let new = states::volumes(&container, &to);
    Ok(StatePair {
        vmid,
        from,
        to,
        old: older.recv()??,
        new: new?,
    })
}

/// The result of `diff`.
#[derive(Serialize)]
pub struct DiffResult {
    pub vmid: Vmid,
    pub from: String,
    pub to: String,
    #[serde(flatten)]
    pub changes: ContainerChanges,
}

/// The result of `diff --patch --json`.
#[derive(Serialize)]
pub struct PatchResult {
    pub vmid: Vmid,
    pub from: String,
    pub to: String,
    pub patch: String,
}

fn job(path: PathBuf, all: bool) -> Compare {
    Compare {
        path: path.into(),
        all,
        since: None,
        inputs: Vec::new(),
    }
}

fn require_complete(missing: Option<String>) -> Result<()> {
    if let Some(path) = missing {
        bail!(
            "the patch is incomplete: {path} is unreadable or larger than 128 MiB; use `agentguard cp` for it"
        );
    }
    Ok(())
}

// Each method unmounts the volumes before any output is written, because a pager can block the
// output indefinitely.
impl StatePair {
    /// Returns the changes that `compare` would list by default, or fails after `limit`.
    pub fn changes_within(self, limit: Duration) -> Result<ContainerChanges> {
        client::changes_within(
            &self.old.tree,
            &self.new.tree,
            job("/".into(), false),
            limit,
        )
    }

    /// Lists the changes below `path`.
    pub fn compare(self, path: PathBuf, all: bool) -> Result<DiffResult> {
        Ok(DiffResult {
            vmid: self.vmid,
            from: self.from.to_string(),
            to: self.to.to_string(),
            changes: client::changes(&self.old.tree, &self.new.tree, job(path, all))?,
        })
    }

    /// Writes the patch for `path` to `output`. An incomplete patch is written before the error is
    /// returned.
    pub fn write_patch(
        self,
        path: &Path,
        has_binary_data: bool,
        output: &mut impl Write,
    ) -> Result<()> {
        let mut spool = Spool::new()?;
        let missing = client::patch(
            [&self.old.tree, &self.new.tree],
            path,
            has_binary_data,
            spool.capacity,
            &mut spool.file,
        )?;
        drop(self);
        spool.replay(output)?;
        require_complete(missing)
    }

    /// Returns the complete patch for `path`.
    pub fn patch_text(self, path: &Path) -> Result<PatchResult> {
        let mut spool = Spool::new()?;
        require_complete(client::patch(
            [&self.old.tree, &self.new.tree],
            path,
            true,
            MAX_PATCH_TEXT,
            &mut spool.file,
        )?)?;
        let mut text = Vec::new();
        spool.replay(&mut text)?;
        Ok(PatchResult {
            vmid: self.vmid,
            from: self.from.to_string(),
            to: self.to.to_string(),
            patch: String::from_utf8_lossy(&text).into_owned(),
        })
    }
}
