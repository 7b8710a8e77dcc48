//! Collects the facts. Changes nothing.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use time::OffsetDateTime;

use crate::judge::identity::has_hookscript;
use crate::model::facts::{Surroundings, firewall_file};
use crate::model::mark::Mark;
use crate::node::filter::records;
use crate::node::host::{packages, surroundings};
use crate::node::netlink::route::Rtnetlink;
use crate::node::proxmox::pmxcfs;
use crate::policy::Policy;
use crate::pve::cluster::Guest;
use crate::pve::container::{Config, Section};
use crate::pve::firewall::{Backend, CLUSTER_FW, Inputs, InterfaceAddress, NodeFirewall, Route};
use crate::pve::id::Vmid;
use crate::pve::property::Nic;
use crate::pve::storage::Storages;
use crate::sys::files;

/// What is the same for every container on the node.
pub struct Node {
    pub name: String,
    pub policy: Policy,
    pub storages: Storages,
    pub around: Surroundings,
}

impl Node {
    pub fn gather() -> Result<Self> {
        let (name, storages) = (pmxcfs::node_name()?, pmxcfs::storages()?);
        Ok(Self { name, policy: pmxcfs::policy(), around: surroundings::gather(&storages)?, storages })
    }

    pub fn firewall_inputs(&self) -> Result<Inputs> {
        let host_fw_path = format!("/etc/pve/nodes/{}/host.fw", self.name);
        let addresses = self.around.addresses.iter();
        let routes = self.around.routes.iter().filter(|route| route.main);
        Ok(Inputs {
            cluster_fw: files::read(CLUSTER_FW)?,
            host_fw: files::read(&host_fw_path)?,
            host_fw_path,
            services: files::read_text("/etc/services")?,
            hostname_addresses: surroundings::resolve([&*self.name])?.0,
            interfaces: addresses
                .map(|own| InterfaceAddress { name: own.interface.clone(), address: own.network })
                .collect(),
            routes: routes
                .map(|route| Route { network: route.to, interface: route.interface.clone() })
                .collect(),
            altnames: self.altnames()?,
            nftables_installed: Path::new("/usr/libexec/proxmox/proxmox-firewall").exists(),
            nftables_version: None,
            guest_fws: Vec::new(),
            now: OffsetDateTime::now_utc().unix_timestamp().try_into().unwrap_or(0),
        })
    }

    /// PVE 9, which runs on Debian 13, is the first to resolve them in rules.
    fn altnames(&self) -> Result<Vec<(String, String)>> {
        if files::read_text("/etc/debian_version")?.starts_with("12.") {
            return Ok(Vec::new());
        }
        let (mut network, mut names) = (Rtnetlink::open()?, Vec::new());
        for interface in BTreeSet::from_iter(self.around.addresses.iter().map(|own| &own.interface)) {
            let link = network.link(interface)?.unwrap_or_default();
            names.extend(link.altnames.into_iter().map(|altname| (altname, interface.clone())));
        }
        Ok(names)
    }

    pub fn firewall(&self) -> Result<NodeFirewall> {
        self.complete(self.firewall_inputs()?)
    }

    /// Adds what only the nftables back end depends on, if that is the one in use.
    pub fn complete(&self, mut inputs: Inputs) -> Result<NodeFirewall> {
        let firewall = NodeFirewall::read(&inputs);
        if firewall.backend() == Backend::Iptables {
            return Ok(firewall);
        }
        inputs.nftables_version = packages::version("proxmox-firewall")?;
        // One guest's bad file stops the nftables back end for the whole node.
        for (vmid, _) in pmxcfs::guests()?.into_iter().filter(|(_, guest)| guest.node == self.name) {
            let path = firewall_file(vmid);
            inputs.guest_fws.extend(files::read(&path).ok().flatten().map(|bytes| (path, bytes)));
        }
        Ok(NodeFirewall::read(&inputs))
    }
}

pub struct Container {
    pub vmid: Vmid,
    pub config: Config,
    /// Its `VMID.fw`.
    pub firewall: Option<Vec<u8>>,
    pub mark: Result<Option<Mark>, String>,
    is_flagged: bool,
}

impl Container {
    pub fn gather(vmid: Vmid) -> Result<Self> {
        Self::with_config(vmid, pmxcfs::container(vmid)?)
    }

    /// For the commands that make sense only under the guard.
    pub fn guarded(vmid: Vmid) -> Result<Self> {
        let container = Self::gather(vmid)?;
        ensure!(container.is_guarded(), "CT {vmid} is not guarded; first run: agentguard enable {vmid}");
        Ok(container)
    }

    pub fn with_config(vmid: Vmid, config: Config) -> Result<Self> {
        // Before the mark, which takes the flag's place: so one of them is always seen.
        let is_flagged = records::is_flagged_for_quarantine(vmid);
        let firewall = pmxcfs::read(&firewall_file(vmid))?;
        Ok(Self {
            vmid,
            config,
            mark: Mark::find(firewall.as_deref().unwrap_or_default()),
            firewall,
            is_flagged,
        })
    }

    pub fn is_quarantined(&self) -> bool {
        matches!(self.mark, Ok(Some(Mark { quarantined: true, .. })))
            || (self.is_guarded() && self.is_flagged)
    }

    /// `hooks/start-host` must agree.
    pub fn is_guarded(&self) -> bool {
        self.mark != Ok(None) || has_hookscript(&self.config.current) || has_hookscript(&self.config.pending)
    }
}

pub fn ovs_bridges(section: &Section) -> Result<BTreeSet<String>> {
    let (mut network, mut found) = (Rtnetlink::open()?, BTreeSet::new());
    for nic in section.numbered("net").filter_map(|entry| Nic::parse(entry).ok()) {
        let link = network.link(&nic.bridge).with_context(|| format!("cannot inspect {}", nic.bridge))?;
        found.extend(link.filter(|link| link.kind == "openvswitch").map(|_| nic.bridge));
    }
    Ok(found)
}

/// The cluster's containers, each with its node. One whose files cannot be read is left out.
pub fn containers(wanted: impl Fn(&str) -> bool) -> Result<Vec<(String, Container)>> {
    let all = pmxcfs::guests()?.into_iter().filter(|(_, guest)| guest.kind == "lxc" && wanted(&guest.node));
    let read = |(vmid, Guest { node, .. })| {
        let config = files::read(format!("/etc/pve/nodes/{node}/lxc/{vmid}.conf")).ok()??;
        Some((node, Container::with_config(vmid, Config::parse(&config)).ok()?))
    };
    Ok(all.filter_map(read).collect())
}

pub fn guarded(node: &str) -> Result<Vec<Container>> {
    let own = containers(|name| name == node)?.into_iter().map(|(_, container)| container);
    Ok(own.filter(Container::is_guarded).collect())
}
