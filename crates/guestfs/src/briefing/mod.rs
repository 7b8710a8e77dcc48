//! The briefing: a file in the guest that tells an agent which hosts its container can reach.
//!
//! `create` writes the first briefing. From then on, the service keeps it current in every guest
//! that has the file, including copies.

pub(crate) mod file;
mod text;

use std::io::Write;
use std::time::Duration;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use agentguard_guard::node::container::lxc::Init;
use agentguard_guard::node::filter::records;
use agentguard_guard::node::log::journal;
use agentguard_guard::node::proxmox::pmxcfs;
use agentguard_guard::state::Lock;
use agentguard_plan::model::event::EventKind;
use agentguard_pve::id::Vmid;
use agentguard_sys::clock;
use agentguard_sys::dir::Dir;
use agentguard_sys::run;

use crate::job::WorkerJob;
use crate::view::View;
use crate::worker::Worker;

pub use text::render;

pub const PATH: &str = "/etc/agentguard.md";

/// These timeouts are needed because a guest can make its file system hang.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(2);
const WRITE_TIMEOUT: Duration = Duration::from_secs(30);

/// What to do in a guest that has no briefing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum IfMissing {
    Create,
    Skip,
}

/// Returns whether the guest has the file, without opening it. This saves starting a worker for
/// the guests that have none.
pub fn exists(init: Init) -> bool {
    // Neither step follows a symbolic link. `Dir::has_beneath` needs `openat2`, which systemd
    // blocks in the service because of `RestrictSUIDSGID`.
    let lookup = move || {
        let etc = Dir::open(init.proc_file("root"))?.dir("etc".as_ref())?;
        etc.stat("agentguard.md".as_ref())
    };
    matches!(run::with_timeout(LOOKUP_TIMEOUT, lookup), Ok(Ok(Some(_))))
}

fn write(vmid: Vmid, if_missing: IfMissing) -> Result<()> {
    // Read the record under the lock, so that the last writer has the newest plan.
    let _lock = Lock::Briefing(vmid)
        .take(WRITE_TIMEOUT)?
        .context("another agentguard process is still writing the briefing")?;
    let (init, plan) = records::running(vmid)
        .and_then(|record| Some((record.init?, record.plan)))
        .context("the container is not running")?;
    // The files of a quarantined container are evidence.
    if plan.quarantined {
        return Ok(());
    }
    let work = move || {
        let view = View::inside(init, &pmxcfs::container(vmid)?.current)?;
        let mut worker = Worker::start(&view.tree, WorkerJob::WriteBriefing(if_missing))?;
        // A long allowlist would not fit into the job's command-line argument.
        let sent = worker
            .socket
            .write_all(render(&plan.at(clock::now())).as_bytes());
        worker.finish::<()>()?;
        Ok(sent?)
    };
    run::with_timeout(WRITE_TIMEOUT, work).flatten()
}

/// Writes the first briefing into a running container. If the file exists, its other lines are
/// kept.
pub fn create(vmid: Vmid) -> Result<()> {
    write(vmid, IfMissing::Create)
}

/// Updates the briefing of a running container, if it has one. A failure is only logged, because
/// the briefing grants nothing.
pub fn update(vmid: Vmid) {
    let Some(init) = records::running(vmid).and_then(|record| record.init) else {
        return;
    };
    if exists(init)
        && let Err(error) = write(vmid, IfMissing::Skip)
        && init.is_alive()
    {
        let message = format!("the container's briefing is not up to date: {error:#}");
        journal::record(vmid, EventKind::Policy, &message);
    }
}
