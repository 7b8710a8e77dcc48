//! How often a guest may cause something.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy)]
pub struct Rate {
    /// Milliseconds that each use costs.
    pub cost: u64,
    /// How many uses can be saved up.
    pub burst: u64,
}

/// A token bucket. Times are milliseconds on any clock that never runs backwards.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Budget {
    full_at: u64,
}

impl Budget {
    /// Takes one use. If none is left, returns false and takes nothing.
    #[must_use]
    pub fn spend(&mut self, rate: Rate, now: u64) -> bool {
        let full_at = self.full_at.max(now) + rate.cost;
        let is_left = full_at <= now + rate.cost * rate.burst;
        if is_left {
            self.full_at = full_at;
        }
        is_left
    }
}
