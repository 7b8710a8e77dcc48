//! Brings the state that earlier releases stored up to date. The package runs this after an upgrade.
//!
//! Every step can be repeated. Marks need no step here: the service rewrites the mark of a running
//! container, and a start rewrites that of any other, including one restored from an old backup.

use anyhow::{Context, Result};

use agentguard_guard::node::filter::records;
use agentguard_guard::node::proxmox::pmxcfs;

use crate::quarantine::freezer;

/// Runs all migrations. A failure of one does not prevent the others.
pub fn migrate() -> Result<()> {
    let frozen = flag_frozen_containers().context("cannot check for frozen containers");
    // Reading the secrets narrows those of release 0.2.0, so writing them back completes the step.
    let secrets = pmxcfs::edit_secrets(|_| ()).context("cannot update the stored secrets");
    frozen.and(secrets)
}

/// Flags the containers that release 0.1.0 froze, so that the service keeps them frozen.
fn flag_frozen_containers() -> Result<()> {
    for record in records::recorded().into_iter().filter_map(records::running) {
        if let Some(init) = record.init
            && record.plan.quarantined
            && freezer::is_frozen(record.plan.vmid)?
        {
            freezer::keep_frozen(record.plan.vmid, init)?;
        }
    }
    Ok(())
}
