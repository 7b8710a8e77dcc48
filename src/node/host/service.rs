//! Whether `agentguard watch` runs. It holds a lock for as long as it does.

use std::fs::File;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};

use crate::node::filter::records::RUN;
use crate::sys::files::{Lock, private_dir};

pub const UNIT: &str = "agentguard.service";
const LOCK: &str = "watch.lock";

pub fn claim() -> Result<Lock> {
    Lock::take(&private_dir(RUN)?.join(LOCK), Duration::from_secs(2))?
        .with_context(|| format!("it is already running; see `systemctl status {UNIT}`"))
}

pub fn is_up() -> bool {
    File::open(Path::new(RUN).join(LOCK)).is_ok_and(|file| file.try_lock_shared().is_err())
}
