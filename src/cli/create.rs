//! `agentguard create`

use std::net::Ipv4Addr;
use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use clap::builder::{BoolishValueParser, PossibleValue, PossibleValuesParser, TypedValueParser};
use ipnetwork::Ipv4Network;

use agentguard_pve::id::Vmid;
use agentguard_sandbox::create::agent::Agent;
use agentguard_sandbox::create::{CreateOptions, CreateResult, create, read_script};

use super::change::{self, ChangeMode};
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

fn agent_parser() -> impl TypedValueParser<Value = Agent> {
    let values = Agent::ALL.map(|agent| PossibleValue::new(agent.name()).help(agent.title()));
    PossibleValuesParser::new(values).try_map(|name| Agent::named(&name).ok_or("unknown agent"))
}

#[derive(Args)]
pub struct CreateArgs {
    /// The VMID of the new container [default: the next free VMID]
    #[arg(value_parser = str::parse::<Vmid>)]
    vmid: Option<Vmid>,
    /// The hostname of the new container [default: agent-VMID]
    #[arg(long)]
    hostname: Option<String>,
    /// Install git and this coding agent, and create the user `agent` with sudo access
    #[arg(long, ignore_case = true, value_parser = agent_parser())]
    agent: Option<Agent>,
    /// A script to run as root in the container before the base snapshot is taken; the domain names
    /// that it uses are added to the allowlist
    #[arg(long, value_name = "FILE")]
    setup: Option<PathBuf>,
    /// The policy profile to apply [default: the profile of the --agent]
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

pub fn run(args: CreateArgs, out: OutputFormat) -> Result<Passed> {
    let options = CreateOptions {
        vmid: args.vmid,
        hostname: args.hostname,
        template: args.template,
        storage: args.storage,
        disk: args.disk,
        cores: args.cores,
        memory: args.memory,
        features: args.features,
        bridge: args.bridge,
        address: if let Addressing::Static(address) = args.ip {
            Some(address)
        } else {
            None
        },
        gateway: args.gw,
        nameserver: args.nameserver,
        firewall: args.firewall,
        ssh_keys: args.ssh_key,
        profile: args.profile,
        agent: args.agent,
        setup: args.setup.as_deref().map(read_script).transpose()?,
        verify: (!args.no_verify).then(|| args.targets.into()),
    };
    let outcome = change::execute(args.mode, out, |steps| create(steps, &options))?;
    let CreateResult {
        vmid,
        ssh,
        verification,
        ..
    } = &outcome.result;
    let mut lines = outcome.lines();
    if !verification.probes.is_empty() {
        lines.extend(verify::lines(*vmid, verification));
    }
    lines.extend(ssh.clone());
    let mut report = outcome.report();
    report.ok &= verification.passed();
    report.findings.extend_from_slice(&verification.findings);
    out.show(&report, lines)?;
    Ok(Passed(report.ok))
}
