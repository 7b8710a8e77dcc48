//! Parses container arguments, which may be a VMID or a hostname.

use std::any::TypeId;

use agentguard_admin::hostname;
use agentguard_pve::id::Vmid;
use agentguard_sandbox::hostname::resolve;

pub const NEEDS_ROOT: &str = "this needs root, like pct; try again with sudo";

/// Parses a VMID, or resolves a hostname to a VMID. Resolving a hostname requires root.
pub fn parse(text: &str) -> Result<Vmid, String> {
    let text = text.trim();
    let not_a_vmid = match text.parse() {
        Ok(vmid) => return Ok(vmid),
        Err(problem) if !hostname::is_valid(text) => return Err(problem),
        Err(problem) => problem,
    };
    if !agentguard_sys::process::is_root() {
        return Err(NEEDS_ROOT.into());
    }
    let vmid = resolve(text).map_err(|error| format!("{error:#}"))?;
    vmid.ok_or(format!("no container has that hostname, and {not_a_vmid}"))
}

/// Installs [`parse`] on every argument that names an existing container, in all subcommands.
pub fn accept_hostnames(command: clap::Command) -> clap::Command {
    let is_create = command.get_name() == "create";
    command
        .mut_args(|arg| {
            let is_vmid = arg.get_value_parser().type_id() == TypeId::of::<Vmid>();
            let is_new = is_create || arg.get_id() == "new_vmid";
            if is_vmid && !is_new {
                arg.value_parser(parse)
            } else {
                arg
            }
        })
        .mut_subcommands(accept_hostnames)
}
