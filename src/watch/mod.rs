//! `agentguard watch`: the service that looks after containers between their starts.
//!
//! Each job has a thread, so that a hanging pmxcfs or a flooding guest cannot delay a repair. It keeps nothing
//! that matters in memory, so it can be killed at any moment.

mod denial_log;
pub mod dns;
mod planner;
mod repair;
mod upkeep;

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use sd_notify::NotifyState;

use crate::model::finding::Severity;
use crate::node::host::service;
use crate::node::log::mail;
use crate::sys::{run, syslog};

/// Says each kind of trouble once in a while, however often it recurs.
#[derive(Default)]
struct Complaints(BTreeMap<String, Instant>);

impl Complaints {
    const QUIET: Duration = Duration::from_secs(600);

    fn about<T>(&mut self, what: &str, outcome: Result<T>) -> Option<T> {
        let error = match outcome {
            Ok(value) => return Some(value),
            Err(error) => error,
        };
        self.0.retain(|_, said| said.elapsed() < Self::QUIET);
        self.0.entry(what.into()).or_insert_with(|| {
            syslog::write(Severity::Refuse, [format!("cannot {what}: {error:#}")]);
            Instant::now()
        });
        None
    }
}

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
    let ((cue, cues), (tell, news)) = (mpsc::channel(), mpsc::sync_channel(denial_log::BACKLOG));
    let (repairer, names) = (repair::Repairer::new(cue)?, dns::server::DnsServer::new(tell)?);
    let jobs: [Box<dyn FnOnce() -> Result<Infallible> + Send>; 5] = [
        Box::new(move || repairer.run()),
        Box::new(move || names.run()),
        Box::new(move || planner::run(&cues)),
        Box::new(move || denial_log::run(&news)),
        Box::new(carry_mail),
    ];
    let (end, ended) = mpsc::channel();
    for job in jobs {
        let end = end.clone();
        run::background(move || {
            end.send(catch_unwind(AssertUnwindSafe(job)).unwrap_or_else(|_| Err(anyhow!("a thread failed"))))
                .is_ok()
        })?;
    }
    sd_notify::notify(&[NotifyState::Ready]).context("cannot tell systemd that it is ready")?;
    ended.recv()?
}
