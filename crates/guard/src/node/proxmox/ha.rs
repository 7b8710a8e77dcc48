//! Stops and starts a container through HA. `pct` only queues the request, so these functions wait
//! for the result.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};

use agentguard_pve::ha::{self, Resource, service_id};
use agentguard_pve::id::Vmid;
use agentguard_sys::run;

use super::pmxcfs;

const ASKING: Duration = Duration::from_secs(60);
/// The cluster and local resource managers each run every 10 s, and the node may have other guests
/// to handle.
const STOPPING: Duration = Duration::from_secs(180);
/// HA retries a failed start, on this node and then on another.
const STARTING: Duration = Duration::from_secs(300);
const PAUSE: Duration = Duration::from_millis(500);

fn read(name: &str) -> Result<String> {
    let bytes = pmxcfs::read(&format!("/etc/pve/ha/{name}"))?.unwrap_or_default();
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

/// Returns the container's HA resource, or `None` if HA does not manage it.
pub fn resource(vmid: Vmid) -> Result<Option<Resource>> {
    ha::resource(vmid, &read("resources.cfg")?, &read("manager_status")?)
        .context("cannot parse /etc/pve/ha/manager_status; see `ha-manager status`")
}

fn ask(arguments: &[&str]) -> Result<()> {
    run::succeed(run::system("ha-manager").args(arguments), "", ASKING).map(drop)
}

/// Polls the resource until `is_done` returns true or the resource has failed.
fn wait(vmid: Vmid, limit: Duration, is_done: impl Fn(&Resource) -> bool) -> Result<Resource> {
    let deadline = Instant::now() + limit;
    loop {
        let resource =
            resource(vmid)?.context("the container was removed from HA in the meantime")?;
        if is_done(&resource) || resource.has_failed() {
            return Ok(resource);
        }
        if Instant::now() >= deadline {
            bail!(
                "HA has not completed the request within {} s (state `{}`), but may still do so; see `ha-manager status`",
                limit.as_secs(),
                resource.state()
            );
        }
        std::thread::sleep(PAUSE);
    }
}

/// Stops the container immediately, as a rollback does, because a frozen or hostile guest would not
/// shut down. The requested state becomes `stopped`.
pub fn stop(vmid: Vmid) -> Result<Resource> {
    ask(&["crm-command", "stop", &service_id(vmid), "0"])?;
    wait(vmid, STOPPING, |resource| {
        resource.state() == "stopped" && !resource.should_run
    })
}

pub fn request_start(vmid: Vmid) -> Result<()> {
    ask(&["set", &service_id(vmid), "--state", "started"])
}

pub fn start(vmid: Vmid) -> Result<Resource> {
    request_start(vmid)?;
    wait(vmid, STARTING, |resource| resource.runs_on().is_some())
}
