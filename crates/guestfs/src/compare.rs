//! Compares two trees, and classifies the differences by importance.

use std::ffi::OsString;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use agentguard_plan::model::text::display_path;
use agentguard_sys::dir::{Dir, read_up_to};

use crate::changes::classify::{ChangedFile, categorize};
use crate::changes::{ChangeCategory, ChangeKind, ContainerChanges, FileChange, FileKind};
use crate::walk::{Difference, Timestamp, TreeEntry, walk};
use crate::{briefing, packages};

/// The maximum size of the list of changes in bytes, which is about a million entries.
const MAX_LISTED: usize = 64 << 20;

/// The parameters of a comparison.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Compare {
    pub path: OsString,
    /// Whether to also list logs, caches and files that belong to packages.
    pub all: bool,
    /// If set, only entries changed since this time are compared.
    pub since: Option<Timestamp>,
    /// The paths that the user has copied in. No change below them counts as a cache or a temporary
    /// file.
    pub inputs: Vec<OsString>,
}

/// Returns the MCP servers in Claude Code's state file. The rest of that file is rewritten at every
/// start.
fn mcp_servers(entry: Option<TreeEntry>) -> Result<Vec<Value>, ()> {
    let Some(entry) = entry else {
        return Ok(Vec::new());
    };
    let bytes = entry
        .parent
        .file(entry.name)
        .and_then(|file| read_up_to(file, 16 << 20))
        .map_err(drop)?;
    let state: Value = serde_json::from_slice(&bytes).map_err(drop)?;
    let projects = state["projects"]
        .as_object()
        .into_iter()
        .flat_map(|projects| projects.values());
    let servers = projects
        .chain([&state])
        .map(|scope| scope["mcpServers"].clone());
    Ok(servers
        .filter(|all| all.as_object().is_some_and(|all| !all.is_empty()))
        .collect())
}

/// Returns whether a difference is only agentguard's update of the briefing. Any change to the
/// file's metadata appears in `details`.
fn is_briefing_update(difference: &Difference) -> bool {
    difference.path.as_os_str() == briefing::PATH
        && difference.change == ChangeKind::Changed
        && difference.details.is_empty()
        && difference
            .new
            .is_some_and(|new| briefing::file::is_update(difference.old, new))
}

/// Compares the trees, passing each change that should be listed to `list`. Returns the package
/// changes and the counts.
pub fn compare(
    job: &Compare,
    roots: [&Dir; 2],
    mut list: impl FnMut(FileChange) -> Result<()>,
) -> Result<ContainerChanges> {
    let packages = packages::changed(roots);
    let packaged = packages::files(roots, &packages);
    let below_npm = packages::npm_directories(&packages);
    let mut changes = ContainerChanges {
        packages: if job.path == "/" {
            packages
        } else {
            Vec::new()
        },
        ..ContainerChanges::default()
    };
    let mut listed = 0;
    walk(
        roots,
        job.path.as_ref(),
        job.since,
        &mut |difference: Difference| {
            let path = display_path(difference.path);
            let kind = difference
                .new
                .or(difference.old)
                .map_or(FileKind::File, |side| side.kind());
            // dpkg lists files in /usr under /bin and /lib.
            let is_packaged = packaged.contains(&path)
                || path
                    .strip_prefix("/usr")
                    .is_some_and(|it| packaged.contains(it));
            let is_packaged = is_packaged
                || below_npm
                    .iter()
                    .any(|directory| difference.path.starts_with(directory));
            let mut area = categorize(&ChangedFile {
                path: &path,
                kind,
                starts_other_tools: path.ends_with("/.claude.json")
                    && mcp_servers(difference.old) != mcp_servers(difference.new),
                is_privileged: difference.is_privileged,
                is_packaged,
                is_in_repository: difference.repository.is_some(),
                is_input: job
                    .inputs
                    .iter()
                    .any(|input| difference.path.starts_with(input)),
            });
            if is_briefing_update(&difference) {
                area = ChangeCategory::Noise;
            }
            // An unreadable entry could be anything, and a package manager's database should change
            // only when a package does. Both are therefore listed.
            if difference.change == ChangeKind::Unread
                || (area == ChangeCategory::Package && changes.packages.is_empty())
            {
                area = area.min(ChangeCategory::Other);
            }
            changes.files_of_packages += u64::from(area == ChangeCategory::Package);
            changes.logs_and_caches += u64::from(area == ChangeCategory::Noise);
            if !job.all && !area.is_listed() {
                return Ok(());
            }
            let repository = difference.repository.map(display_path);
            listed += path.len()
                + difference
                    .details
                    .iter()
                    .chain(&repository)
                    .map(String::len)
                    .sum::<usize>();
            ensure!(
                listed <= MAX_LISTED,
                "the list of changes is longer than 64 MiB; compare a part with --path"
            );
            list(FileChange {
                path,
                change: difference.change,
                kind,
                area,
                repository,
                details: difference.details,
            })
        },
    )?;
    Ok(changes)
}
