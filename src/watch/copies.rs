//! Removes what a killed command has left: its locks, and the copy of a `run`. A reboot can leave such a copy too.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::complaints::Complaints;
use crate::node::copies;
use crate::node::host::systemd;
use crate::node::proxmox::{cluster_lock, pmxcfs};

const POLL: Duration = Duration::from_secs(2);
/// For a copy that cannot be removed yet, as during a backup.
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

/// The last try at removing abandoned copies.
struct Attempt {
    tokens: BTreeSet<String>,
    at: Instant,
    /// Until the next try at the same copies.
    pause: Duration,
}

impl Attempt {
    fn at_nothing(now: Instant) -> Self {
        Self { tokens: BTreeSet::new(), at: now, pause: POLL }
    }

    /// The next try, if one is due. A copy that is newly abandoned does not wait.
    fn next(&self, tokens: BTreeSet<String>, now: Instant) -> Option<Self> {
        if !tokens.is_subset(&self.tokens) {
            return Some(Self { tokens, at: now, pause: POLL });
        }
        let is_due = !tokens.is_empty() && now >= self.at + self.pause;
        is_due.then(|| Self { tokens, at: now, pause: (self.pause + POLL).min(LONGEST_PAUSE) })
    }
}

pub fn run() -> Result<Infallible> {
    let mut complaints = Complaints::default();
    let mut last = Attempt::at_nothing(Instant::now());
    loop {
        if pmxcfs::has_quorum() {
            cluster_lock::clear_all_abandoned();
            if let Some(attempt) = last.next(copies::abandoned(), Instant::now())
                && !systemd::is_active("agentguard-reap")
            {
                // Outside the service's sandbox, in which `pct` cannot work.
                let started = systemd::run_detached("reap", &["internal", "reap"]);
                complaints.about("remove abandoned copies", started);
                last = attempt;
            }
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
        let mut last = Attempt::at_nothing(start).next(tokens(&["stuck"]), start).unwrap();
        for _ in 0..40 {
            let due = last.at + last.pause;
            assert!(last.next(tokens(&["stuck"]), due - Duration::from_millis(1)).is_none());
            last = last.next(tokens(&["stuck"]), due).unwrap();
        }
        assert_eq!(last.pause, LONGEST_PAUSE);
        assert_eq!(last.next(tokens(&["stuck", "new"]), last.at).unwrap().pause, POLL);
        assert!(last.next(tokens(&[]), last.at + LONGEST_PAUSE).is_none());
    }
}
