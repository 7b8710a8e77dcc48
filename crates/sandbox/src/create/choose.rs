//! Chooses what the admin left open.

use std::net::Ipv4Addr;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use ipnetwork::Ipv4Network;

use agentguard_admin::change::settings::breaks_nat;
use agentguard_admin::change::steps::Steps;
use agentguard_guard::gather;
use agentguard_guard::node::host::packages;
use agentguard_guard::node::netlink::route::Rtnetlink;
use agentguard_guard::node::proxmox::pct::{self, StorageStatus};
use agentguard_plan::judge::facts::Node;
use agentguard_plan::judge::snapshots::ADD_STORAGE;
use agentguard_plan::model::facts::ipv4;
use agentguard_plan::model::finding::{Finding, Id};
use agentguard_pve::container::Config;
use agentguard_pve::property::Nic;
use agentguard_pve::template::newest_debian;
use agentguard_sys::files;

use super::options::CreateOptions;

/// The keys that may log in to the node.
const NODE_KEYS: &str = "/root/.ssh/authorized_keys";

pub fn pick_storage(
    node: &Node,
    needs_snapshots: bool,
    storages: &[StorageStatus],
    asked: Option<&str>,
) -> Result<String> {
    let can_snapshot = |id: &str| {
        node.storages
            .get(id)
            .and_then(|storage| storage.can_snapshot())
    };
    let mut usable = storages.iter().filter(|status| status.takes("rootdir"));

    if let Some(id) = asked {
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
    let rank = |status: &&StorageStatus| {
        (
            can_snapshot(&status.storage) == Some(true),
            status.avail as u64,
        )
    };
    let best = usable
        .max_by_key(rank)
        .filter(|best| rank(best).0 || !needs_snapshots);
    Ok(best
        .with_context(|| format!("no storage here can snapshot containers; {ADD_STORAGE}"))?
        .storage
        .clone())
}

fn pick_bridge(node: &Node, asked: Option<&str>) -> Result<String> {
    let mut network = Rtnetlink::open()?;
    let defaults = node
        .around
        .routes
        .iter()
        .filter(|route| route.main && route.to.prefix() == 0);
    let likely = defaults
        .map(|route| route.interface.as_str())
        .chain(["vmbr0"]);
    for name in asked.map_or_else(|| likely.collect(), |name| vec![name]) {
        if network
            .link(name)?
            .is_some_and(|link| ["bridge", "openvswitch"].contains(&&*link.kind))
        {
            return Ok(name.into());
        }
    }
    bail!(
        "there is no bridge {}; name one with --bridge (`ip link show type bridge`)",
        asked.unwrap_or("vmbr0")
    )
}

pub fn pick_template(steps: &mut Steps, storages: &[StorageStatus]) -> Result<String> {
    let architecture = if cfg!(target_arch = "aarch64") {
        "arm64"
    } else {
        "amd64"
    };
    let stores: Vec<_> = storages
        .iter()
        .filter(|status| status.takes("vztmpl"))
        .map(|s| &*s.storage)
        .collect();
    let store = stores.iter().find(|id| **id == "local").or(stores.first());
    let store = store.context("no storage here takes container templates; see `pvesm status`")?;
    let mut here = Vec::new();
    for store in &stores {
        here.extend(pct::pveam(&["list", store])?);
    }
    let pve_container = packages::version("pve-container")?;
    let at_hand = newest_debian(&here, architecture, pve_container);
    if at_hand.is_none() {
        // The list that came with Proxmox may still do.
        steps.try_run(
            "update the list of templates",
            "see /var/log/pveam.log",
            pct::update_templates,
        );
    }
    let offered = pct::pveam(&["available", "--section", "system"])?;
    let newest = newest_debian(offered.iter().chain(at_hand), architecture, pve_container)
        .context(
            "Proxmox offers no Debian template; run `pveam update`, or name one with --template",
        )?;
    if Some(newest) == at_hand {
        return Ok(newest.clone());
    }
    let what = format!("download {newest}");
    let before = steps.done.len();
    let download = || pct::pveam(&["download", store, newest]).map(drop);
    match at_hand {
        None => steps.run(what, download).map(drop)?,
        Some(older) => steps.try_run(
            what,
            &format!("none needed: {older} is used instead"),
            download,
        ),
    }
    let is_downloaded = steps.done.len() > before;
    Ok(match at_hand {
        Some(older) if !is_downloaded => older.clone(),
        _ => format!("{store}:vztmpl/{newest}"),
    })
}

/// Without comments, which `pct` rejects, and without options, which were written for the node.
pub fn public_keys(asked: Option<&Path>) -> Result<String> {
    let path = asked.unwrap_or(Path::new(NODE_KEYS));
    let text = files::read_text(path)?;
    let keys = text.lines().map(str::trim).filter(|line| {
        ["ssh-", "ecdsa-", "sk-"]
            .iter()
            .any(|kind| line.starts_with(kind))
    });
    let keys: String = keys.map(|key| format!("{key}\n")).collect();
    ensure!(
        !keys.is_empty(),
        "{} is missing or holds no public SSH key; name a file such as id_ed25519.pub with --ssh-key",
        path.display()
    );
    Ok(keys)
}

fn doubts_of_address(
    node: &Node,
    address: Ipv4Network,
    gateway: Option<Ipv4Addr>,
) -> Result<Vec<Finding>> {
    let own = address.ip();
    ensure!(
        Some(own) != gateway && node.around.own_ipv4().all(|other| other != own),
        "{own} is the address of this node or of the gateway; give --ip a free one"
    );
    let mut doubts = Vec::new();
    let has_it = |config: &Config| {
        Nic::all_in(&config.current).any(|nic| nic.address.is_some_and(|other| other.ip() == own))
    };
    if let Some((vmid, _)) = gather::all_configs()?
        .iter()
        .find(|(_, config)| has_it(config))
    {
        doubts.push(format!("CT {vmid} has the address {own} too"));
    }
    if let Some(gateway) =
        gateway.filter(|gateway| address.prefix() < 32 && !address.contains(*gateway))
    {
        doubts.push(format!(
            "the gateway {gateway} is outside the subnet of {address}"
        ));
    }
    Ok(doubts
        .into_iter()
        .map(|doubt| Finding::warn(Id::DoubtfulAddress, doubt).fix("check --ip and --gw"))
        .collect())
}

pub fn nic(steps: &mut Steps, node: &Node, options: &CreateOptions) -> Result<String> {
    let bridge = pick_bridge(node, options.bridge.as_deref())?;
    // The node's own gateway on that bridge, or else the node itself.
    let own = node
        .around
        .addresses
        .iter()
        .filter(|own| own.interface == bridge);
    let mut near = node
        .around
        .gateway_on(&bridge)
        .into_iter()
        .chain(own.filter_map(|own| ipv4(own.network.ip())));
    let gateway = options.gateway.or(options
        .address
        .and_then(|subnet| near.find(|host| subnet.contains(*host))));
    ensure!(
        gateway.is_some() || options.address.is_none(),
        "the gateway for that address is not known; name it with --gw"
    );
    if let Some(address) = options.address {
        steps
            .findings
            .extend(doubts_of_address(node, address, gateway)?);
    }
    let firewall = options
        .firewall
        .unwrap_or_else(|| !breaks_nat(steps, node, &bridge, gateway));
    let ip = options
        .address
        .map_or("dhcp".into(), |address| address.to_string());
    let gw = gateway
        .map(|gateway| format!(",gw={gateway}"))
        .unwrap_or_default();
    Ok(format!(
        "name=eth0,bridge={bridge},firewall={},ip={ip}{gw}",
        u8::from(firewall)
    ))
}
