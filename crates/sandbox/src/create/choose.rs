//! Chooses defaults for the `create` options that the administrator did not specify.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use ipnetwork::Ipv4Network;

use agentguard_admin::change::settings::breaks_nat;
use agentguard_admin::change::steps::Steps;
use agentguard_guard::free_space::require_free_space;
use agentguard_guard::gather;
use agentguard_guard::node::host::packages;
use agentguard_guard::node::netlink::route::Rtnetlink;
use agentguard_guard::node::proxmox::pct::{self, StorageStatus};
use agentguard_plan::judge::facts::Node;
use agentguard_plan::judge::snapshots::add_storage;
use agentguard_plan::model::facts::ipv4;
use agentguard_plan::model::finding::{Finding, Id};
use agentguard_plan::policy::SnapshotMode;
use agentguard_pve::container::Config;
use agentguard_pve::property::Nic;
use agentguard_pve::template::newest_debian;
use agentguard_sys::files;

use super::container::ContainerSpec;
use super::options::{CreateOptions, RequestedSettings, SettingsSource};

/// The SSH keys that may log in to the node.
const NODE_KEYS: &str = "/root/.ssh/authorized_keys";

/// Completes the options with a choice for each one that is missing.
pub fn container_spec(
    steps: &mut Steps,
    node: &Node,
    options: &CreateOptions,
    snapshots: SnapshotMode,
) -> Result<ContainerSpec> {
    let storages = pct::storages(&node.name)?;
    let needs_snapshots = snapshots == SnapshotMode::Required;
    let storage = pick_storage(node, needs_snapshots, &storages, options.storage.as_deref())?;
    if needs_snapshots {
        require_free_space(
            &node.storages,
            &storage,
            u64::from(options.disk) << 30,
            "the container's snapshots",
            "choose a smaller --disk, or another --storage",
        )?;
    }
    let config = match &options.settings {
        SettingsSource::Requested(requested) => config(steps, node, requested)?,
        SettingsSource::Inherited(predecessor) => predecessor.config.clone(),
    };
    let keys = match &options.ssh_keys {
        Some(keys) => keys.clone(),
        None => public_keys(NODE_KEYS.as_ref())?,
    };
    let template = match &options.template {
        Some(template) => template.clone(),
        None => pick_template(steps, &storages)?,
    };
    Ok(ContainerSpec {
        storage,
        config,
        keys,
        template,
    })
}

/// Translates the requested settings into options of `pct create`.
fn config(
    steps: &mut Steps,
    node: &Node,
    requested: &RequestedSettings,
) -> Result<BTreeMap<String, String>> {
    let nameserver = requested.nameserver.map(|server| server.to_string());
    let options = [
        ("cores", requested.cores.to_string()),
        ("features", requested.features.clone()),
        ("memory", requested.memory.to_string()),
        ("nameserver", nameserver.unwrap_or_default()),
        ("net0", nic(steps, node, requested)?),
        ("tags", "agentguard".into()),
    ];
    let given = options.into_iter().filter(|(_, value)| !value.is_empty());
    Ok(given.map(|(key, value)| (key.into(), value)).collect())
}

/// Validates the requested storage, or else picks one, preferring snapshot support and then free
/// space.
fn pick_storage(
    node: &Node,
    needs_snapshots: bool,
    storages: &[StorageStatus],
    requested: Option<&str>,
) -> Result<String> {
    let can_snapshot = |id: &str| {
        node.storages
            .get(id)
            .and_then(|storage| storage.can_snapshot())
    };
    let mut usable = storages.iter().filter(|status| status.supports("rootdir"));

    if let Some(id) = requested {
        ensure!(
            usable.any(|status| status.storage == id),
            "the storage `{id}` cannot hold containers on this node; see `pvesm status`"
        );
        ensure!(
            !needs_snapshots || can_snapshot(id) != Some(false),
            "the storage `{id}` cannot snapshot; {}",
            add_storage()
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
        .with_context(|| format!("no storage here can snapshot containers; {}", add_storage()))?
        .storage
        .clone())
}

fn pick_bridge(node: &Node, requested: Option<&str>) -> Result<String> {
    let mut network = Rtnetlink::open()?;
    let defaults = node
        .environment
        .routes
        .iter()
        .filter(|route| route.main && route.to.prefix() == 0);
    let likely = defaults
        .map(|route| route.interface.as_str())
        .chain(["vmbr0"]);
    for name in requested.map_or_else(|| likely.collect(), |name| vec![name]) {
        if network
            .link(name)?
            .is_some_and(|link| ["bridge", "openvswitch"].contains(&&*link.kind))
        {
            return Ok(name.into());
        }
    }
    bail!(
        "there is no bridge {}; name one with --bridge (`ip link show type bridge`)",
        requested.unwrap_or("vmbr0")
    )
}

/// Returns the volume id of the newest suitable Debian template, downloading it if necessary.
fn pick_template(steps: &mut Steps, storages: &[StorageStatus]) -> Result<String> {
    let architecture = if cfg!(target_arch = "aarch64") {
        "arm64"
    } else {
        "amd64"
    };
    let stores: Vec<_> = storages
        .iter()
        .filter(|status| status.supports("vztmpl"))
        .map(|s| &*s.storage)
        .collect();
    let store = stores.iter().find(|id| **id == "local").or(stores.first());
    let store = store
        .context("no storage on this node can hold container templates; see `pvesm status`")?;
    let mut here = Vec::new();
    for store in &stores {
        here.extend(pct::pveam(&["list", store])?);
    }
    let pve_container = packages::version("pve-container")?;
    let local_template = newest_debian(&here, architecture, pve_container);
    if local_template.is_none() {
        // A failure is only a warning, because the list shipped with Proxmox may be sufficient.
        steps.try_run(
            "update the list of templates",
            "see /var/log/pveam.log",
            pct::update_templates,
        );
    }
    let offered = pct::pveam(&["available", "--section", "system"])?;
    let newest = newest_debian(
        offered.iter().chain(local_template),
        architecture,
        pve_container,
    )
    .context(
        "Proxmox offers no Debian template; run `pveam update`, or name one with --template",
    )?;
    if Some(newest) == local_template {
        return Ok(newest.clone());
    }
    let what = format!("download {newest}");
    let before = steps.done.len();
    let download = || pct::pveam(&["download", store, newest]).map(drop);
    match local_template {
        None => steps.run(what, download).map(drop)?,
        Some(older) => steps.try_run(
            what,
            format!("none needed: {older} is used instead"),
            download,
        ),
    }
    let is_downloaded = steps.done.len() > before;
    Ok(match local_template {
        Some(older) if !is_downloaded => older.clone(),
        _ => format!("{store}:vztmpl/{newest}"),
    })
}

/// Reads the public SSH keys for the container. Skips comment lines, which `pct` rejects, and keys
/// with options, which were meant for the node.
pub fn public_keys(path: &Path) -> Result<String> {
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

/// Checks a static address. Fails if the node or the gateway has it, and warns about other likely
/// mistakes.
fn lint_address(
    node: &Node,
    address: Ipv4Network,
    gateway: Option<Ipv4Addr>,
) -> Result<Vec<Finding>> {
    let ip = address.ip();
    ensure!(
        Some(ip) != gateway
            && node
                .environment
                .local_ipv4_addresses()
                .all(|other| other != ip),
        "{ip} is the address of this node or of the gateway; give --ip a free one"
    );
    let mut warnings = Vec::new();
    let has_it = |config: &Config| {
        Nic::all_in(&config.current).any(|nic| nic.address.is_some_and(|other| other.ip() == ip))
    };
    if let Some((vmid, _)) = gather::all_configs()?
        .iter()
        .find(|(_, config)| has_it(config))
    {
        warnings.push(format!("CT {vmid} has the address {ip} too"));
    }
    if let Some(gateway) =
        gateway.filter(|gateway| address.prefix() < 32 && !address.contains(*gateway))
    {
        warnings.push(format!(
            "the gateway {gateway} is outside the subnet of {address}"
        ));
    }
    Ok(warnings
        .into_iter()
        .map(|message| Finding::warn(Id::DoubtfulAddress, message).fix("check --ip and --gw"))
        .collect())
}

/// Builds the value of the new container's `net0` setting.
fn nic(steps: &mut Steps, node: &Node, options: &RequestedSettings) -> Result<String> {
    let bridge = pick_bridge(node, options.bridge.as_deref())?;
    // Default to the node's gateway on that bridge or VLAN, or else to the node itself.
    let interface = options
        .vlan
        .map_or(bridge.clone(), |tag| format!("{bridge}.{tag}"));
    let node_addresses = node
        .environment
        .addresses
        .iter()
        .filter(|address| address.interface == interface);
    let mut candidates = node
        .environment
        .gateway_on(&interface)
        .into_iter()
        .chain(node_addresses.filter_map(|address| ipv4(address.network.ip())));
    let gateway = options.gateway.or(options
        .address
        .and_then(|subnet| candidates.find(|host| subnet.contains(*host))));
    ensure!(
        gateway.is_some() || options.address.is_none(),
        "the gateway for that address is not known; name it with --gw"
    );
    if let Some(address) = options.address {
        steps.findings.extend(lint_address(node, address, gateway)?);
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
    let tag = options
        .vlan
        .map(|tag| format!(",tag={tag}"))
        .unwrap_or_default();
    Ok(format!(
        "name=eth0,bridge={bridge},firewall={},ip={ip}{gw}{tag}",
        u8::from(firewall)
    ))
}
