//! Gathers facts about the node and its containers, without changing anything.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use time::OffsetDateTime;

use agentguard_plan::judge::facts::{ActiveRules, Container, LockoutFacts, Node, StartFacts};
use agentguard_plan::judge::identity::{Identity, known_ids};
use agentguard_plan::model::container_id::ContainerId;
use agentguard_plan::model::facts::{ProxmoxRules, firewall_file};
use agentguard_plan::model::mark::Mark;
use agentguard_plan::policy::Policy;
use agentguard_pve::cluster::VmListEntry;
use agentguard_pve::container::Config;
use agentguard_pve::firewall::{
    Backend, CLUSTER_FW, Inputs, InterfaceAddress, InterfaceRoute, NodeFirewall,
};
use agentguard_pve::id::Vmid;
use agentguard_pve::property::Nic;
use agentguard_sys::{clock, files, random};

use crate::admins::AdminAccess;
use crate::node::container::{lxc, quarantine_flag};
use crate::node::filter::{leases, records};
use crate::node::host::{packages, service, surroundings};
use crate::node::netlink::route::Rtnetlink;
use crate::node::proxmox::{layer, pmxcfs, policy_store, snapshots};

/// Gathers the facts about this node, with the current policy.
pub fn node() -> Result<Node> {
    node_with(policy_store::policy())
}

/// Gathers the facts about this node, with the given policy.
pub fn node_with(policy: Policy) -> Result<Node> {
    let name = pmxcfs::node_name()?;
    let storages = pmxcfs::storages()?;
    let environment = surroundings::gather(&name, &storages)?;
    Ok(Node {
        name,
        policy,
        storages,
        environment,
        service_is_up: service::is_running(),
    })
}

/// Gathers the facts about a container on this node.
pub fn container(vmid: Vmid) -> Result<Container> {
    container_with(vmid, pmxcfs::container(vmid)?)
}

/// Returns the container with this VMID from any node in the cluster.
pub fn container_in_cluster(vmid: Vmid) -> Result<Option<Container>> {
    let Some(guest) = pmxcfs::guests()?
        .remove(&vmid)
        .filter(|guest| guest.kind == "lxc")
    else {
        return Ok(None);
    };
    let config = files::read(format!("/etc/pve/nodes/{}/lxc/{vmid}.conf", guest.node))?;
    config
        .map(|config| container_with(vmid, Config::parse(&config)))
        .transpose()
}

/// Like [`container`], but fails if the container is not guarded.
pub fn guarded_container(vmid: Vmid) -> Result<Container> {
    let container = container(vmid)?;
    require_guarded(&container)?;
    Ok(container)
}

pub fn require_guarded(container: &Container) -> Result<()> {
    let vmid = container.vmid;
    ensure!(
        container.is_guarded(),
        "CT {vmid} is not guarded; first run: agentguard enable {vmid}"
    );
    Ok(())
}

fn container_with(vmid: Vmid, config: Config) -> Result<Container> {
    let firewall = pmxcfs::read(&firewall_file(vmid))?;
    let record = records::running(vmid);
    let mut container = Container {
        vmid,
        mark: Mark::find(firewall.as_deref().unwrap_or_default()),
        firewall,
        is_quarantined: false,
        active_rules: record.map(|record| ActiveRules {
            id: record.id,
            plan: record.plan,
            chain: record.chain,
        }),
        ovs_bridges: ovs_bridges(&config)?,
        leases: leases::of(vmid),
        spare_id: ContainerId::new(vmid, random::number()?),
        config,
    };
    container.is_quarantined = container
        .readable_mark()
        .is_some_and(|mark| mark.quarantined)
        || (container.is_guarded() && quarantine_flag::is_set(vmid, &known_ids(&container)));
    Ok(container)
}

/// Returns the Open vSwitch bridges that the container's current and pending NICs use.
fn ovs_bridges(config: &Config) -> Result<BTreeSet<String>> {
    let mut network = Rtnetlink::open()?;
    let mut found = BTreeSet::new();
    for nic in Nic::all_in(&config.current).chain(Nic::all_in(&config.pending)) {
        let link = network
            .link(&nic.bridge)
            .with_context(|| format!("cannot inspect {}", nic.bridge))?;
        if link.is_some_and(|link| link.kind == "openvswitch") {
            found.insert(nic.bridge);
        }
    }
    Ok(found)
}

/// Returns the node, VMID and config of each container on the `wanted` nodes. Skips unreadable
/// configs.
fn configs(wanted: impl Fn(&str) -> bool) -> Result<impl Iterator<Item = (String, Vmid, Config)>> {
    let read = move |(vmid, VmListEntry { node, kind, .. })| {
        if kind != "lxc" || !wanted(&node) {
            return None;
        }
        let config = files::read(format!("/etc/pve/nodes/{node}/lxc/{vmid}.conf")).ok()??;
        Some((node, vmid, Config::parse(&config)))
    };
    Ok(pmxcfs::guests()?.into_iter().filter_map(read))
}

/// Returns the configs of all containers in the cluster.
pub fn all_configs() -> Result<Vec<(Vmid, Config)>> {
    Ok(configs(|_| true)?
        .map(|(_, vmid, config)| (vmid, config))
        .collect())
}

/// Returns the guarded containers on the `wanted` nodes, each with its node's name. Skips
/// containers whose files cannot be read.
pub fn guarded_in_cluster(wanted: impl Fn(&str) -> bool) -> Result<Vec<(String, Container)>> {
    let read = |(node, vmid, config)| Some((node, container_with(vmid, config).ok()?));
    Ok(configs(wanted)?
        .filter_map(read)
        .filter(|(_, container)| container.is_guarded())
        .collect())
}

/// Returns all containers in the cluster that have this hostname, ignoring case.
pub fn by_hostname(hostname: &str) -> Result<Vec<Container>> {
    pmxcfs::node_name()?;
    let mut found = Vec::new();
    for (_, vmid, config) in configs(|_| true)? {
        if config
            .current
            .get("hostname")
            .is_some_and(|name| name.eq_ignore_ascii_case(hostname))
        {
            found.push(container_with(vmid, config)?);
        }
    }
    Ok(found)
}

/// Returns the guarded containers on the named node.
pub fn guarded_on(node: &str) -> Result<Vec<Container>> {
    Ok(guarded_in_cluster(|name| name == node)?
        .into_iter()
        .map(|(_, container)| container)
        .collect())
}

/// Gathers the additional facts that are needed to evaluate a start.
pub fn start_facts(node: &Node, container: &Container) -> StartFacts {
    let mut facts = node_start_facts(node);
    add_start_facts(&mut facts, node, container);
    facts
}

/// Gathers the start facts that are the same for every container. [`add_start_facts`] completes
/// them.
pub fn node_start_facts(node: &Node) -> StartFacts {
    StartFacts {
        missing_hook_file: lxc::missing_hook_file(),
        has_quorum: pmxcfs::has_quorum(),
        chain_exists: true,
        lockout: lockout_facts(node).map_err(|error| format!("{error:#}")),
        just_rolled_back: false,
        now: OffsetDateTime::now_utc(),
    }
}

/// Overwrites the start facts that depend on the container.
pub fn add_start_facts(facts: &mut StartFacts, node: &Node, container: &Container) {
    let chain = Identity::of(container, &node.policy).policy.chain;
    facts.chain_exists = chain.is_none_or(|chain| script_exists(node, &chain));
    facts.just_rolled_back = snapshots::fresh_rollback(container.vmid).is_some();
}

pub fn script_exists(node: &Node, volume: &str) -> bool {
    node.storages
        .snippet(volume)
        .is_some_and(|path| files::io_with_timeout(&path, |path| path.metadata()).is_ok())
}

fn lockout_facts(node: &Node) -> Result<LockoutFacts> {
    let firewall = firewall(node)?;
    let AdminAccess {
        admins: who,
        ssh_ports,
    } = AdminAccess::discover(node, &[])?;
    let rules = if layer::is_loaded(&firewall) {
        ProxmoxRules::Unchecked
    } else {
        ProxmoxRules::Absent
    };
    Ok(LockoutFacts {
        firewall,
        admins: who,
        ssh_ports,
        rules,
    })
}

/// Reads and parses the node's Proxmox firewall configuration.
pub fn firewall(node: &Node) -> Result<NodeFirewall> {
    firewall_from(node, firewall_inputs(node)?)
}

/// Reads the files and host state that the node's Proxmox firewall configuration depends on.
pub fn firewall_inputs(node: &Node) -> Result<Inputs> {
    let host_fw_path = format!("/etc/pve/nodes/{}/host.fw", node.name);
    let addresses = node.environment.addresses.iter();
    let routes = node.environment.routes.iter().filter(|route| route.main);
    Ok(Inputs {
        cluster_fw: files::read(CLUSTER_FW)?,
        host_fw: files::read(&host_fw_path)?,
        host_fw_path,
        services: files::read_text("/etc/services")?,
        hostname_addresses: surroundings::resolve([&*node.name])?.0,
        interfaces: addresses
            .map(|local| InterfaceAddress {
                name: local.interface.clone(),
                address: local.network,
            })
            .collect(),
        routes: routes
            .map(|route| InterfaceRoute {
                network: route.to,
                interface: route.interface.clone(),
            })
            .collect(),
        altnames: altnames(node)?,
        nftables_installed: Path::new("/usr/libexec/proxmox/proxmox-firewall").exists(),
        nftables_version: None,
        guest_fws: Vec::new(),
        now: clock::now().try_into().unwrap_or(0),
    })
}

/// Returns pairs of an alternative interface name and its interface. Empty before PVE 9
/// (Debian 13), the first version that resolves alternative names in rules.
fn altnames(node: &Node) -> Result<Vec<(String, String)>> {
    if files::read_text("/etc/debian_version")?.starts_with("12.") {
        return Ok(Vec::new());
    }
    let interfaces: BTreeSet<_> = node
        .environment
        .addresses
        .iter()
        .map(|local| &local.interface)
        .collect();
    let mut network = Rtnetlink::open()?;
    let mut names = Vec::new();
    for interface in interfaces {
        let link = network.link(interface)?.unwrap_or_default();
        names.extend(
            link.altnames
                .into_iter()
                .map(|altname| (altname, interface.clone())),
        );
    }
    Ok(names)
}

/// Parses the firewall configuration from `inputs`. If the nftables back end is in use, also reads
/// the inputs that only it depends on.
pub fn firewall_from(node: &Node, mut inputs: Inputs) -> Result<NodeFirewall> {
    let firewall = NodeFirewall::read(&inputs);
    if firewall.backend() == Backend::Iptables {
        return Ok(firewall);
    }
    inputs.nftables_version = packages::version("proxmox-firewall")?;
    // An invalid firewall file of any one guest stops the nftables back end for the whole node.
    for (vmid, _) in pmxcfs::guests()?
        .into_iter()
        .filter(|(_, guest)| guest.node == node.name)
    {
        let path = firewall_file(vmid);
        inputs
            .guest_fws
            .extend(files::read(&path).ok().flatten().map(|bytes| (path, bytes)));
    }
    Ok(NodeFirewall::read(&inputs))
}
