//! Detects whether `agentguard watch` is running, by the lock that it holds.

use std::time::Duration;

use anyhow::{Context, Result};

use agentguard_plan::model::facts::SERVICE;

use crate::state::{Lock, LockGuard};

/// Takes the service's lock. Fails if another instance holds it.
pub fn take_lock() -> Result<LockGuard> {
    Lock::Service
        .take(Duration::from_secs(2))?
        .with_context(|| {
            format!("the service is already running; see `systemctl status {SERVICE}`")
        })
}

pub fn is_running() -> bool {
    Lock::Service.is_held()
}
