//! Stores runs in `/var/lib/agentguard/runs`, one directory for each. Only root can read them.
//!
//! The directory `open` has an empty file for each run that is active or has a copy, so that the
//! service need not read the whole history.

use std::fs::{self, File};
use std::io::{BufWriter, ErrorKind};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde::Serialize;
use serde::de::DeserializeOwned;

use agentguard_guard::node::log::ledger;
use agentguard_guard::state::{self, Location, Lock, LockGuard};
use agentguard_plan::model::pending::DenialLedger;
use agentguard_sys::clock;
use agentguard_sys::files::{self, private_dir};

use super::lifecycle::expired;
use super::record::{Phase, RunRecord, VERSION};

const RECORD: &str = "run.json";
pub const REPORT: &str = "report.json";
/// The file with the source's settings that were last applied to the copy.
pub const FOLLOWED: &str = "followed.json";
/// The file with the targets that the copy was denied.
const DENIALS: &str = "pending.json";
pub const TRANSCRIPT: &str = "transcript";
const LOCK_TIMEOUT: Duration = Duration::from_secs(60);

fn root() -> PathBuf {
    Location::RunsDir.path()
}

pub fn path(number: u64, name: &str) -> PathBuf {
    root().join(number.to_string()).join(name)
}

fn open_marker(number: u64) -> PathBuf {
    root().join("open").join(number.to_string())
}

fn numbers_in(directory: &Path) -> Vec<u64> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    let mut numbers: Vec<_> = entries
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
        .collect();
    numbers.sort_unstable();
    numbers
}

/// Replaces one of a run's files atomically.
pub fn write(number: u64, name: &str, value: &impl Serialize) -> Result<()> {
    let path = path(number, name);
    let temporary = path.with_extension("tmp");
    let write = || {
        let file = File::options()
            .write(true)
            .create(true)
            .truncate(true)
            .mode(0o600)
            .open(&temporary)?;
        let mut writer = BufWriter::new(file);
        serde_json::to_writer(&mut writer, value)?;
        writer.into_inner()?.sync_data()?;
        anyhow::Ok(fs::rename(&temporary, &path)?)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

/// Reads one of a run's files. Returns `None` if the file does not exist.
pub fn read<T: DeserializeOwned>(number: u64, name: &str) -> Result<Option<T>> {
    state::read_json(&path(number, name))
}

pub fn load(number: u64) -> Result<Option<RunRecord>> {
    let record: Option<RunRecord> = read(number, RECORD)?;
    let is_newer = record
        .as_ref()
        .is_some_and(|record| record.version > VERSION);
    ensure!(
        !is_newer,
        "a newer agentguard has recorded run {number}; upgrade the package"
    );
    Ok(record)
}

/// Saves a record and syncs it to disk, because after a crash the record decides whether the copy
/// is destroyed.
pub fn save(record: &RunRecord) -> Result<()> {
    // The next container with the copy's VMID replaces its ledger. The ledger is not needed to
    // finish the run, so an error is ignored.
    if let Some(ledger) = record.copy_id().and_then(ledger::read) {
        let _ = write(record.number, DENIALS, &ledger);
    }
    write(record.number, RECORD, record)?;
    File::open(path(record.number, "."))?.sync_all()?;
    if record.phase == Phase::Finished {
        files::remove(open_marker(record.number))
    } else {
        Ok(())
    }
}

/// Returns the targets that a run's copy was denied, even if the copy no longer exists.
pub fn denials(record: &RunRecord) -> Option<DenialLedger> {
    let id = record.copy_id().filter(|_| record.phase != Phase::Finished);
    id.and_then(ledger::read)
        .or_else(|| read(record.number, DENIALS).ok()?)
}

fn load_all(numbers: Vec<u64>) -> Vec<RunRecord> {
    numbers
        .into_iter()
        .filter_map(|number| load(number).ok()?)
        .collect()
}

/// Returns all readable records, the oldest first.
pub fn all() -> Vec<RunRecord> {
    load_all(numbers_in(&root()))
}

/// Returns the runs that are active or have a copy.
pub fn open() -> Vec<RunRecord> {
    let mut records = load_all(numbers_in(&root().join("open")));
    records.retain(|record| record.phase != Phase::Finished);
    records
}

/// Returns an error for each run that may have a copy, and whose record cannot be read.
pub fn unreadable() -> Vec<anyhow::Error> {
    numbers_in(&root().join("open"))
        .into_iter()
        .filter_map(|number| load(number).err())
        .collect()
}

fn lock_history() -> Result<LockGuard> {
    let lock = Lock::RunHistory.take(LOCK_TIMEOUT)?;
    lock.context("another agentguard process is still updating the history of runs")
}

/// Stores and locks a new run. `build` receives the new run number and the open runs. No other run
/// can be added in the meantime.
pub fn add(
    build: impl FnOnce(u64, &[RunRecord]) -> Result<RunRecord>,
) -> Result<(RunRecord, LockGuard)> {
    let _lock = lock_history()?;
    // The counter outlives the history, so that a number is never used twice.
    let counter = root().join("last");
    let last = files::read_text(&counter)?
        .parse::<u64>()
        .ok()
        .max(numbers_in(&root()).pop());
    let number = last.unwrap_or(0).saturating_add(1);
    let record = build(number, &open())?;
    files::replace(counter, number.to_string().as_bytes())?;
    private_dir(root().join("open"))?;
    File::create(open_marker(number))?;
    private_dir(root().join(number.to_string()))?;
    // No other process knows of the run until its record is saved, so the lock is free.
    let lock = lock(number, Duration::ZERO)?.context("cannot lock the new run")?;
    save(&record)?;
    Ok((record, lock))
}

/// Takes a run's lock. Returns `None` if another process holds it, which is how a live run is
/// recognized.
pub fn lock(number: u64, timeout: Duration) -> Result<Option<LockGuard>> {
    Lock::Run(number).take(timeout)
}

fn size_on_disk(path: &Path) -> u64 {
    let Ok(metadata) = path.symlink_metadata() else {
        return 0;
    };
    let entries = metadata
        .is_dir()
        .then(|| fs::read_dir(path).ok())
        .flatten()
        .into_iter()
        .flatten()
        .flatten();
    metadata.blocks() * 512
        + entries
            .map(|entry| size_on_disk(&entry.path()))
            .sum::<u64>()
}

/// Deletes finished runs that exceed a retention limit, and the files of any process that died
/// before writing its record.
pub fn prune() -> Result<()> {
    if !root().exists() {
        return Ok(());
    }
    let _lock = lock_history()?;
    let sized = |record: RunRecord| {
        let size = size_on_disk(&path(record.number, "."));
        (record, size)
    };
    let mut numbers = expired(
        &all().into_iter().map(sized).collect::<Vec<_>>(),
        clock::now(),
    );
    let all = numbers_in(&root())
        .into_iter()
        .chain(numbers_in(&root().join("open")));
    numbers.extend(all.filter(|number| !path(*number, RECORD).exists()));
    for number in numbers {
        files::remove(open_marker(number))?;
        match fs::remove_dir_all(root().join(number.to_string())) {
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            result => {
                result.with_context(|| format!("cannot delete the record of run {number}"))?
            }
        }
    }
    Ok(())
}
