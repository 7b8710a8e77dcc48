//! The reader for JSON state files on the node's own file systems.

use std::collections::BTreeSet;
use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result};
use serde::de::DeserializeOwned;

use agentguard_plan::model::finding::Severity;

use crate::node::log::syslog;

/// The error for a state file that was read but cannot be parsed. The parser's message is omitted,
/// because it can quote a private key.
#[derive(Debug, thiserror::Error)]
#[error("the file is damaged at line {line}, column {column}")]
pub struct DamagedFile {
    line: usize,
    column: usize,
}

/// Reads a JSON file. Returns `None` only if the file does not exist.
///
/// The read has no timeout, so the path must not be on pmxcfs.
pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    let failed = || format!("cannot read {}", path.display());
    let bytes = match fs::read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        result => result.with_context(failed)?,
    };
    let parsed = serde_json::from_slice(&bytes).map_err(|error| DamagedFile {
        line: error.line(),
        column: error.column(),
    });
    parsed.map(Some).with_context(failed)
}

/// Like [`read_json`], but logs a failure and returns `None` for it. Each process logs a path only
/// once, because the service reads some files for every packet.
pub fn read_json_or_report<T: DeserializeOwned>(path: &Path) -> Option<T> {
    static REPORTED: Mutex<BTreeSet<PathBuf>> = Mutex::new(BTreeSet::new());
    read_json(path).unwrap_or_else(|error| {
        let mut reported = REPORTED.lock().unwrap_or_else(PoisonError::into_inner);
        let is_new = reported.insert(path.to_owned());
        drop(reported);
        if is_new {
            syslog::write(Severity::Warn, [format!("{error:#}")]);
        }
        None
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_damaged_file_is_an_error_and_a_missing_one_is_not() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("state.json");
        assert_eq!(read_json::<Vec<u32>>(&path).unwrap(), None);

        fs::write(&path, "[1, 2]   ").unwrap();
        assert_eq!(read_json(&path).unwrap(), Some(vec![1, 2]));

        for damaged in ["", "[1, ", "null", r#"["made-up-key"]"#] {
            fs::write(&path, damaged).unwrap();
            let error = read_json::<Vec<u32>>(&path).unwrap_err();
            assert!(error.is::<DamagedFile>());
            let error = format!("{error:#}");
            assert!(error.contains("state.json: the file is damaged"), "{error}");
            assert!(!error.contains("made-up-key"), "{error}");
        }
    }
}
