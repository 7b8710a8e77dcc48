//! Handles notices, which are the packets that the rules log through nflog: DHCP replies, new
//! inbound connections and denied connections.

pub(crate) mod nflog;
pub(crate) mod reject;

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::os::unix::process::CommandExt;
use std::sync::mpsc::Sender;
use std::time::{Duration, Instant};

use anyhow::Result;

use agentguard_guard::node::container::dhcp;
use agentguard_guard::node::filter::records::{self, RulesetLock};
use agentguard_guard::node::filter::{counters, learned, leases};
use agentguard_guard::node::netlink::nftables::Nftables;
use agentguard_guard::state::Location;
use agentguard_guard::warm_up::request_leases;
use agentguard_plan::model::lease::DhcpReply;
use agentguard_plan::render::nft::Notice;
use agentguard_pve::id::Vmid;
use agentguard_sys::{run, sandbox};

use crate::rate_limited_log::RateLimitedLog;
use crate::schedule::ReplanTrigger;
use nflog::Notices;

const RETRY: Duration = Duration::from_secs(1);
const IDLE: Duration = Duration::from_secs(60);
const PARSER_TIMEOUT: Duration = Duration::from_secs(5);
/// Delays after a notice at which sessions are saved. The second save covers sessions whose notices
/// were rate-limited.
const SAVE_DELAYS: [Duration; 2] = [Duration::from_millis(100), Duration::from_secs(1)];

/// Implements `agentguard internal lease`, which parses a DHCP packet from stdin in an unprivileged
/// sandbox and prints the reply.
pub fn parse_in_sandbox() -> Result<()> {
    sandbox::enter(&Location::EmptyDir.create_dir()?)?;
    let packet: Vec<u8> = serde_json::from_reader(std::io::stdin())?;
    Ok(serde_json::to_writer(
        std::io::stdout(),
        &dhcp::parse_reply(&packet),
    )?)
}

fn parse(packet: &[u8]) -> Result<Option<DhcpReply>> {
    // Use /proc/self/exe, because an upgrade may have replaced the binary.
    let mut command = run::system("/proc/self/exe");
    command.arg0("agentguard").args(["internal", "lease"]);
    Ok(serde_json::from_str(&run::check_output(
        &mut command,
        &serde_json::to_string(packet)?,
        PARSER_TIMEOUT,
    )?)?)
}

/// Records a DHCP reply. Returns true if the container's plan may have to change.
fn handle_reply(nftables: &mut Nftables, vmid: Vmid, index: u8, packet: &[u8]) -> Result<bool> {
    let Some(reply) = parse(packet)? else {
        return Ok(false);
    };
    let ruleset = RulesetLock::take()?;
    let Some(record) = records::readable(vmid) else {
        return Ok(false);
    };
    let Some(nic) = record.plan.nics.iter().find(|nic| nic.index == index) else {
        return Ok(false);
    };
    let has_changed = leases::record_reply(&ruleset, nftables, &record.plan, nic, reply)?;
    learned::save_from_kernel(&ruleset, nftables, &record.plan)?;
    Ok(has_changed)
}

fn save_sessions(nftables: &mut Nftables, vmid: Vmid) -> Result<()> {
    // The set can be large, so read it before taking the lock, which a quarantine may be waiting
    // for.
    let open = counters::sessions(nftables, vmid)?;
    let ruleset = RulesetLock::take()?;
    if records::exists(vmid) {
        learned::save_sessions(&ruleset, vmid, open)
    } else {
        Ok(())
    }
}

/// Queries the DHCP servers for leases that were granted while the service was not listening.
fn query_missed_leases() {
    for record in records::recorded().into_iter().filter_map(records::running) {
        if let Some(init) = record.init
            && record.plan.nics.iter().any(|nic| nic.address.is_none())
        {
            let _ = request_leases(&record.plan, init);
        }
    }
}

/// Runs the thread that handles nflog notices.
pub fn run(planner: &Sender<ReplanTrigger>) -> Result<Infallible> {
    let mut error_log = RateLimitedLog::default();
    let mut notices = loop {
        match error_log.log_err("follow DHCP leases", Notices::listen()) {
            Some(notices) => break notices,
            None => std::thread::sleep(RETRY),
        }
    };
    let mut nftables = Nftables::open()?;
    query_missed_leases();
    // The pending save times for each container's sessions, with the earliest last.
    let mut copies: BTreeMap<Vmid, Vec<Instant>> = BTreeMap::new();
    loop {
        let next = copies.values().filter_map(|times| times.last()).min();
        let limit = next.map_or(IDLE, |time| time.saturating_duration_since(Instant::now()));
        let mut inits = BTreeMap::new();
        for (notice, packet) in notices.wait(limit)? {
            match notice {
                Notice::Denial(vmid) => {
                    if let Some(init) = *inits
                        .entry(vmid)
                        .or_insert_with(|| records::running(vmid)?.init)
                    {
                        // The guest can make this fail, but that only makes its own connection
                        // attempt hang longer.
                        let _ = reject::send(init, &packet);
                    }
                }
                Notice::Lease(vmid, nic) => {
                    let outcome = handle_reply(&mut nftables, vmid, nic, &packet);
                    if error_log.log_err(&format!("read the lease of CT {vmid}"), outcome)
                        == Some(true)
                    {
                        let _ = planner.send(ReplanTrigger::Lease(vmid));
                    }
                }
                Notice::Session(vmid) => {
                    let [soon, later] = SAVE_DELAYS.map(|delay| Instant::now() + delay);
                    let next = copies
                        .get(&vmid)
                        .and_then(|times| times.last())
                        .map_or(soon, |next| soon.min(*next));
                    copies.insert(vmid, vec![later, next]);
                }
            }
        }
        for (&vmid, times) in &mut copies {
            if times.pop_if(|time| *time <= Instant::now()).is_some() {
                error_log.log_err(
                    "save the inbound sessions",
                    save_sessions(&mut nftables, vmid),
                );
            }
        }
        copies.retain(|_, times| !times.is_empty());
    }
}
