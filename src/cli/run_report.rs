//! The text summary of a run, for `run` and `runs show`.

use std::path::Path;

use indicatif::HumanBytes;

use agentguard_guestfs::changes::render::{file_lines, groups, unlisted};
use agentguard_guestfs::changes::{ChangeCategory, ContainerChanges, FileChange};
use agentguard_plan::model::text::{count, display_path, join, shell_quote};
use agentguard_sandbox::run::git;
use agentguard_sandbox::run::record::{KeepReason, RunRecord};
use agentguard_sandbox::run::report::{Requests, RunReport, is_below};

/// The number of entries shown from a long list.
const MAX_LISTED: usize = 10;

/// Shortens a long list to its first entries, followed by "and N more".
fn truncate_list(items: impl IntoIterator<Item = String>, indent: &str) -> Vec<String> {
    let mut items: Vec<_> = items.into_iter().collect();
    if items.len() > MAX_LISTED + 1 {
        let more = items.drain(MAX_LISTED..).count();
        items.push(format!("{indent}and {more} more"));
    }
    items
}

/// Returns whether the change is in a dotfile of a home directory, where agents keep their state.
fn is_dotfile(change: &FileChange) -> bool {
    let in_home = change
        .path
        .strip_prefix("/home/")
        .and_then(|rest| Some(rest.split_once('/')?.1));
    change.area == ChangeCategory::Other
        && in_home
            .or(change.path.strip_prefix("/root/"))
            .is_some_and(|path| path.starts_with('.'))
}

/// Returns whether the change is to the user's files: in a repository, or under a `--copy` or
/// `--out` path.
fn is_user_change(record: &RunRecord, change: &FileChange) -> bool {
    let paths = record
        .inputs
        .iter()
        .chain(record.outputs.iter().map(|output| &output.guest));
    change.area == ChangeCategory::Repository
        || (change.area == ChangeCategory::Other && is_below(change, paths))
}

fn change_lines(record: &RunRecord, report: &RunReport, changes: &ContainerChanges) -> Vec<String> {
    let (user_changes, others): (Vec<_>, Vec<_>) = changes
        .files
        .iter()
        .partition(|change| is_user_change(record, change));
    let (dotfiles, others): (Vec<_>, Vec<_>) =
        others.into_iter().partition(|change| is_dotfile(change));
    let mut sections = Vec::new();
    if !user_changes.is_empty() {
        sections.push(("Your files".into(), file_lines(&user_changes, true)));
    }
    for commits in report
        .commits
        .chunk_by(|first, second| first.repository == second.repository)
    {
        let lines = commits
            .iter()
            .map(|commit| format!("  {}  {}", commit.id, commit.subject));
        sections.push((
            format!("Commits in {}", commits[0].repository),
            lines.collect(),
        ));
    }
    let others = ContainerChanges {
        packages: changes.packages.clone(),
        files: others.into_iter().cloned().collect(),
        ..ContainerChanges::default()
    };
    sections.extend(groups(&others, false));
    let mut lines = Vec::new();
    if sections.is_empty() {
        lines.push("  Changed: no significant files".into());
    }
    for (heading, files) in sections {
        lines.push(format!("  {heading}"));
        lines.extend(
            truncate_list(files, "  ")
                .iter()
                .map(|line| format!("  {line}")),
        );
    }
    let dotfiles = (!dotfiles.is_empty())
        .then(|| format!("{} in dotfiles", count(dotfiles.len() as u64, "change")));
    let rest = join(dotfiles.into_iter().chain(unlisted(changes)));
    if !rest.is_empty() {
        lines.push(format!("  Not listed: {rest}"));
    }
    lines
}

/// Returns a warning if changes to the user's files were discarded with the copy. Without any
/// `--out`, every change outside the dotfiles counts.
fn discard_warning(record: &RunRecord, report: &RunReport) -> Option<String> {
    let outputs = record.outputs.iter();
    let covered: Vec<_> = outputs
        .map(|output| git::covered_by(&output.guest))
        .collect();
    let matters = |change: &&FileChange| {
        is_user_change(record, change) || (record.outputs.is_empty() && !is_dotfile(change))
    };
    let files = &report.changes.as_ref().filter(|_| report.discarded)?.files;
    let lost: Vec<_> = files
        .iter()
        .filter(matters)
        .filter(|change| !is_below(change, &covered))
        .collect();
    let example = lost
        .iter()
        .find(|change| is_user_change(record, change))
        .or(lost.first())?;
    let input = record
        .inputs
        .iter()
        .find(|input| is_below(example, [*input]));
    let path = input
        .map(|input| display_path(Path::new(input)))
        .or(example.repository.clone());
    let which = if record.outputs.is_empty() {
        "The changes"
    } else {
        "Some of these changes"
    };
    Some(format!(
        "  {which} were discarded with the copy, because no --out covers them; next time add --keep, or --out {}:DIR",
        shell_quote(path.as_deref().unwrap_or("PATH"))
    ))
}

fn request_line(host: &str, requests: &Requests) -> String {
    let tokens = requests.tokens.map(|tokens| {
        format!(
            "; tokens: {} in ({} cached), {} out",
            tokens.input, tokens.cached_input, tokens.output
        )
    });
    let number = count(requests.count, "request");
    format!(
        "  With a secret: {number} to {host}, {} refused{}",
        requests.refused,
        tokens.unwrap_or_default()
    )
}

fn network_lines(report: &RunReport) -> Vec<String> {
    let mut lines = Vec::new();
    if let Some(bytes) = &report.bytes {
        lines.push(format!(
            "  Network: sent {}, received {}",
            HumanBytes(bytes.sent),
            HumanBytes(bytes.received)
        ));
    }
    if let Some(names) = report.names.as_ref().filter(|names| !names.is_empty()) {
        lines.push(format!(
            "  Names: {}",
            join(truncate_list(names.iter().cloned(), ""))
        ));
    }
    lines.extend(
        report
            .requests
            .iter()
            .map(|(host, requests)| request_line(host, requests)),
    );
    if !report.denied.is_empty() {
        let denied = report
            .denied
            .iter()
            .map(|entry| format!("{} (x{})", entry.target, entry.count));
        lines.push(format!("  Denied: {}", join(truncate_list(denied, ""))));
    }
    lines
}

/// Explains why the copy was kept, and how to recover its files and remove it.
fn kept_lines(record: &RunRecord, report: &RunReport) -> Vec<String> {
    let Some((vmid, reason)) = report.vmid.zip(report.kept.as_ref()) else {
        return Vec::new();
    };
    let first = match record.kept {
        Some(KeepReason::Quarantined) => format!("agentguard release {vmid} && "),
        Some(KeepReason::Protected) => format!("pct set {vmid} --protection 0 && "),
        _ => String::new(),
    };
    let mut lines = vec![format!(
        "agentguard: CT {vmid} is kept, because {reason}; to remove it: {first}agentguard destroy {vmid}"
    )];
    for (path, saved) in &report.salvaged {
        lines.push(format!(
            "  {path} does not survive a stop, so its files are now in {saved}"
        ));
    }
    for output in record.undelivered() {
        let mut path = display_path(Path::new(&output.guest));
        if let Some((root, saved)) = report
            .salvaged
            .iter()
            .find(|(root, _)| Path::new(&path).starts_with(root))
        {
            path = path.replacen(root, saved, 1);
        }
        let (from, to) = (
            format!("{vmid}:{path}"),
            format!("{}.recovered", output.node.display()),
        );
        lines.push(format!(
            "  to copy its work out: agentguard cp {} {}",
            shell_quote(&from),
            shell_quote(&to)
        ));
    }
    lines.push(format!(
        "  to copy any path out: agentguard cp {vmid}:PATH DIR"
    ));
    lines
}

/// Returns the lines of the summary that follow its headline.
pub fn details(record: &RunRecord, report: &RunReport) -> Vec<String> {
    let mut lines = report
        .changes
        .as_ref()
        .map(|changes| change_lines(record, report, changes))
        .unwrap_or_default();
    lines.extend(discard_warning(record, report));
    lines.extend(network_lines(report));
    // `git agentguard` reports where its own result goes.
    for copied in report.copied_out.iter().filter(|it| it.from != git::RESULT) {
        lines.push(format!(
            "  Copied out: {} to {}, {}",
            copied.from,
            copied.to,
            count(copied.entries, "item")
        ));
    }
    lines.extend(
        report
            .transcript
            .iter()
            .map(|path| format!("  Transcript: {path}")),
    );
    let notes = report
        .copied_in
        .iter()
        .chain(&report.copied_out)
        .flat_map(|copied| &copied.notes);
    lines.extend(
        notes
            .chain(&report.notes)
            .map(|note| format!("  note: {note}")),
    );
    lines.extend(
        report
            .errors
            .iter()
            .map(|error| format!("agentguard: {error}")),
    );
    lines.extend(kept_lines(record, report));
    lines
}
