//! Stops and starts a container through HA. `pct` only queues the request, so these functions wait
//! for the result.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};

use agentguard_pve::ha::{self, HaResource, service_id};
use agentguard_pve::id::Vmid;
use agentguard_sys::run;

use super::pmxcfs;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(60);
/// How long HA may take to carry out a request. The cluster and local resource managers each run
/// every 10 s, and the node may have other guests to handle.
const STOP_TIMEOUT: Duration = Duration::from_secs(180);
/// HA retries a failed start, on this node and then on another.
const START_TIMEOUT: Duration = Duration::from_secs(300);
const POLL_INTERVAL: Duration = Duration::from_millis(500);

fn read(name: &str) -> Result<String> {
    let bytes = pmxcfs::read(&format!("/etc/pve/ha/{name}"))?.unwrap_or_default();
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

/// Returns the container's HA resource, or `None` if HA does not manage it.
pub fn resource(vmid: Vmid) -> Result<Option<HaResource>> {
    ha::resource(vmid, &read("resources.cfg")?, &read("manager_status")?)
        .context("cannot parse /etc/pve/ha/manager_status; see `ha-manager status`")
}

fn ha_manager(arguments: &[&str]) -> Result<()> {
    run::check_output(
        run::system("ha-manager").args(arguments),
        "",
        REQUEST_TIMEOUT,
    )
    .map(drop)
}

/// Polls the resource until `is_done` returns true or the resource has failed.
fn wait(vmid: Vmid, limit: Duration, is_done: impl Fn(&HaResource) -> bool) -> Result<HaResource> {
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
        std::thread::sleep(POLL_INTERVAL);
    }
}

/// Stops the container immediately, as a rollback does, because a frozen or hostile guest would not
/// shut down. The requested state becomes `stopped`.
pub fn stop(vmid: Vmid) -> Result<HaResource> {
    ha_manager(&["crm-command", "stop", &service_id(vmid), "0"])?;
    wait(vmid, STOP_TIMEOUT, |resource| {
        resource.state() == "stopped" && !resource.should_run
    })
}

pub fn request_start(vmid: Vmid) -> Result<()> {
    ha_manager(&["set", &service_id(vmid), "--state", "started"])
}

pub fn start(vmid: Vmid) -> Result<HaResource> {
    request_start(vmid)?;
    wait(vmid, START_TIMEOUT, |resource| resource.runs_on().is_some())
}
