//! Reads and writes the policy file together with its history, which shows whether the file was
//! truncated.

use std::cell::RefCell;

use anyhow::{Result, anyhow, bail, ensure};
use serde::{Deserialize, Serialize};

use agentguard_plan::model::facts::POLICY_FILE;
use agentguard_plan::model::finding::{Finding, Id};
use agentguard_plan::model::secret::Secrets;
use agentguard_plan::policy::{Policy, PolicyHistory, TrackedPolicy, temporary};
use agentguard_sys::files::{self, MAX_SIZE};

use super::cluster_lock::{self, ClusterLock};
use super::pmxcfs::{self, require_quorum};
use crate::state::POLICY_HISTORY_FILE;

const VERSION: u32 = 1;
const LOCK: &str = "agentguard-policy";

/// The contents of the history file. All nodes share it, so that a change made by a command on one
/// node is not mistaken for a truncation on another.
#[derive(Serialize, Deserialize)]
struct HistoryFile {
    version: u32,
    #[serde(flatten)]
    history: PolicyHistory,
}

#[derive(Deserialize)]
struct Versioned {
    version: u32,
}

fn damaged_history(problem: String) -> Box<Finding> {
    let fix = format!("check that {POLICY_FILE} is complete, then: rm {POLICY_HISTORY_FILE}");
    Box::new(
        Finding::refuse(Id::Policy, problem)
            .at(POLICY_HISTORY_FILE, None)
            .fix(fix),
    )
}

fn parse_history(bytes: Option<&[u8]>) -> Result<PolicyHistory, Box<Finding>> {
    let Some(bytes) = bytes else {
        return Ok(PolicyHistory::default());
    };
    if serde_json::from_slice::<Versioned>(bytes).is_ok_and(|stored| stored.version > VERSION) {
        let finding = Finding::refuse(
            Id::Policy,
            format!("a newer agentguard wrote {POLICY_HISTORY_FILE}"),
        );
        return Err(Box::new(
            finding
                .at(POLICY_HISTORY_FILE, None)
                .fix("upgrade this node to that version of agentguard"),
        ));
    }
    match serde_json::from_slice::<HistoryFile>(bytes) {
        Ok(stored) if stored.version == VERSION => Ok(stored.history),
        _ => Err(damaged_history(format!("{POLICY_HISTORY_FILE} is damaged"))),
    }
}

fn encode_history(history: &PolicyHistory) -> Result<Vec<u8>> {
    let encode = |history| {
        serde_json::to_vec(&HistoryFile {
            version: VERSION,
            history,
        })
    };
    let mut bytes = encode(history.clone())?;
    if bytes.len() > MAX_SIZE {
        bytes = encode(history.only_restrictions())?;
    }
    ensure!(
        bytes.len() <= MAX_SIZE,
        "{POLICY_HISTORY_FILE} would be larger than 1 MiB; shorten the policy's lists"
    );
    Ok(bytes)
}

fn write_history(history: &PolicyHistory) -> Result<()> {
    let bytes = encode_history(history)?;
    let stored = files::read(POLICY_HISTORY_FILE)?;
    let is_unneeded = stored.is_none() && *history == PolicyHistory::default();
    if is_unneeded || stored.as_ref() == Some(&bytes) {
        Ok(())
    } else {
        files::replace(POLICY_HISTORY_FILE, &bytes)
    }
}

/// A consistent view of the policy file and its history.
#[derive(Clone, Debug)]
struct PolicySnapshot {
    policy: TrackedPolicy,
    /// The stored history. If it is unreadable, the file is not modified, and `policy` has an empty
    /// history.
    stored: Result<PolicyHistory, Box<Finding>>,
}

/// The content of the history file, or why it cannot be read.
type HistoryBytes = Result<Option<Vec<u8>>, String>;

thread_local! {
    /// A cache of the last snapshot. The service reads both files for each container, and comparing
    /// them parses the policy several times.
    static LAST_READ: RefCell<Option<(HistoryBytes, PolicySnapshot)>> = const { RefCell::new(None) };
}

impl PolicySnapshot {
    /// Builds a snapshot from the policy file and its history, or returns the cached one if neither
    /// has changed.
    fn of(file: Option<Vec<u8>>, history: HistoryBytes) -> Self {
        LAST_READ.with_borrow_mut(|last| {
            if let Some((last_history, snapshot)) = last
                && *last_history == history
                && snapshot.policy.file == file
            {
                return snapshot.clone();
            }
            let stored = history
                .clone()
                .map_err(damaged_history)
                .and_then(|bytes| parse_history(bytes.as_deref()));
            let policy =
                TrackedPolicy::new(file, stored.as_ref().unwrap_or(&PolicyHistory::default()));
            last.insert((history, Self { policy, stored })).1.clone()
        })
    }

    fn read() -> Result<Self> {
        let mut history = files::read(POLICY_HISTORY_FILE);
        let mut file = None;
        // Readers take no lock, so a command may write both files between the two reads.
        for _ in 0..5 {
            file = pmxcfs::read(POLICY_FILE)?;
            let earlier = std::mem::replace(&mut history, files::read(POLICY_HISTORY_FILE));
            if earlier.ok().as_ref() == history.as_ref().ok() {
                break;
            }
        }
        let mut snapshot = Self::of(file, history.map_err(|error| format!("{error:#}")));
        if !snapshot.policy.lost().is_empty()
            && let Ok(guests) = pmxcfs::guests()
        {
            snapshot
                .policy
                .forget_destroyed(|vmid| guests.contains_key(&vmid));
        }
        Ok(snapshot)
    }

    /// Returns the policy with the history of `settled`, unless another process has recorded a
    /// later one.
    fn with_history_of(&self, settled: &Self) -> TrackedPolicy {
        let history = match &self.stored {
            Ok(stored) if self.stored != settled.stored && self.policy != settled.policy => stored,
            _ => &settled.policy.history,
        };
        TrackedPolicy {
            file: self.policy.file.clone(),
            history: history.clone(),
        }
    }

    fn needs_write(&self, new: &TrackedPolicy) -> bool {
        let is_current = |stored: &PolicyHistory| {
            encode_history(stored).ok() == encode_history(&new.history).ok()
        };
        new.file != self.policy.file || self.stored.as_ref().is_ok_and(|stored| !is_current(stored))
    }
}

/// Reads the policy for a command that may edit it. A damaged history does not prevent that.
pub fn read() -> Result<TrackedPolicy> {
    Ok(PolicySnapshot::read()?.policy)
}

/// Like [`read`], but fails if the history cannot be read, because then nothing is known about lost
/// settings.
pub fn read_with_history() -> Result<TrackedPolicy> {
    let PolicySnapshot { policy, stored } = PolicySnapshot::read()?;
    match stored {
        Ok(_) => Ok(policy),
        Err(finding) => bail!("{}; {}", finding.message, finding.fix.unwrap_or_default()),
    }
}

/// Changes the policy under the cluster's lock. Takes no lock and writes nothing if nothing
/// changes.
pub fn update(change: impl Fn(&TrackedPolicy) -> Result<TrackedPolicy>) -> Result<()> {
    write(|old| change(&old.policy))
}

fn write(change: impl Fn(&PolicySnapshot) -> Result<TrackedPolicy>) -> Result<()> {
    cluster_lock::clear_abandoned(LOCK);
    let old = PolicySnapshot::read()?;
    if !old.needs_write(&change(&old)?) {
        return Ok(());
    }
    require_quorum()?;
    let _lock = ClusterLock::take(LOCK)?;
    let old = PolicySnapshot::read()?;
    let new = change(&old)?;
    let write_history = |history: &PolicyHistory| {
        if old.stored.is_ok() {
            write_history(history)
        } else {
            Ok(())
        }
    };
    if let Some(content) = new.file.as_ref().filter(|_| new.file != old.policy.file) {
        encode_history(&new.history)?;
        // This order keeps the two files consistent if the process is killed between the writes.
        write_history(&old.policy.history.before_writing(&new.history))?;
        files::replace(POLICY_FILE, content)?;
    }
    write_history(&new.history)
}

/// Updates the history after a manual edit, so that a later truncation is detected.
pub fn record_history() -> Result<()> {
    update(|policy| Ok(policy.clone()))
}

/// The current policy file and the secrets that it may reference, or the reason why they cannot be
/// read.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PolicyFile(Result<Contents, Box<Finding>>);

#[derive(Clone, Debug)]
struct Contents {
    snapshot: PolicySnapshot,
    secrets: Result<Secrets, String>,
}

/// Recording the history does not change the policy, so the stored history is not compared.
impl PartialEq for Contents {
    fn eq(&self, other: &Self) -> bool {
        self.snapshot.policy == other.snapshot.policy && self.secrets == other.secrets
    }
}

impl Eq for Contents {}

impl PolicyFile {
    pub fn read() -> Self {
        let snapshot = match PolicySnapshot::read() {
            Ok(PolicySnapshot {
                stored: Err(finding),
                ..
            }) => return Self(Err(finding)),
            Ok(snapshot) => snapshot,
            Err(error) => {
                let finding =
                    Finding::refuse(Id::Policy, format!("{error:#}")).at(POLICY_FILE, None);
                let fix = "repair or remove the file; `man agentguard.toml` describes it";
                return Self(Err(Box::new(finding.fix(fix))));
            }
        };
        let secrets = if String::from_utf8_lossy(snapshot.policy.bytes()).contains("secrets") {
            pmxcfs::secrets().map(|store| store.without_values())
        } else {
            Ok(Secrets::new())
        };
        Self(Ok(Contents {
            snapshot,
            secrets: secrets.map_err(|error| format!("{error:#}")),
        }))
    }

    /// Records this content in the history, even if an editor is rewriting the file in the
    /// meantime.
    pub fn record_history(&self) -> Result<()> {
        let Ok(settled) = &self.0 else { return Ok(()) };
        write(|current| Ok(current.with_history_of(&settled.snapshot)))
    }

    /// Removes the temporary entries that have expired at `now`. Does nothing if the file no longer
    /// has this content, because an editor may be rewriting it.
    pub fn remove_expired(&self, now: i64) -> Result<()> {
        let Ok(settled) = &self.0 else { return Ok(()) };
        write(|current| {
            let policy = current.with_history_of(&settled.snapshot);
            if policy.file != settled.snapshot.policy.file {
                return Ok(policy);
            }
            policy
                .edit(|file| {
                    file.map(|it| temporary::without_expired(it, now))
                        .transpose()
                })
                .map_err(|problem| anyhow!("cannot edit {POLICY_FILE}: {problem}"))
        })
    }

    /// Parses the policy. An unreadable file yields a broken policy, not the default one.
    pub fn parse(&self) -> Policy {
        match &self.0 {
            Ok(Contents { snapshot, secrets }) => {
                let mut policy = snapshot.policy.parse();
                policy.secrets = secrets.clone().unwrap_or_default();
                policy.secrets_error = secrets.clone().err();
                policy
            }
            Err(finding) => Policy::broken((**finding).clone()),
        }
    }
}

pub fn policy() -> Policy {
    PolicyFile::read().parse()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn snapshot(file: &str, stored: &PolicyHistory) -> PolicySnapshot {
        PolicySnapshot::of(Some(file.into()), Ok(Some(encode_history(stored).unwrap())))
    }

    #[test]
    fn only_a_damaged_history_may_be_removed() {
        let fix = |text: &str| {
            parse_history(Some(text.as_bytes()))
                .unwrap_err()
                .fix
                .unwrap()
                .to_string()
        };
        assert!(fix("{").contains("rm /") && fix(r#"{"version":1}"#).contains("rm /"));
        let newer = fix(r#"{"version":2,"seen":{}}"#);
        assert!(
            newer.contains("upgrade this node") && !newer.contains("rm /"),
            "{newer}"
        );
    }

    #[test]
    fn the_settled_content_is_recorded_unless_a_command_came_later() {
        let strict = "[defaults]\negress = 'none'\n";
        let settled = snapshot(strict, &PolicyHistory::default());
        let recorded = snapshot("", &PolicyHistory::default()).with_history_of(&settled);
        assert_eq!(
            (recorded.bytes(), &recorded.history),
            (&b""[..], &settled.policy.history)
        );
        assert_eq!(snapshot("", &recorded.history).policy.lost().len(), 1);
        assert_eq!(snapshot(strict, &recorded.history).policy.lost(), []);

        let other = "[defaults]\nkeep = 2\n";
        let later = snapshot(other, &PolicyHistory::default()).policy.history;
        assert_eq!(
            snapshot(other, &later).with_history_of(&settled).history,
            later
        );
    }
}
