//! Provides access to the files of a container or one of its snapshots, for the lifetime of a view.
//!
//! Nothing is mounted in the node's own mount namespace.

use std::io::Read;
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::Child;
use std::time::Duration;

use anyhow::{Context, Result, bail};

use agentguard_guard::node::container::lxc::Init;
use agentguard_guard::node::proxmox::{pct, pmxcfs};
use agentguard_guard::state::Location;
use agentguard_plan::model::text::join_commas;
use agentguard_pve::container::ConfigSection;
use agentguard_pve::id::{Mac, Vmid};
use agentguard_pve::property::properties;
use agentguard_sys::run;
use agentguard_sys::transcript::Transcript;

use crate::worker::Tree;

const HELPER: &str = "/usr/share/agentguard/volume-helper";
const UNMOUNT_TIMEOUT: Duration = Duration::from_secs(330);

/// The volume helper process, which keeps the volumes mounted while it runs.
struct VolumeHelper {
    /// The process, or `None` once it has been reaped.
    child: Option<Child>,
    socket: UnixStream,
    transcript: Transcript,
}

impl VolumeHelper {
    fn stop(&mut self) -> Result<()> {
        let _ = self.socket.shutdown(Shutdown::Both);
        let Some(child) = self.child.take() else {
            return Ok(());
        };
        let output = self
            .transcript
            .wait("the volume helper", child, UNMOUNT_TIMEOUT)?;
        if !output.status.success() {
            bail!("{}", output.error_summary());
        }
        Ok(())
    }
}

impl Drop for VolumeHelper {
    fn drop(&mut self) {
        let _ = self.stop();
    }
}

/// The arguments of `pct clone`.
pub struct NewCopy<'a> {
    pub source: Vmid,
    pub snapshot: Option<&'a str>,
    pub vmid: Vmid,
    /// The MAC addresses that Proxmox should use instead of random ones.
    pub macs: &'a [Mac],
    pub options: &'a [String],
}

/// An open view of a container's files. Any volumes mounted for it are unmounted when it is
/// dropped.
pub struct View {
    pub tree: Tree,
    helper: Option<VolumeHelper>,
}

/// Returns the snapshot's directory if the container's only volume is a btrfs subvolume. It is
/// read-only already, and using it directly saves the half second in which the helper loads
/// Proxmox's code.
fn subvolume_snapshot(section: &ConfigSection, name: &str) -> Option<PathBuf> {
    let [root] = section.mounts().collect::<Vec<_>>()[..] else {
        return None;
    };
    let volume = *properties(&root.value, Some("volume"))
        .ok()?
        .get("volume")?;
    let mut path = pmxcfs::storages()
        .ok()?
        .btrfs_subvolume(volume)?
        .into_os_string();
    path.push(format!("@{name}"));
    Some(PathBuf::from(path)).filter(|path| path.is_dir())
}

impl View {
    /// Opens a running container's files as the container sees them, including its own mounts.
    pub fn inside(init: Init, section: &ConfigSection) -> Result<Self> {
        Ok(Self {
            tree: Tree::new(init.proc_file("root"), section)?,
            helper: None,
        })
    }

    /// Opens a running container's volumes directly, so that a mount made by the guest cannot hide
    /// files.
    pub fn volumes_in_use(vmid: Vmid, init: Init, section: &ConfigSection) -> Result<Self> {
        let root = format!(
            "/proc/{}/root/var/lib/lxc/{vmid}/rootfs",
            init.monitor_pid()?
        );
        Ok(Self {
            tree: Tree::new(root.into(), section)?,
            helper: None,
        })
    }

    /// Mounts a snapshot, or a stopped container if `snapshot` is `None`. `section` is the matching
    /// config section.
    pub fn mount(vmid: Vmid, snapshot: Option<&str>, section: &ConfigSection) -> Result<Self> {
        if let Some(directory) = snapshot.and_then(|name| subvolume_snapshot(section, name)) {
            return Ok(Self {
                tree: Tree::new(directory, section)?,
                helper: None,
            });
        }
        let id = vmid.to_string();
        let arguments: Vec<_> = ["view", &id].into_iter().chain(snapshot).collect();
        let view = Self::through_helper(&arguments, section, Transcript::in_memory()?);
        view.with_context(|| format!("cannot open the volumes of CT {vmid}"))
    }

    /// Runs `pct clone`, and returns a writable view of the new copy.
    pub fn of_new_copy(
        copy: &NewCopy,
        section: &ConfigSection,
        transcript: Transcript,
    ) -> Result<Self> {
        let ids = [copy.source, copy.vmid].map(|vmid| vmid.to_string());
        let macs = join_commas(copy.macs).to_uppercase();
        let mut arguments = vec![
            "clone",
            &ids[0],
            &ids[1],
            copy.snapshot.unwrap_or_default(),
            &macs,
        ];
        arguments.extend(copy.options.iter().map(String::as_str));
        Self::through_helper(&arguments, section, transcript)
    }

    fn through_helper(
        arguments: &[&str],
        section: &ConfigSection,
        transcript: Transcript,
    ) -> Result<Self> {
        let mut tree = Tree::new(Location::RuntimeDir.create_dir()?, section)?;
        let (socket, child_end) = UnixStream::pair()?;
        socket.set_read_timeout(Some(pct::LONG_TIMEOUT))?;
        let mut command = run::system("unshare");
        command
            .args(["--mount", "--propagation", "slave", HELPER])
            .args(arguments)
            .stdin(OwnedFd::from(child_end));
        let child = transcript.spawn(&mut command)?;
        drop(command);
        tree.root = format!("/proc/{}/root{}", child.id(), Location::ViewDir).into();
        let mut helper = VolumeHelper {
            child: Some(child),
            socket,
            transcript,
        };
        if let Err(error) = helper.socket.read_exact(&mut [0]) {
            helper.stop()?;
            return Err(error).context("the volume helper did not answer");
        }
        Ok(Self {
            tree,
            helper: Some(helper),
        })
    }

    /// Returns whether volumes are mounted for this view. A stopped container cannot start until
    /// they are released.
    pub fn holds_volumes(&self) -> bool {
        self.helper.is_some()
    }

    /// Closes a view that was written to. Dropping the view does the same, but ignores errors.
    pub fn close(self) -> Result<()> {
        self.helper.map_or(Ok(()), |mut helper| helper.stop())
    }
}
