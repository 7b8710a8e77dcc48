//! `agentguard watch`: the service that maintains containers' rules between starts.
//!
//! Each job has its own thread, so that a hung pmxcfs or a flooding guest cannot delay a repair.
//! The service keeps no essential state in memory, so it can be killed at any time.

mod briefings;
mod clones;
mod cluster;
mod copies;
mod denial_log;
mod denied_lookups;
pub mod dns;
pub mod notices;
mod planner;
mod rate_limited_log;
mod refreeze;
mod repair;
mod schedule;
mod shutter;
mod snapshots;
pub mod supervisor;
mod unplug;

use std::convert::Infallible;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use sd_notify::NotifyState;

use agentguard_guard::node::host::service;
use agentguard_guard::node::log::mail;
use agentguard_sys::run;

use rate_limited_log::RateLimitedLog;

fn deliver_mail() -> Result<Infallible> {
    let mut error_log = RateLimitedLog::default();
    loop {
        error_log.log_err("mail root", mail::deliver());
        std::thread::sleep(Duration::from_secs(2));
    }
}

/// Runs the service. Returns only if one of its jobs fails, after which systemd restarts it.
pub fn run() -> Result<Infallible> {
    let _claim = service::take_lock()?;
    let (trigger_tx, trigger_rx) = mpsc::channel();
    let (denial_tx, denial_rx) = mpsc::sync_channel(denial_log::BACKLOG);
    let repairer = repair::Repairer::new(trigger_tx.clone())?;
    let dns = dns::server::DnsServer::new(denial_tx)?;
    let jobs: [Box<dyn FnOnce() -> Result<Infallible> + Send>; 12] = [
        Box::new(shutter::run),
        Box::new(move || notices::run(&trigger_tx)),
        Box::new(move || repairer.run()),
        Box::new(move || dns.run()),
        Box::new(move || planner::run(&trigger_rx)),
        Box::new(move || denial_log::run(&denial_rx)),
        Box::new(refreeze::run),
        Box::new(copies::run),
        Box::new(clones::run),
        Box::new(briefings::run),
        Box::new(snapshots::run),
        Box::new(deliver_mail),
    ];
    let (exit_tx, exit_rx) = mpsc::channel();
    for job in jobs {
        let exit_tx = exit_tx.clone();
        run::background(move || {
            exit_tx
                .send(
                    catch_unwind(AssertUnwindSafe(job))
                        .unwrap_or_else(|_| Err(anyhow!("a thread failed"))),
                )
                .is_ok()
        })?;
    }
    sd_notify::notify(&[NotifyState::Ready])
        .context("cannot notify systemd that the service is ready")?;
    exit_rx.recv()?
}
