//! `create`: from nothing to a running, verified sandbox.

use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use ipnetwork::Ipv4Network;

use super::attach::breaks_nat;
use super::labels::update_notes;
use super::verify::{ProbeResult, Targets, verify};
use super::{Steps, require_quorum};
use crate::guard::admins::AdminAccess;
use crate::guard::assess::Assessment;
use crate::guard::gather::{Container, Node};
use crate::guard::reconcile::await_leases;
use crate::judge::snapshots::ADD_STORAGE;
use crate::judge::{identity, lockout};
use crate::model::facts::{HOOKSCRIPT, POLICY_FILE, ipv4};
use crate::model::finding::{Finding, Id, Severity};
use crate::node::container::{solicit, veths};
use crate::node::filter::records::{self, running};
use crate::node::host::packages;
use crate::node::netlink::route::Rtnetlink;
use crate::node::proxmox::pct::{self, StorageStatus, option};
use crate::node::proxmox::pmxcfs;
use crate::policy::Snapshots;
use crate::pve::id::Vmid;
use crate::pve::template::newest_debian;
use crate::sys::files;

/// The keys that may log in to the node.
const NODE_KEYS: &str = "/root/.ssh/authorized_keys";
const BOOT_PATIENCE: Duration = Duration::from_secs(60);

/// What is None gets picked.
pub struct CreateOptions {
    pub vmid: Option<Vmid>,
    pub hostname: Option<String>,
    pub template: Option<String>,
    pub storage: Option<String>,
    pub disk: u32,
    pub cores: u32,
    pub memory: u32,
    pub features: String,
    pub bridge: Option<String>,
    /// None for DHCP.
    pub address: Option<Ipv4Network>,
    pub gateway: Option<Ipv4Addr>,
    pub nameserver: Option<Ipv4Addr>,
    pub firewall: Option<bool>,
    pub ssh_keys: Option<PathBuf>,
    pub verify: Option<Targets>,
}

pub struct Created {
    pub vmid: Vmid,
    /// False if it was refused.
    pub started: bool,
    pub address: Option<Ipv4Addr>,
    pub probes: Vec<ProbeResult>,
}

fn pick_vmid(node: &Node, wish: Option<Vmid>) -> Result<Vmid> {
    let guests = pmxcfs::guests()?;
    if let Some(vmid) = wish {
        ensure!(
            !guests.contains_key(&vmid),
            "the VMID {vmid} is in use; leave it out to get the next free one"
        );
        return Ok(vmid);
    }
    // A section that an earlier owner left would open its doors to the new container.
    let is_free =
        |vmid: &Vmid| !guests.contains_key(vmid) && node.policy.containers().all(|own| own != *vmid);
    let candidates = (u32::from(pct::next_id()?)..).map_while(|number| Vmid::try_from(number).ok());
    candidates.into_iter().find(is_free).context("no VMID is free")
}

fn pick_storage(node: &Node, vmid: Vmid, storages: &[StorageStatus], wish: Option<&str>) -> Result<String> {
    let needs_snapshots = node.policy.effective(vmid).snapshots == Snapshots::Required;
    let can_snapshot = |id: &str| node.storages.get(id).and_then(|storage| storage.can_snapshot());
    let mut usable = storages.iter().filter(|status| status.takes("rootdir"));

    if let Some(id) = wish {
        ensure!(
            usable.any(|status| status.storage == id),
            "the storage `{id}` takes no containers here; see `pvesm status`"
        );
        ensure!(
            !needs_snapshots || can_snapshot(id) != Some(false),
            "the storage `{id}` cannot snapshot; {ADD_STORAGE}"
        );
        return Ok(id.into());
    }
    let rank = |status: &&StorageStatus| (can_snapshot(&status.storage) == Some(true), status.avail as u64);
    let best = usable.max_by_key(rank).filter(|best| rank(best).0 || !needs_snapshots);
    Ok(best
        .with_context(|| format!("no storage here can snapshot containers; {ADD_STORAGE}"))?
        .storage
        .clone())
}

fn pick_bridge(node: &Node, wish: Option<&str>) -> Result<String> {
    let mut network = Rtnetlink::open()?;
    let defaults = node.around.routes.iter().filter(|route| route.main && route.to.prefix() == 0);
    let likely = defaults.map(|route| route.interface.as_str()).chain(["vmbr0"]);
    for name in wish.map_or_else(|| likely.collect(), |name| vec![name]) {
        if network.link(name)?.is_some_and(|link| ["bridge", "openvswitch"].contains(&&*link.kind)) {
            return Ok(name.into());
        }
    }
    bail!(
        "there is no bridge {}; name one with --bridge (`ip link show type bridge`)",
        wish.unwrap_or("vmbr0")
    )
}

fn pick_template(steps: &mut Steps, storages: &[StorageStatus]) -> Result<String> {
    let architecture = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };
    let shelves: Vec<_> =
        storages.iter().filter(|status| status.takes("vztmpl")).map(|s| &*s.storage).collect();
    let shelf = shelves.iter().find(|id| **id == "local").or(shelves.first());
    let shelf = shelf.context("no storage here takes container templates; see `pvesm status`")?;
    let mut here = Vec::new();
    for shelf in &shelves {
        here.extend(pct::pveam(&["list", shelf])?);
    }
    let pve_container = packages::version("pve-container")?;
    let at_hand = newest_debian(&here, architecture, pve_container);
    if at_hand.is_none() {
        steps.try_run("update the list of templates", "see `pveam update`", || {
            pct::pveam(&["update"]).map(drop)
        });
    }
    let offered = pct::pveam(&["available", "--section", "system"])?;
    let newest = newest_debian(offered.iter().chain(at_hand), architecture, pve_container)
        .context("Proxmox offers no Debian template; run `pveam update`, or name one with --template")?;
    if Some(newest) == at_hand {
        return Ok(newest.clone());
    }
    let (what, before) = (format!("download {newest}"), steps.done.len());
    let download = || pct::pveam(&["download", shelf, newest]).map(drop);
    match at_hand {
        None => steps.run(what, download).map(drop)?,
        Some(older) => steps.try_run(what, &format!("none needed: {older} is used instead"), download),
    }
    Ok(at_hand.filter(|_| steps.done.len() == before).cloned().unwrap_or(format!("{shelf}:vztmpl/{newest}")))
}

/// Without comments, which `pct` rejects, and without options, which were written for the node.
fn public_keys(wish: Option<&Path>) -> Result<String> {
    let path = wish.unwrap_or(Path::new(NODE_KEYS));
    let text = files::read_text(path)?;
    let keys = text
        .lines()
        .map(str::trim)
        .filter(|line| ["ssh-", "ecdsa-", "sk-"].iter().any(|kind| line.starts_with(kind)));
    let keys: String = keys.map(|key| format!("{key}\n")).collect();
    ensure!(
        !keys.is_empty(),
        "{} is missing or holds no public SSH key; name a file such as id_ed25519.pub with --ssh-key",
        path.display()
    );
    Ok(keys)
}

fn nic(steps: &mut Steps, node: &Node, options: &CreateOptions) -> Result<String> {
    let bridge = pick_bridge(node, options.bridge.as_deref())?;
    // The node's own gateway on that bridge, or else the node itself.
    let own = node.around.addresses.iter().filter(|own| own.interface == bridge);
    let mut near =
        node.around.gateway_on(&bridge).into_iter().chain(own.filter_map(|own| ipv4(own.network.ip())));
    let gateway =
        options.gateway.or(options.address.and_then(|subnet| near.find(|host| subnet.contains(*host))));
    ensure!(
        gateway.is_some() || options.address.is_none(),
        "the gateway for that address is not known; name it with --gw"
    );
    let firewall = options.firewall.unwrap_or_else(|| !breaks_nat(steps, node, &bridge, gateway));
    let ip = options.address.map_or("dhcp".into(), |address| address.to_string());
    let gw = gateway.map(|gateway| format!(",gw={gateway}")).unwrap_or_default();
    Ok(format!("name=eth0,bridge={bridge},firewall={},ip={ip}{gw}", u8::from(firewall)))
}

pub fn create(steps: &mut Steps, options: &CreateOptions) -> Result<Created> {
    let node = Node::gather()?;
    require_quorum()?;
    let vmid = pick_vmid(&node, options.vmid)?;
    let mut created = Created { vmid, started: false, address: None, probes: Vec::new() };
    let hostname = options.hostname.clone().unwrap_or(format!("agent-{vmid}"));
    let admins = AdminAccess::discover(&node, &[])?;
    let mut findings =
        lockout::judge(&node.firewall()?, &admins.who, &admins.ssh_ports, !node.policy.lockout_only_warns);
    findings.extend(node.policy.errors(vmid));
    findings.extend(identity::other_hostname(vmid, &hostname, &node.policy.effective(vmid)));
    if steps.refused_by(findings) {
        return Ok(created);
    }
    if node.policy.containers().any(|own| own == vmid) {
        let message = format!("the policy has a section [container.{vmid}] already, which will apply to it");
        let finding = Finding::warn(Id::InheritedPolicy, message).at(POLICY_FILE, None);
        steps.findings.push(finding.fix("remove that section, unless you wrote it for this container"));
    }

    let storages = pct::storages(&node.name)?;
    let storage = pick_storage(&node, vmid, &storages, options.storage.as_deref())?;
    let (nic, keys) = (nic(steps, &node, options)?, public_keys(options.ssh_keys.as_deref())?);
    let template = options.template.clone().map_or_else(|| pick_template(steps, &storages), Ok)?;
    let key_file = Path::new(records::RUN).join(format!("{vmid}.keys"));
    let mut arguments = vec![
        option("unprivileged", 1),
        option("hostname", &hostname),
        option("rootfs", format!("{storage}:{}", options.disk)),
        option("cores", options.cores),
        option("memory", options.memory),
        option("net0", &nic),
        option("ssh-public-keys", key_file.display()),
        option("hookscript", HOOKSCRIPT),
        option("tags", "agentguard"),
    ];
    arguments.extend((!options.features.is_empty()).then(|| option("features", &options.features)));
    arguments.extend(options.nameserver.map(|server| option("nameserver", server)));
    steps.run(format!("create CT {vmid} ({hostname}) on {storage} from {template}, with {nic}"), || {
        files::private_dir(records::RUN)?;
        files::replace(&key_file, keys.as_bytes())?;
        let made = pct::pct(
            "create",
            vmid,
            &Vec::from_iter([&template].into_iter().chain(&arguments).map(String::as_str)),
        );
        files::remove(&key_file).and(made)
    })?;
    let destroy = || pct::pct("destroy", vmid, &[&option("force", 1)]);
    match launch(steps, &node, vmid) {
        Ok(true) => created.started = !steps.dry_run,
        Ok(false) => return steps.run("destroy it again", destroy).map(|_| created),
        Err(error) if destroy().is_ok() => bail!("{error:#}; CT {vmid} was destroyed again"),
        Err(error) => bail!("{error:#}; CT {vmid} remains, until `pct destroy {vmid}`"),
    }
    created.address = steps.run("wait for its network", || await_network(vmid))?.flatten();
    if !steps.dry_run && created.address.is_none() {
        let fix = format!(
            "check that a DHCP server answers on its bridge, or: pct set {vmid} --net0 ...,ip=ADDRESS/PREFIX,gw=GATEWAY"
        );
        steps
            .findings
            .push(Finding::refuse(Id::NoAddress, "it runs, but got no address within a minute").fix(fix));
    } else if let Some(targets) = &options.verify {
        created.probes =
            steps.run("verify it from inside", || verify_after_boot(vmid, targets))?.unwrap_or_default();
    }
    Ok(created)
}

/// Starts the new container. False if it is refused.
fn launch(steps: &mut Steps, node: &Node, vmid: Vmid) -> Result<bool> {
    if !steps.dry_run {
        // An earlier owner of the VMID may have left this.
        records::flag_quarantine(vmid, false)?;
        let container = Container::gather(vmid)?;
        let findings = Assessment::of_start(node, &container, &container.config.current)?.findings;
        steps.findings.extend(findings.into_iter().filter(|finding| finding.severity != Severity::Note));
        if steps.findings.iter().any(Finding::refuses) {
            return Ok(false);
        }
        update_notes(steps, vmid)?;
    }
    steps.run_bare("start it", || pct::pct("start", vmid, &[])).map(|_| true)
}

/// The address of its NIC, once the guest uses it.
fn await_network(vmid: Vmid) -> Result<Option<Ipv4Addr>> {
    let stopped = || format!("it has stopped again; see `journalctl -u pve-container@{vmid}`");
    let applied = running(vmid).with_context(stopped)?;
    let ((_, veth), init) = veths::of(vmid)?.pop().zip(applied.init).with_context(stopped)?;
    let claimed = files::poll(BOOT_PATIENCE, || solicit::claimed_address(init, &veth))?;
    let configured = applied.plan.nics.iter().find_map(|nic| nic.address);
    let is_leased = claimed.is_some() && await_leases(&applied.plan, init, Duration::from_secs(5))?;
    Ok(configured.or(claimed).filter(|_| is_leased))
}

/// Its default route comes a moment after its address.
fn verify_after_boot(vmid: Vmid, targets: &Targets) -> Result<Vec<ProbeResult>> {
    let mut probes = Vec::new();
    files::poll(Duration::from_secs(6), || {
        probes = verify(vmid, targets)?;
        Ok(probes.iter().all(ProbeResult::passed).then_some(()))
    })?;
    Ok(probes)
}
