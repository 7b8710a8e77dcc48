//! The interlock, which blocks a container's traffic whenever its nftables rules are missing.
//!
//! BPF programs on the tcx hooks of each veth discard every frame that has not passed the veth's
//! netdev chains. Their links are pinned in the BPF file system, so they stay attached with no
//! process running, and nothing that is done to nftables or tc detaches them.

mod btf;
mod instructions;
mod programs;

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use aya::Ebpf;
use aya::programs::links::FdLink;
use aya::programs::tc::TcAttachOptions;
use aya::programs::{LinkOrder, SchedClassifier};

use agentguard_plan::model::facts::Link;
use agentguard_plan::render::nft::Layout;
use agentguard_pve::id::Vmid;
use agentguard_sys::bpffs;
use agentguard_sys::files::{self, private_dir};

use super::records::{self, RulesetLock};
use crate::node::container::lxc::Init;
use crate::node::container::veths::{self, Veths};
use crate::node::kernel;
use crate::node::netlink::route::Rtnetlink;
use crate::state::Location;
use programs::{ON_CONTAINER_END, ON_NODE_END, Program};

pub const BPF_FILE_SYSTEM: &str = "/sys/fs/bpf";
const DETACH_TIMEOUT: Duration = Duration::from_secs(5);

/// The reason why a node cannot use the interlock.
#[derive(Debug)]
pub enum Unsupported {
    KernelTooOld,
    NoBpfFileSystem,
    CannotLoad(anyhow::Error),
}

fn check_platform() -> Result<(), Unsupported> {
    if kernel::layout().map_err(Unsupported::CannotLoad)? == Layout::Bridge {
        return Err(Unsupported::KernelTooOld);
    }
    if !bpffs::is_mounted_at(BPF_FILE_SYSTEM) {
        return Err(Unsupported::NoBpfFileSystem);
    }
    Ok(())
}

/// Checks that the node can run all of the programs. This attaches and pins nothing.
pub fn check_support() -> Result<(), Unsupported> {
    check_platform()?;
    for program in all_programs().filter(|program| !program_pin(program).exists()) {
        load(program, |_| Ok(())).map_err(Unsupported::CannotLoad)?;
    }
    Ok(())
}

fn all_programs() -> impl Iterator<Item = &'static Program> {
    ON_NODE_END.iter().chain([&ON_CONTAINER_END])
}

fn program_pin(program: &Program) -> PathBuf {
    Location::BpfPinsDir.path().join(program.name)
}

fn container_directory(vmid: Vmid) -> PathBuf {
    Location::BpfPinsDir.path().join(vmid.to_string())
}

/// Returns the directory for a veth's pins. Its name includes the interface index, because a link
/// stays pinned after its device has been deleted.
fn veth_directory(vmid: Vmid, veth: &Link) -> PathBuf {
    container_directory(vmid).join(format!("{}-{}", veth.name, veth.index))
}

/// Loads a program into the kernel, where it stays only if `keep` pins it.
fn load(program: &Program, keep: impl FnOnce(&mut SchedClassifier) -> Result<()>) -> Result<()> {
    let mut object = Ebpf::load(&program.to_elf()?)?;
    let classifier: &mut SchedClassifier = object
        .program_mut(program.name)
        .context("the BPF object lacks its program")?
        .try_into()?;
    classifier.load()?;
    keep(classifier)
}

/// Opens a pinned program. It is loaded on its first use after the node has booted.
///
/// Returns `None` if the kernel rejects the program. The rules work without the interlock, and
/// `doctor` gives the reason.
fn open(program: &Program) -> Result<Option<SchedClassifier>> {
    let pin = program_pin(program);
    if !pin.exists() && load(program, |classifier| Ok(classifier.pin(&pin)?)).is_err() {
        return Ok(None);
    }
    Ok(Some(SchedClassifier::from_pin(pin)?))
}

/// Attaches a program to an interface in the network namespace of the calling thread.
fn attach_program(program: &Program, interface: &str, directory: &Path) -> Result<()> {
    let pin = directory.join(program.name);
    if pin.exists() {
        return Ok(());
    }
    let Some(mut classifier) = open(program)? else {
        return Ok(());
    };
    let order = TcAttachOptions::TcxOrder(LinkOrder::first());
    let link = classifier.attach_with_options(interface, program.hook, order)?;
    FdLink::try_from(classifier.take_link(link)?)?.pin(pin)?;
    Ok(())
}

fn attach_to_container_end(veth: &Link, init: Init, directory: &Path) -> Result<()> {
    // Proxmox creates both ends of a hot-plugged veth on the node, and then moves this one.
    if attach_program(&ON_CONTAINER_END, &format!("{}p", veth.name), directory).is_ok() {
        return Ok(());
    }
    init.in_network_namespace(|| {
        let peer = Rtnetlink::open()?.link_at(veth.peer.unwrap_or_default())?;
        let peer = peer.filter(|peer| peer.kind == "veth" && peer.peer == Some(veth.index));
        attach_program(
            &ON_CONTAINER_END,
            &peer.context("the other end has moved")?.name,
            directory,
        )
    })
}

fn attach_to_veth(vmid: Vmid, veth: &Link, init: Option<Init>) -> Result<()> {
    Location::BpfPinsDir.create_dir()?;
    private_dir(container_directory(vmid))?;
    let directory = private_dir(veth_directory(vmid, veth))?;
    for program in &ON_NODE_END {
        let outcome = attach_program(program, &veth.name, &directory);
        // A veth that was deleted in the meantime needs no interlock.
        if outcome.is_err() && Rtnetlink::open()?.link_at(veth.index)?.is_some() {
            return outcome
                .with_context(|| format!("cannot attach the BPF interlock to {}", veth.name));
        }
    }
    if let Some(init) = init {
        // A running guest can rename or move its end of the veth. That must not make a repair or a
        // quarantine fail.
        let _ = attach_to_container_end(veth, init, &directory);
    }
    Ok(())
}

/// Returns true if every program is attached to the veth.
pub fn is_attached(vmid: Vmid, veth: &Link) -> bool {
    all_programs().all(|program| veth_directory(vmid, veth).join(program.name).exists())
}

/// Attaches the interlock to all veths of a container, if the node supports it.
///
/// Afterwards, the veths drop all traffic unless their netdev chains are loaded. `init` is needed
/// to reach the ends inside the container.
pub fn attach(_: &RulesetLock, vmid: Vmid, veths: &Veths, init: Option<Init>) -> Result<()> {
    if check_platform().is_err() {
        return Ok(());
    }
    // Each reboot of the guest leaves the pins of a deleted veth behind.
    for entry in fs::read_dir(container_directory(vmid))
        .into_iter()
        .flatten()
        .flatten()
    {
        let index = entry
            .file_name()
            .to_string_lossy()
            .rsplit_once('-')
            .and_then(|(_, index)| index.parse().ok());
        if !veths.iter().any(|(_, veth)| Some(veth.index) == index)
            && Rtnetlink::open()?
                .link_at(index.unwrap_or_default())?
                .is_none()
        {
            fs::remove_dir_all(entry.path())?;
        }
    }
    veths
        .iter()
        .try_for_each(|(_, veth)| attach_to_veth(vmid, veth, init))
}

/// Attaches the interlock to a veth that was just created, if it belongs to a running guarded
/// container.
///
/// udev calls this, so that a NIC which is hot-plugged while the service is stopped also survives a
/// flush.
pub fn attach_to_hot_plugged(name: &str) -> Result<()> {
    let Some(vmid) = Vmid::of_veth(name).filter(|&vmid| records::exists(vmid)) else {
        return Ok(());
    };
    let ruleset = RulesetLock::take()?;
    // The record of a stopped container does not apply to a new container with the same VMID.
    let Some(record) = records::running(vmid) else {
        return Ok(());
    };
    let mut veths = veths::of(vmid)?;
    veths.retain(|(_, veth)| veth.name == name && !record.veths.contains(&veth.index));
    attach(&ruleset, vmid, &veths, record.init)
}

/// Detaches the interlock from all veths of a container, and waits until the kernel has done so.
pub fn detach(_: &RulesetLock, vmid: Vmid) -> Result<()> {
    let directory = container_directory(vmid);
    if !directory.exists() {
        return Ok(());
    }
    fs::remove_dir_all(&directory)
        .with_context(|| format!("cannot remove {}", directory.display()))?;
    // The kernel releases an unpinned link asynchronously.
    let is_running_on = |veth: &Link, program: &Program| {
        SchedClassifier::query_tcx(&veth.name, program.hook).is_ok_and(|(_, attached)| {
            attached
                .iter()
                .any(|info| info.name_as_str() == Some(program.name))
        })
    };
    let veths = veths::of(vmid)?;
    let is_detached = || {
        !veths
            .iter()
            .any(|(_, veth)| ON_NODE_END.iter().any(|it| is_running_on(veth, it)))
    };
    let detached = files::poll(DETACH_TIMEOUT, || Ok(is_detached().then_some(())))?;
    ensure!(
        detached.is_some(),
        "another process holds the links of the BPF interlock; see `bpftool link`"
    );
    Ok(())
}
