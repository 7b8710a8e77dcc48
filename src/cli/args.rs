//! The command line. Its comments are the help text and the manual page.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddrV4};

use clap::{Args, Parser, Subcommand};
use ipnetwork::IpNetwork;

use crate::model::net::{Port, parse_address, parse_port};
use crate::policy::parse_admin;
use crate::pve::id::Vmid;

const AFTER_HELP: &str = "\
To guard a container:  pct set VMID --hookscript local:snippets/agentguard
The policy file, /etc/pve/agentguard.toml, is optional: see agentguard.toml(5).
Exit status: 0 fine, 1 refused or failed a check, 2 could not run.";

/// Confine AI coding agents in Proxmox VE containers
///
/// A guarded container starts only unprivileged, cut off from the LAN, checked for admin lockout, and
/// snapshotted. Proxmox calls `agentguard VMID PHASE` as its hookscript.
#[derive(Parser)]
#[command(name = "agentguard", version, after_help = AFTER_HELP, disable_help_subcommand = true)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    /// Print JSON instead of text
    #[arg(long, global = true)]
    pub json: bool,
}

#[derive(Subcommand)]
pub enum Command {
    /// Tell whether a container would start, and why not; changes nothing
    Check { vmid: Vmid },
    /// Try the policy from inside a running container
    Verify(Verify),
    /// Keep the admin's way in through the datacenter firewall
    #[command(subcommand)]
    Datacenter(Datacenter),
    /// For the package's own scripts
    #[command(subcommand, hide = true)]
    Internal(Internal),
}

#[derive(Args, Clone, Copy)]
pub struct DryRun {
    /// Say what would be done, and change nothing
    #[arg(long)]
    pub dry_run: bool,
}

fn host_and_port(text: &str) -> Result<SocketAddrV4, String> {
    let (address, port) = text.split_once(':').unwrap_or((text, "80"));
    Ok(SocketAddrV4::new(parse_address(address)?, parse_port(port)?.get()))
}

#[derive(Args)]
pub struct Verify {
    pub vmid: Vmid,
    #[command(flatten)]
    pub targets: Targets,
}

#[derive(Args)]
#[command(next_help_heading = "What to try from inside")]
pub struct Targets {
    /// An internet address that answers ping
    #[arg(long, value_name = "ADDR", default_value = "1.1.1.1")]
    pub ping: Ipv4Addr,
    /// A name to look up and connect to
    #[arg(long, default_value = "github.com")]
    pub name: String,
    /// The TCP port to connect to at that name
    #[arg(long, value_name = "PORT", default_value = "443", value_parser = parse_port)]
    pub https_port: Port,
    /// The resolver to ask [default: those that the container may use]
    #[arg(long, value_name = "ADDR")]
    pub resolver: Option<Ipv4Addr>,
    /// The router [default: the container's gateway, port 80]
    #[arg(long, value_name = "ADDR[:PORT]", value_parser = host_and_port)]
    pub router: Option<SocketAddrV4>,
    /// A LAN host [default: a neighbour of the node, port 80]
    #[arg(long, value_name = "ADDR[:PORT]", value_parser = host_and_port)]
    pub lan: Option<SocketAddrV4>,
    /// The node's address [default: the one nearest to the container]
    #[arg(long, value_name = "ADDR")]
    pub node: Option<Ipv4Addr>,
    /// Where to address an empty IPv6 packet
    #[arg(long, value_name = "ADDR", default_value = "ff02::1")]
    pub ipv6: Ipv6Addr,
}

#[derive(Subcommand)]
pub enum Datacenter {
    /// Tell who could still reach this node with the datacenter firewall on
    Check {
        /// Judge this address or network instead of the admins; may be repeated
        #[arg(long, value_name = "ADDR", value_parser = parse_admin)]
        from: Vec<IpNetwork>,
    },
    /// Add an address or network to the `management` set of cluster.fw
    Allow {
        #[arg(value_name = "ADDR", value_parser = parse_admin)]
        address: IpNetwork,
        #[command(flatten)]
        mode: DryRun,
    },
}

#[derive(Subcommand)]
pub enum Internal {
    /// Print the path at which local:snippets/agentguard resolves
    Snippet,
    /// Print the VMIDs of this node's guarded containers
    Guarded,
}
