//! Determines which back end runs on this node and whether it is enabled, and parses `cluster.fw`
//! and `host.fw` with it.

use super::context::Context;
use super::file::{Backend, CLUSTER_FW, FirewallFile, FirewallFileKind, Skipped};
use super::inputs::Inputs;
use super::names::Services;
use super::parse::parse_file;

/// How long `enable: UNIXTIME` keeps pve-firewall enabled.
const TRIAL_SECONDS: u64 = 60;

pub(super) struct NodeFiles {
    pub backend: Backend,
    pub enabled: bool,
    /// True if pve-firewall considers the datacenter firewall enabled, which lets proxmox-firewall
    /// run if that is the back end.
    pub enabled_in_pve_firewall: bool,
    pub cluster: FirewallFile,
    pub host: FirewallFile,
    pub skipped: Vec<Skipped>,
}

impl NodeFiles {
    pub fn read(inputs: &Inputs, services: &Services) -> Self {
        // pve-firewall always reads the files, and decides whether proxmox-firewall may run.
        let (mut cluster, mut host) = parse(Backend::Iptables, inputs, services);
        let is_handed_over = is_enabled(&cluster, inputs.now);
        let mut enabled = is_handed_over;
        let mut backend = Backend::Iptables;
        let mut skipped = Vec::new();
        if inputs.nftables_installed && host.bool_option("nftables", false) {
            backend = Backend::Nftables;
            let skipped_by_perl = std::mem::take(&mut cluster.skipped);
            (cluster, host) = parse(backend, inputs, services);
            let agrees =
                cluster.bool_option("enable", false) && host.bool_option("nftables", false);
            // The firewall is disabled only because pve-firewall skips a line, so report the lines
            // that it skips.
            if agrees && !enabled {
                skipped = skipped_by_perl;
            }
            // If proxmox-firewall cannot parse the files, the previously loaded rules stay active.
            enabled &= agrees
                || cluster
                    .skipped
                    .iter()
                    .chain(&host.skipped)
                    .any(|line| line.stops_updates);
        }
        skipped.append(&mut cluster.skipped);
        skipped.append(&mut host.skipped);
        Self {
            backend,
            enabled,
            enabled_in_pve_firewall: is_handed_over,
            cluster,
            host,
            skipped,
        }
    }
}

/// Parses `cluster.fw` and `host.fw`, and returns them in that order.
fn parse(backend: Backend, inputs: &Inputs, services: &Services) -> (FirewallFile, FirewallFile) {
    let release = inputs.release(backend);
    let context = Context {
        kind: FirewallFileKind::Cluster,
        path: CLUSTER_FW,
        cluster: None,
        services,
        release,
    };
    let cluster = parse_file(
        backend,
        inputs.cluster_fw.as_deref().unwrap_or_default(),
        context,
    );
    let context = Context {
        kind: FirewallFileKind::Host,
        path: &inputs.host_fw_path,
        cluster: Some(&cluster),
        ..context
    };
    let host = parse_file(
        backend,
        inputs.host_fw.as_deref().unwrap_or_default(),
        context,
    );
    (cluster, host)
}

fn is_enabled(cluster: &FirewallFile, now: u64) -> bool {
    match cluster
        .option("enable")
        .map(|digits| digits.parse().unwrap_or(u64::MAX))
    {
        None | Some(0) => false,
        Some(1) => true,
        Some(since) => now.saturating_sub(since) <= TRIAL_SECONDS,
    }
}
