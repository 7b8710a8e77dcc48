//! Migrates the state stored by earlier releases. The package runs this after an upgrade.
//!
//! Every step can be repeated. Marks need no step here: the service rewrites the mark of a running
//! container, and a start rewrites that of any other, including one restored from an old backup.

use anyhow::{Context, Result};

use agentguard_guard::node::filter::records::{self, Record};
use agentguard_guard::node::proxmox::pmxcfs;

use crate::quarantine::freezer;

/// Runs all migrations. A failure of one does not prevent the others.
pub fn migrate() -> Result<()> {
    let frozen = flag_frozen_containers().context("cannot check for frozen containers");
    // Reading the secrets converts those of release 0.2.0, so they only need to be written back.
    let secrets = pmxcfs::edit_secrets(|_| ()).context("cannot update the stored secrets");
    frozen.and(secrets)
}

/// Flags the containers that release 0.1.0 froze, so that the service keeps them frozen.
fn flag_frozen_containers() -> Result<()> {
    let running = records::recorded().into_iter().filter_map(records::running);
    let mut outcome = Ok(());
    for record in running {
        outcome = outcome.and(flag_if_frozen(&record));
    }
    outcome
}

fn flag_if_frozen(record: &Record) -> Result<()> {
    let vmid = record.plan.vmid;
    match record.init {
        Some(init) if record.plan.quarantined && freezer::is_frozen(vmid)? => {
            freezer::keep_frozen(vmid, init)
        }
        _ => Ok(()),
    }
}
