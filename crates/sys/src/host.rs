//! The identity of this machine.

use anyhow::Result;

/// Returns the kernel's host name as lossy UTF-8.
pub fn name() -> Result<String> {
    Ok(nix::unistd::gethostname()?.to_string_lossy().into_owned())
}
