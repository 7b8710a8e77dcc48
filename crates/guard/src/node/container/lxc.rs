//! A running container's init process and network namespace, and wrappers for LXC's tools.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::Write;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use serde::{Deserialize, Serialize};

use agentguard_plan::model::facts::InitProcess;
use agentguard_pve::id::Vmid;
use agentguard_pve::property::IdRange;
use agentguard_sys::process::{self, start_time, stat_field};
use agentguard_sys::{clock, namespace, run};

use super::veths;
use crate::node::netlink::route::Rtnetlink;

const DROP_IN: &str = "/usr/share/lxc/config/common.conf.d/90-agentguard.conf";
const SHIM: &str = "/usr/share/agentguard/start-host";
const NOT_RUNNING: &str = "the container is no longer running";
const LXC_TIMEOUT: Duration = Duration::from_secs(20);

/// A container's init process. The start time distinguishes it from a later process with the same
/// PID.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Init {
    pub pid: i32,
    pub started: u64,
}

impl Init {
    pub fn of(pid: i32) -> Option<Self> {
        Some(Self {
            pid,
            started: start_time(pid)?,
        })
    }

    /// Queries LXC's monitor for the container's init process. This deadlocks inside an LXC hook.
    pub fn find(vmid: Vmid) -> Result<Option<Self>> {
        Self::find_within(vmid, LXC_TIMEOUT)
    }

    /// Like [`Self::find`], with a timeout. During a start, the monitor responds only after
    /// `start-host` has run.
    pub fn find_within(vmid: Vmid, limit: Duration) -> Result<Option<Self>> {
        let info = run::capture(
            run::system("lxc-info").args(["-p", "-H", "-n", &vmid.to_string()]),
            "",
            limit,
        )?;
        Ok(info.stdout.trim().parse().ok().and_then(Self::of))
    }

    pub fn is_alive(self) -> bool {
        Self::of(self.pid) == Some(self)
    }

    pub fn age(self) -> Duration {
        // The start time is in hundredths of a second since boot on every architecture that Proxmox
        // supports.
        clock::boot_time().saturating_sub(Duration::from_millis(self.started.saturating_mul(10)))
    }

    /// Returns a pidfd that becomes readable when the container exits.
    pub fn pidfd(self) -> Result<OwnedFd> {
        let handle = process::pidfd(self.pid).ok();
        ensure!(self.is_alive(), NOT_RUNNING);
        handle.context(NOT_RUNNING)
    }

    /// Returns the PID of LXC's monitor, which is the parent of init.
    pub fn monitor_pid(self) -> Result<i32> {
        stat_field(self.pid, 4)
            .filter(|_| self.is_alive())
            .context(NOT_RUNNING)
    }

    /// Returns the UID and GID on the node that map to root in the container.
    pub fn mapped_root(self) -> Result<(u32, u32)> {
        let root_in = |map| {
            let text = fs::read_to_string(self.proc_file(map)).context(NOT_RUNNING)?;
            let root = text
                .lines()
                .filter_map(IdRange::parse)
                .find(|range| range.inside == 0);
            anyhow::Ok(
                root.context("the container has no id mapping for root")?
                    .host,
            )
        };
        Ok((root_in("uid_map")?, root_in("gid_map")?))
    }

    /// Returns the path of a file in the process's `/proc` directory.
    pub fn proc_file(self, name: &str) -> PathBuf {
        format!("/proc/{}/{name}", self.pid).into()
    }

    fn namespace(self) -> Result<File> {
        let namespace = File::open(format!("/proc/{}/ns/net", self.pid));
        ensure!(self.is_alive(), NOT_RUNNING);
        namespace.context(NOT_RUNNING)
    }

    /// Runs `work` on a thread in the container's network namespace. Sockets opened there stay in
    /// that namespace.
    pub fn in_network_namespace<T: Send>(
        self,
        work: impl FnOnce() -> Result<T> + Send,
    ) -> Result<T> {
        let target = self.namespace()?;
        std::thread::scope(|scope| {
            let thread = std::thread::Builder::new().spawn_scoped(scope, || {
                namespace::enter_network(target)
                    .context("cannot enter the container's network namespace")?;
                work()
            });
            thread?
                .join()
                .map_err(|_| anyhow!("a thread in the container's network namespace failed"))?
        })
    }

    /// Gathers facts about the process. Omits the interfaces inside the container, which only
    /// `start-host` can evaluate.
    pub fn inspect(self, vmid: Vmid) -> Result<InitProcess> {
        let mut ids = Vec::new();
        for map in ["uid_map", "gid_map"] {
            let text = fs::read_to_string(format!("/proc/{}/{map}", self.pid))
                .with_context(|| format!("cannot read the container's {map}"))?;
            ensure!(!text.is_empty(), "the container's {map} is empty");
            for line in text.lines() {
                ids.push(
                    IdRange::parse(line)
                        .with_context(|| format!("cannot parse the container's {map}"))?,
                );
            }
        }
        let shares_node_network =
            self.namespace()?.metadata()?.ino() == fs::metadata("/proc/self/ns/net")?.ino();
        let outside = veths::of(vmid)?.into_iter().map(|(_, link)| link).collect();
        Ok(InitProcess {
            ids,
            shares_node_network,
            inside: Vec::new(),
            outside,
        })
    }

    pub fn inspect_with_links(self, vmid: Vmid) -> Result<InitProcess> {
        Ok(InitProcess {
            inside: self.in_network_namespace(|| Rtnetlink::open()?.links())?,
            ..self.inspect(vmid)?
        })
    }

    /// Writes to the stderr of `lxc-start`, which Proxmox copies into the task log when a start
    /// fails.
    ///
    /// LXC discards a hook's own output. The monitor's descriptor is used because LXC would
    /// overwrite anything appended to the file through another one.
    pub fn write_monitor_stderr(self, text: &str) -> Result<()> {
        let monitor = self.monitor_pid()?;
        ensure!(monitor > 0, "LXC's monitor is gone");
        let mut stderr = process::duplicate_stderr(monitor)?;
        let text = text.to_owned();
        Ok(run::with_timeout(Duration::from_secs(2), move || {
            stderr.write_all(text.as_bytes())
        })??)
    }
}

/// Returns the path of a missing file of agentguard's LXC hook, if any.
pub fn missing_hook_file() -> Option<&'static str> {
    [DROP_IN, SHIM]
        .into_iter()
        .find(|path| !Path::new(path).exists())
}

/// Appends lines that Proxmox shows as task warnings after a successful start.
pub fn add_task_warnings(vmid: Vmid, text: &str) -> Result<()> {
    fs::create_dir_all("/run/pve")?;
    Ok(File::options()
        .append(true)
        .create(true)
        .open(format!("/run/pve/ct-{vmid}.warnings"))?
        .write_all(text.as_bytes())?)
}

/// Kills the container. Unlike `pct stop`, this does not need the config lock, which Proxmox holds
/// during hooks.
pub fn kill(vmid: Vmid) -> Result<()> {
    run::check_output(
        run::system("lxc-stop").args(["--kill", "-n", &vmid.to_string()]),
        "",
        LXC_TIMEOUT,
    )
    .map(drop)
}

/// Returns the containers whose LXC monitor is listening, which is the test that Proxmox uses. It
/// only reads `/proc`, so it cannot hang.
pub fn running() -> BTreeSet<Vmid> {
    let sockets = fs::read("/proc/net/unix").unwrap_or_default();
    let vmid = |line: &str| {
        line.split_once(" @/var/lib/lxc/")?
            .1
            .strip_suffix("/command")?
            .parse()
            .ok()
    };
    String::from_utf8_lossy(&sockets)
        .lines()
        .filter_map(vmid)
        .collect()
}
