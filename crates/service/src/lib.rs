//! `agentguard watch`: the service that looks after containers between their starts.
//!
//! Each job has a thread, so that a hanging pmxcfs or a flooding guest cannot delay a repair. It keeps nothing
//! that matters in memory, so it can be killed at any moment.

mod clones;
mod cluster;
mod copies;
mod denial_log;
mod denied_lookups;
pub mod dns;
pub mod notices;
mod planner;
pub mod rate_limited_log;
mod repair;
mod schedule;
mod shutter;
pub mod supervisor;
mod thaws;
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

use rate_limited_log::Complaints;

fn carry_mail() -> Result<Infallible> {
    let mut complaints = Complaints::default();
    loop {
        complaints.about("mail root", mail::deliver());
        std::thread::sleep(Duration::from_secs(2));
    }
}

/// Returns only when one of its jobs cannot go on. systemd then starts it again.
pub fn run() -> Result<Infallible> {
    let _claim = service::claim()?;
    let (cue, cues) = mpsc::channel();
    let (tell, news) = mpsc::sync_channel(denial_log::BACKLOG);
    let repairer = repair::Repairer::new(cue.clone())?;
    let dns = dns::server::DnsServer::new(tell)?;
    let jobs: [Box<dyn FnOnce() -> Result<Infallible> + Send>; 10] = [
        Box::new(shutter::run),
        Box::new(move || notices::run(&cue)),
        Box::new(move || repairer.run()),
        Box::new(move || dns.run()),
        Box::new(move || planner::run(&cues)),
        Box::new(move || denial_log::run(&news)),
        Box::new(thaws::run),
        Box::new(copies::run),
        Box::new(clones::run),
        Box::new(carry_mail),
    ];
    let (end, ended) = mpsc::channel();
    for job in jobs {
        let end = end.clone();
        run::background(move || {
            end.send(
                catch_unwind(AssertUnwindSafe(job))
                    .unwrap_or_else(|_| Err(anyhow!("a thread failed"))),
            )
            .is_ok()
        })?;
    }
    sd_notify::notify(&[NotifyState::Ready]).context("cannot tell systemd that it is ready")?;
    ended.recv()?
}
