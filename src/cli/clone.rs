//! `agentguard clone`

use anyhow::Result;
use clap::Args;

use agentguard_pve::id::Vmid;
use agentguard_sandbox::copies::address_range::AddressRange;
use agentguard_sandbox::copies::clone::clone;
use agentguard_sandbox::copies::make::{CopyOptions, CopyPurpose};

use super::change::{self, ChangeMode};
use super::output::{OutputFormat, Passed};

#[derive(Args)]
pub struct CopyAddress {
    /// A static address for the copy, or a range from which the first address that no container
    /// uses is assigned [default: DHCP]
    #[arg(long, value_name = "ADDR[-ADDR]/PREFIX")]
    pub ip: Option<AddressRange>,
}

#[derive(Args)]
pub struct CloneArgs {
    /// The container to copy
    vmid: Vmid,
    /// The VMID of the copy [default: the next free VMID]
    #[arg(value_parser = str::parse::<Vmid>)]
    new_vmid: Option<Vmid>,
    /// The hostname of the copy [default: the source's hostname followed by the copy's VMID]
    #[arg(long)]
    hostname: Option<String>,
    #[command(flatten)]
    address: CopyAddress,
    #[command(flatten)]
    mode: ChangeMode,
}

pub fn run(args: CloneArgs, out: OutputFormat) -> Result<Passed> {
    let options = CopyOptions {
        purpose: CopyPurpose::Sandbox,
        vmid: args.new_vmid,
        hostname: args.hostname,
        addresses: args.address.ip,
    };
    change::run(args.mode, out, |steps| clone(steps, args.vmid, &options))
}
