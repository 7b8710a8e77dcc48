//! A token bucket that rate-limits the work a guest can cause.

use serde::{Deserialize, Serialize};

/// The parameters of a [`TokenBucket`].
#[derive(Clone, Copy)]
pub struct Rate {
    /// The time to refill one token, in milliseconds.
    pub cost: u64,
    /// The capacity of the bucket, in tokens.
    pub burst: u64,
}

/// A token bucket. Times are in milliseconds on any monotonic clock.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TokenBucket {
    full_at: u64,
}

impl TokenBucket {
    /// Takes one token. Returns false, without changing the bucket, if it is empty.
    #[must_use]
    pub fn try_take(&mut self, rate: Rate, now: u64) -> bool {
        let full_at = self.full_at.max(now) + rate.cost;
        let has_token = full_at <= now + rate.cost * rate.burst;
        if has_token {
            self.full_at = full_at;
        }
        has_token
    }
}
