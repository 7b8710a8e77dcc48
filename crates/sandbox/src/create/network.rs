//! Checks that a new container is online and confined.

use std::net::Ipv4Addr;
use std::time::Duration;

use anyhow::{Context, Result};

use agentguard_admin::change::steps::Steps;
use agentguard_admin::verify::{Targets, Verification, verify};
use agentguard_guard::node::container::{solicit, veths};
use agentguard_guard::node::filter::records;
use agentguard_guard::warm_up::await_leases;
use agentguard_plan::command;
use agentguard_plan::model::finding::{Finding, Id};
use agentguard_plan::model::fix::Fix;
use agentguard_pve::id::Vmid;
use agentguard_sys::files;

use super::result::CreateResult;
use crate::exec::BOOT_TIMEOUT;

/// Adds the container's address to `created`, and the result of `verify` if there are targets.
pub fn check(
    steps: &mut Steps,
    created: &mut CreateResult,
    targets: Option<&Targets>,
) -> Result<()> {
    let vmid = created.vmid;
    created.address = steps
        .run("wait for the network", || await_address(vmid))?
        .flatten();
    if !steps.dry_run && created.address.is_none() {
        let fix = Fix::run(
            "check that a DHCP server answers on its bridge, or",
            command![
                "pct",
                "set",
                vmid,
                "--net0",
                "...,ip=ADDRESS/PREFIX,gw=GATEWAY"
            ],
        );
        steps.findings.push(
            Finding::refuse(
                Id::NoAddress,
                "the container is running, but got no address within a minute",
            )
            .fix(fix),
        );
    } else if let Some(targets) = targets {
        created.verification = steps
            .run("verify the container from inside", || {
                verify_after_boot(vmid, targets)
            })?
            .unwrap_or_default();
    }
    Ok(())
}

/// Waits until the guest uses an address on its NIC, and returns that address.
fn await_address(vmid: Vmid) -> Result<Option<Ipv4Addr>> {
    let stopped =
        || format!("the container stopped unexpectedly; see `journalctl -u pve-container@{vmid}`");
    let record = records::running(vmid).with_context(stopped)?;
    let ((_, veth), init) = veths::of(vmid)?
        .pop()
        .zip(record.init)
        .with_context(stopped)?;
    let claimed = files::poll(BOOT_TIMEOUT, || solicit::claimed_address(init, &veth))?;
    let configured = record.plan.nics.iter().find_map(|nic| nic.address);
    let is_leased = claimed.is_some() && await_leases(&record.plan, init, Duration::from_secs(5))?;
    Ok(if is_leased {
        configured.or(claimed)
    } else {
        None
    })
}

/// Runs `verify`, retrying for a few seconds because the default route appears shortly after the
/// address.
fn verify_after_boot(vmid: Vmid, targets: &Targets) -> Result<Verification> {
    let mut last = Verification::default();
    files::poll(Duration::from_secs(6), || {
        last = verify(vmid, targets)?;
        Ok(last.passed().then_some(()))
    })?;
    Ok(last)
}
