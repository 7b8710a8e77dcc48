//! Detects work left unfinished by a killed command or a reboot, and copies whose source's policy
//! was edited by hand.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::time::{Duration, Instant};

use anyhow::Result;

use agentguard_guard::node::host::systemd;
use agentguard_guard::node::proxmox::policy_store::PolicyFile;
use agentguard_guard::node::proxmox::{cluster_lock, pmxcfs};
use agentguard_sandbox::copies::{followers, store as copies};
use agentguard_sandbox::reap;
use agentguard_sandbox::run::store as runs;

use crate::rate_limited_log::RateLimitedLog;

const POLL: Duration = Duration::from_secs(2);
/// The longest delay between attempts to remove a copy that is busy, for example during a backup.
const MAX_BACKOFF: Duration = Duration::from_secs(60);

const PRUNE_INTERVAL: Duration = Duration::from_secs(3600);

/// The last attempt to remove abandoned copies.
struct Attempt {
    tokens: BTreeSet<String>,
    at: Instant,
    /// The delay before the same copies are tried again.
    backoff: Duration,
}

impl Attempt {
    fn empty(now: Instant) -> Self {
        Self {
            tokens: BTreeSet::new(),
            at: now,
            backoff: POLL,
        }
    }

    /// Returns the next attempt if one is due. A newly abandoned copy is tried immediately.
    fn next(&self, tokens: BTreeSet<String>, now: Instant) -> Option<Self> {
        if !tokens.is_subset(&self.tokens) {
            return Some(Self {
                tokens,
                at: now,
                backoff: POLL,
            });
        }
        let is_due = !tokens.is_empty() && now >= self.at + self.backoff;
        is_due.then(|| Self {
            tokens,
            at: now,
            backoff: (self.backoff + POLL).min(MAX_BACKOFF),
        })
    }
}

/// Detects copies that do not match the current policy. The check runs only after the policy file
/// has changed.
#[derive(Default)]
struct PolicyWatch {
    applied: Option<PolicyFile>,
    /// Counts policy changes, so that a new change is not delayed by the backoff from an earlier
    /// failure.
    generation: u64,
}

impl PolicyWatch {
    fn outdated(&mut self) -> Option<String> {
        if runs::open().is_empty() && copies::all().is_empty() {
            return None;
        }
        let policy = PolicyFile::read();
        if self.applied.as_ref() == Some(&policy) {
            return None;
        }
        if followers::any_outdated() {
            return Some(format!("policy {}", self.generation));
        }
        self.applied = Some(policy);
        self.generation += 1;
        None
    }
}

pub fn run() -> Result<Infallible> {
    let mut error_log = RateLimitedLog::default();
    let mut last = Attempt::empty(Instant::now());
    let mut policy = PolicyWatch::default();
    let mut next_prune = Instant::now();
    loop {
        if pmxcfs::has_quorum() {
            cluster_lock::clear_all_abandoned();
        }
        // This also runs without quorum, because the copy of an abandoned run must still be frozen.
        let mut work = reap::unfinished();
        work.extend(policy.outdated());
        if let Some(attempt) = last.next(work, Instant::now())
            && !systemd::is_active("agentguard-reap")
        {
            // `pct` cannot work inside the service's sandbox.
            error_log.log_err("finish abandoned runs and copies", reap::start());
            last = attempt;
        }
        if Instant::now() >= next_prune {
            error_log.log_err("prune the history of runs", runs::prune());
            next_prune = Instant::now() + PRUNE_INTERVAL;
        }
        std::thread::sleep(POLL);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tokens(all: &[&str]) -> BTreeSet<String> {
        all.iter().map(ToString::to_string).collect()
    }

    #[test]
    fn only_a_copy_that_was_tried_before_has_to_wait() {
        let start = Instant::now();
        let mut last = Attempt::empty(start)
            .next(tokens(&["stuck"]), start)
            .unwrap();
        for _ in 0..40 {
            let due = last.at + last.backoff;
            assert!(
                last.next(tokens(&["stuck"]), due - Duration::from_millis(1))
                    .is_none()
            );
            last = last.next(tokens(&["stuck"]), due).unwrap();
        }
        assert_eq!(last.backoff, MAX_BACKOFF);
        assert_eq!(
            last.next(tokens(&["stuck", "new"]), last.at)
                .unwrap()
                .backoff,
            POLL
        );
        assert!(last.next(tokens(&[]), last.at + MAX_BACKOFF).is_none());
    }
}
