//! Finds an agent's commits and transcripts. This runs in a worker.

use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use agentguard_plan::model::text::sanitize;
use agentguard_sys::dir::Dir;

use crate::changes::Commit;

const REFLOG_TAIL: u64 = 64 << 10;

/// Returns those of `directories` that exist below `home`, each with its full path.
pub fn transcripts(home: &Path, directories: Vec<String>) -> Vec<(String, PathBuf)> {
    let all = directories
        .into_iter()
        .map(|name| (name.clone(), home.join(name)));
    all.filter(|(_, path)| path.is_dir()).collect()
}

/// Parses `OLD NEW NAME <EMAIL> TIME ZONE\tcommit: SUBJECT`, and returns the time, the new id and
/// the subject.
fn parse_reflog_line(line: &str) -> Option<(i64, &str, &str)> {
    let (header, message) = line.split_once('\t')?;
    let (action, subject) = message.split_once(": ")?;
    if !["commit", "cherry-pick", "revert", "am"].contains(&action.split(' ').next()?) {
        return None;
    }
    Some((
        header.rsplit(' ').nth(1)?.parse().ok()?,
        header.split(' ').nth(1)?.get(..12)?,
        subject,
    ))
}

/// Returns the commits that a repository's reflog has recorded since `since`, in seconds since the
/// epoch.
pub fn commits(root: &Dir, repository: &str, since: i64) -> Vec<Commit> {
    let mut reflog = Vec::new();
    let _ = root
        .file_beneath(format!("{repository}/.git/logs/HEAD"))
        .and_then(|mut file| {
            file.seek(SeekFrom::Start(
                file.metadata()?.len().saturating_sub(REFLOG_TAIL),
            ))?;
            file.take(REFLOG_TAIL).read_to_end(&mut reflog)
        });
    let reflog = String::from_utf8_lossy(&reflog);
    let recent = reflog
        .lines()
        .filter_map(parse_reflog_line)
        .filter(|(time, ..)| *time >= since);
    recent
        .map(|(_, id, subject)| Commit {
            repository: repository.into(),
            id: sanitize(id),
            subject: sanitize(subject),
        })
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_new_commits_count_in_the_reflog() {
        let line = |message| {
            format!(
                "{} {} A B <a@example.org> 17 +0100\t{message}",
                "0".repeat(40),
                "a".repeat(40)
            )
        };
        assert_eq!(
            parse_reflog_line(&line("commit (initial): a: b")),
            Some((17, "aaaaaaaaaaaa", "a: b"))
        );
        assert_eq!(
            parse_reflog_line(&line("checkout: moving from a to b")),
            None
        );
    }
}
