//! `agentguard create` and `agentguard rebuild`

use std::net::Ipv4Addr;
use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use clap::builder::BoolishValueParser;
use ipnetwork::Ipv4Network;

use agentguard_admin::change::summary::Summary;
use agentguard_plan::model::secret::SecretName;
use agentguard_plan::model::text::sanitize;
use agentguard_pve::id::Vmid;
use agentguard_sandbox::agents::AgentCatalog;
use agentguard_sandbox::create::{
    CreateOptions, CreateResult, RequestedSettings, SettingsSource, create, public_keys,
    read_script,
};
use agentguard_sandbox::rebuild::{self, RebuildOptions};

use super::args::ChangeArgs;
use super::change::{self, ChangeMode, ChangeOutcome};
use super::output::{OutputFormat, Passed};
use super::verify;

#[derive(Clone)]
enum Addressing {
    Dhcp,
    Static(Ipv4Network),
}

fn addressing(text: &str) -> Result<Addressing, String> {
    match text.parse() {
        Ok(address) if text.contains('/') => Ok(Addressing::Static(address)),
        _ if text == "dhcp" => Ok(Addressing::Dhcp),
        _ => {
            Err("write dhcp, or an address with its prefix length, such as 192.168.1.50/24".into())
        }
    }
}

fn template(text: &str) -> Result<String, String> {
    let plausible = !text.starts_with('-') && (text.contains(":vztmpl/") || text.starts_with('/'));
    plausible
        .then(|| text.into())
        .ok_or("use a volume ID as listed by `pveam list local`, such as local:vztmpl/NAME".into())
}

fn secret_name(text: &str) -> Result<SecretName, String> {
    text.trim().parse()
}

#[derive(Args)]
pub struct CreateArgs {
    /// The VMID of the new container [default: the next free VMID]
    #[arg(value_parser = str::parse::<Vmid>)]
    vmid: Option<Vmid>,
    /// The hostname of the new container [default: agent-VMID]
    #[arg(long)]
    hostname: Option<String>,
    /// Install these coding agents (claude, codex, gemini, or one described in
    /// /etc/agentguard/agents), and create the user `agent` with sudo access
    #[arg(long, value_name = "NAME,...", value_delimiter = ',')]
    agent: Vec<String>,
    /// The secrets that the container may use; see `agentguard secret`
    #[arg(long, value_name = "NAME,...", value_delimiter = ',', value_parser = secret_name)]
    secrets: Vec<SecretName>,
    /// A script to run as root in the container before the base snapshot is taken; the domain names
    /// that it uses are added to the allowlist
    #[arg(long, value_name = "FILE")]
    setup: Option<PathBuf>,
    /// The policy profile to apply [default: one that allows only what the agents need]
    #[arg(long, value_name = "NAME")]
    profile: Option<String>,
    /// The container template, as STORAGE:vztmpl/NAME [default: the newest Debian template,
    /// downloaded if missing]
    #[arg(long, value_name = "VOLUME", value_parser = template)]
    template: Option<String>,
    /// The storage for the root disk [default: the one with the most free space that supports
    /// snapshots]
    #[arg(long)]
    storage: Option<String>,
    /// The size of the root disk; on ZFS and btrfs, 0 creates a subvolume without a size limit
    #[arg(long, value_name = "GIB", default_value_t = 16)]
    disk: u32,
    /// The number of CPU cores
    #[arg(long, value_name = "N", default_value_t = 2, value_parser = clap::value_parser!(u32).range(1..=8192))]
    cores: u32,
    /// The amount of memory
    #[arg(long, value_name = "MIB", default_value_t = 4096, value_parser = clap::value_parser!(u32).range(16..))]
    memory: u32,
    /// Container features, in the syntax of pct; Docker needs nesting=1,keyctl=1
    #[arg(long, default_value = "nesting=1")]
    features: String,
    /// The bridge to attach the NIC to [default: the bridge of the node's default route]
    #[arg(long)]
    bridge: Option<String>,
    /// The VLAN tag of the NIC
    #[arg(long, value_name = "TAG", value_parser = clap::value_parser!(u16).range(1..=4094))]
    vlan: Option<u16>,
    /// The IPv4 address: dhcp, or a static address with its prefix length
    #[arg(long, value_name = "ADDR/PREFIX", default_value = "dhcp", value_parser = addressing)]
    ip: Addressing,
    /// The default gateway [default: the node's gateway on that bridge, or else the node itself]
    #[arg(long, value_name = "ADDR")]
    gw: Option<Ipv4Addr>,
    /// The DNS server [default: the node's DNS server]
    #[arg(long, value_name = "ADDR")]
    nameserver: Option<Ipv4Addr>,
    /// The NIC's `firewall` option [default: 1, unless that would break the node's NAT]
    #[arg(long, value_name = "0|1", value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    firewall: Option<bool>,
    /// A file of SSH public keys for the container's root user [default: the node's
    /// /root/.ssh/authorized_keys]
    #[arg(long, value_name = "FILE", alias = "ssh-public-keys")]
    ssh_key: Option<PathBuf>,
    /// Do not test the firewall rules from inside the container
    #[arg(long)]
    no_verify: bool,
    #[command(flatten)]
    mode: ChangeMode,
    #[command(flatten)]
    targets: verify::TargetArgs,
}

#[derive(Args)]
pub struct RebuildArgs {
    #[command(flatten)]
    change: ChangeArgs,
    /// The container template, as STORAGE:vztmpl/NAME [default: the one that `create` was given,
    /// or else the newest Debian template]
    #[arg(long, value_name = "VOLUME", value_parser = template)]
    template: Option<String>,
    /// Stop and rename the old sandbox instead of destroying it
    #[arg(long)]
    keep: bool,
    /// Do not test the firewall rules from inside the new container
    #[arg(long)]
    no_verify: bool,
    #[command(flatten)]
    targets: verify::TargetArgs,
}

pub fn run(args: CreateArgs, out: OutputFormat) -> Result<Passed> {
    let settings = RequestedSettings {
        cores: args.cores,
        memory: args.memory,
        features: args.features,
        bridge: args.bridge,
        vlan: args.vlan,
        address: match args.ip {
            Addressing::Static(address) => Some(address),
            Addressing::Dhcp => None,
        },
        gateway: args.gw,
        nameserver: args.nameserver,
        firewall: args.firewall,
        profile: args.profile,
        secrets: args.secrets,
    };
    let options = CreateOptions {
        vmid: args.vmid,
        hostname: args.hostname,
        template: args.template,
        storage: args.storage,
        disk: args.disk,
        ssh_keys: args.ssh_key.as_deref().map(public_keys).transpose()?,
        agents: AgentCatalog::installed()?.select(&args.agent)?,
        setup: args.setup.as_deref().map(read_script).transpose()?,
        verify: (!args.no_verify).then(|| args.targets.into()),
        settings: SettingsSource::Requested(settings),
    };
    let outcome = change::execute(args.mode, out, |steps| create(steps, &options))?;
    show(&outcome, &outcome.result, out)
}

pub fn rebuild(args: RebuildArgs, out: OutputFormat) -> Result<Passed> {
    let options = RebuildOptions {
        template: args.template,
        keep: args.keep,
        verify: (!args.no_verify).then(|| args.targets.into()),
    };
    let outcome = change::execute(args.change.mode, out, |steps| {
        rebuild::rebuild(steps, args.change.vmid, options)
    })?;
    show(&outcome, &outcome.result.created, out)
}

fn show(
    outcome: &ChangeOutcome<impl Summary>,
    created: &CreateResult,
    out: OutputFormat,
) -> Result<Passed> {
    let verification = &created.verification;
    let mut lines = outcome.lines();
    if !verification.probes.is_empty() {
        lines.extend(verify::lines(created.vmid, verification));
    }
    lines.extend(created.ssh.clone());
    if !created.next.is_empty() {
        lines.push("Next:".into());
        lines.extend(
            created
                .next
                .iter()
                .map(|step| sanitize(&format!("  {step}"))),
        );
    }
    let mut report = outcome.report();
    report.ok &= verification.passed();
    report.findings.extend_from_slice(&verification.findings);
    out.show(&report, lines)?;
    Ok(Passed(report.ok))
}
