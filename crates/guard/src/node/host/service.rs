//! Detects whether `agentguard watch` is running, by the lock that it holds.

use std::fs::File;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};

use agentguard_plan::model::facts::SERVICE;
use agentguard_sys::files::{FileLock, private_dir};

use crate::node::paths::{RUN, SERVICE_LOCK};

/// Takes the service's lock. Fails if another instance holds it.
pub fn take_lock() -> Result<FileLock> {
    FileLock::take(
        &private_dir(RUN)?.join(SERVICE_LOCK),
        Duration::from_secs(2),
    )?
    .with_context(|| format!("the service is already running; see `systemctl status {SERVICE}`"))
}

pub fn is_running() -> bool {
    File::open(Path::new(RUN).join(SERVICE_LOCK)).is_ok_and(|file| file.try_lock_shared().is_err())
}
