//! Opens DNS sockets inside containers with name-based egress, passes them to the
//! [resolver](super::resolver) process, and answers the queries that it forwards.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::{Child, Stdio};
use std::sync::Arc;
use std::sync::mpsc::SyncSender;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::poll::PollFlags;

use agentguard_dns::message::{Answer, Question};
use agentguard_guard::node::container::dns_intercept::Intercept;
use agentguard_guard::node::container::lxc::Init;
use agentguard_guard::node::filter::events::Records;
use agentguard_guard::node::filter::records::{self, running};
use agentguard_pve::id::Vmid;
use agentguard_sys::channel::{Channel, MAX_MESSAGE};
use agentguard_sys::poll::ready;
use agentguard_sys::run;

use super::lookup::{Lookups, Unanswered};
use super::resolver::{Order, Request};
use crate::denial_log::News;
use crate::rate_limited_log::Complaints;

/// The maximum number of concurrent lookups, each of which uses a thread. The resolver process
/// limits each container to far fewer.
const MAX_UNDER_WAY: usize = 1024;
const RETRY: Duration = Duration::from_secs(2);
const IDLE: Duration = Duration::from_secs(3600);

struct Served {
    init: Init,
    ended: OwnedFd,
    sockets: Intercept,
}

struct Resolver {
    process: Child,
    channel: Arc<Channel>,
}

impl Resolver {
    fn start() -> Result<Self> {
        let (parent_end, child_end) = Channel::pair(RETRY)?;
        // Use /proc/self/exe, because an upgrade may have replaced the binary.
        let mut command = run::system("/proc/self/exe");
        command
            .arg0("agentguard")
            .args(["internal", "resolver"])
            .stdin(child_end.0)
            .stdout(Stdio::null());
        Ok(Self {
            process: command.spawn().context("cannot start the resolver")?,
            channel: Arc::new(parent_end),
        })
    }

    fn serve(&self, vmid: Vmid, sockets: &Intercept) -> Result<()> {
        self.channel.send(
            &Order::Serve(vmid),
            &[sockets.udp.as_fd(), sockets.tcp.as_fd()],
        )
    }
}

impl Drop for Resolver {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

/// Returns the message to log for an unanswered query, if one is needed.
fn news(lookups: &Lookups, vmid: Vmid, question: &Question, reason: Unanswered) -> Option<News> {
    match (reason, &question.name) {
        (Unanswered::Denied, Some(name)) => Some(News::Denied(
            lookups.name_to_log(vmid, name)?,
            lookups.naming(vmid),
        )),
        (Unanswered::Denied, None) => Some(News::NoHostName),
        (Unanswered::Throttled, _) => Some(News::Throttled),
        (Unanswered::Full | Unanswered::Disconnected, _) => None,
        (Unanswered::Failed(error), _) => Some(News::Failed(error)),
    }
}

/// The thread that manages the containers' DNS sockets and the resolver process.
pub struct DnsServer {
    records: Records,
    served: BTreeMap<Vmid, Served>,
    /// The containers whose setup failed and will be retried.
    unserved: BTreeSet<Vmid>,
    last_retry: Instant,
    /// The resolver process, which runs only while at least one container is served.
    resolver: Option<Resolver>,
    lookups: Arc<Lookups>,
    log: SyncSender<(Vmid, News)>,
    complaints: Complaints,
}

impl DnsServer {
    pub fn new(log: SyncSender<(Vmid, News)>) -> Result<Self> {
        let mut server = Self {
            records: Records::watch()?,
            served: BTreeMap::new(),
            unserved: BTreeSet::new(),
            last_retry: Instant::now(),
            resolver: None,
            lookups: Arc::new(Lookups::new()?),
            log,
            complaints: Complaints::default(),
        };
        server.update(records::recorded());
        Ok(server)
    }

    fn leave(&mut self, vmid: Vmid) {
        if self.served.remove(&vmid).is_some() {
            self.lookups.forget(vmid);
            let sent = self
                .resolver
                .as_ref()
                .map(|resolver| resolver.channel.send(&Order::Leave(vmid), &[]));
            if self.served.is_empty() || sent.is_some_and(|sent| sent.is_err()) {
                self.resolver = None;
            }
        }
    }

    fn serve(&mut self, vmid: Vmid, init: Init) -> Result<()> {
        let served = Served {
            init,
            ended: init.watch()?,
            sockets: Intercept::open(init)?,
        };
        if self
            .resolver
            .as_ref()
            .is_some_and(|resolver| resolver.serve(vmid, &served.sockets).is_err())
        {
            self.resolver = None;
        }
        self.served.insert(vmid, served);
        Ok(())
    }

    fn start_resolver(&self) -> Result<Resolver> {
        let resolver = Resolver::start()?;
        self.served
            .iter()
            .try_for_each(|(&vmid, served)| resolver.serve(vmid, &served.sockets))?;
        Ok(resolver)
    }

    fn update(&mut self, vmids: BTreeSet<Vmid>) {
        for vmid in vmids {
            let wanted = running(vmid)
                .filter(|record| record.plan.is_served())
                .and_then(|record| record.init);
            if wanted != self.served.get(&vmid).map(|served| served.init) {
                self.leave(vmid);
                let outcome = wanted.map_or(Ok(()), |init| self.serve(vmid, init));
                if self
                    .complaints
                    .about(&format!("take over the DNS of CT {vmid}"), outcome)
                    .is_none()
                {
                    self.unserved.insert(vmid);
                }
            }
        }
        if self.resolver.is_none() && !self.served.is_empty() {
            let outcome = self.start_resolver();
            self.resolver = self.complaints.about("answer DNS", outcome);
        }
    }

    fn answer(
        &self,
        channel: &Arc<Channel>,
        vmid: Vmid,
        ticket: u64,
        question: Question,
    ) -> Result<()> {
        let lookups = self.lookups.clone();
        let log = self.log.clone();
        let reply = channel.clone();
        let work = move || {
            let answer = lookups.answer(vmid, &question).unwrap_or_else(|reason| {
                let answer = if matches!(reason, Unanswered::Denied) {
                    Answer::Denied
                } else {
                    Answer::Failed
                };
                if let Some(message) = news(&lookups, vmid, &question, reason) {
                    let _ = log.try_send((vmid, message));
                }
                answer
            });
            // The records may be too large for one message.
            if reply
                .send(
                    &Order::Reply {
                        vmid,
                        ticket,
                        answer,
                    },
                    &[],
                )
                .is_err()
            {
                let _ = reply.send(
                    &Order::Reply {
                        vmid,
                        ticket,
                        answer: Answer::Failed,
                    },
                    &[],
                );
            }
        };
        if Arc::strong_count(&self.lookups) > MAX_UNDER_WAY || run::background(work).is_err() {
            channel.send(
                &Order::Reply {
                    vmid,
                    ticket,
                    answer: Answer::Failed,
                },
                &[],
            )?;
        }
        Ok(())
    }

    /// Handles one request from the resolver process. That process is untrusted, and can only make
    /// queries that a container it serves could make.
    fn listen(&self, buffer: &mut [u8]) -> Result<()> {
        let Some(Resolver { channel, .. }) = &self.resolver else {
            return Ok(());
        };
        match channel.receive(buffer)?.0 {
            Request::Ask {
                vmid,
                ticket,
                question,
            } if self.served.contains_key(&vmid) => {
                self.answer(channel, vmid, ticket, question)?;
            }
            Request::Throttled(vmid) if self.served.contains_key(&vmid) => {
                drop(self.log.try_send((vmid, News::Throttled)))
            }
            _ => {}
        }
        Ok(())
    }

    pub fn run(mut self) -> Result<Infallible> {
        let mut buffer = vec![0; MAX_MESSAGE];
        loop {
            let mut all = vec![(self.records.as_fd(), PollFlags::POLLIN)];
            all.extend(
                self.served
                    .values()
                    .map(|served| (served.ended.as_fd(), PollFlags::POLLIN)),
            );
            all.extend(
                self.resolver
                    .iter()
                    .map(|resolver| (resolver.channel.as_fd(), PollFlags::POLLIN)),
            );
            let needs_retry =
                !self.unserved.is_empty() || (self.resolver.is_none() && !self.served.is_empty());
            let mut ready = ready(&all, if needs_retry { RETRY } else { IDLE })?.into_iter();
            let mut changed = if ready.next() == Some(true) {
                self.records.changed()?
            } else {
                BTreeSet::new()
            };
            let mut ended = Vec::new();
            for &vmid in self.served.keys() {
                if ready.next() == Some(true) {
                    ended.push(vmid);
                }
            }
            if ready.next() == Some(true) {
                let outcome = self.listen(&mut buffer);
                if self
                    .complaints
                    .about("keep the resolver running, and starts it again", outcome)
                    .is_none()
                {
                    self.resolver = None;
                    std::thread::sleep(Duration::from_millis(100));
                }
            }
            ended.into_iter().for_each(|vmid| self.leave(vmid));
            if self.last_retry.elapsed() >= RETRY {
                changed.append(&mut self.unserved);
                self.last_retry = Instant::now();
            }
            self.update(changed);
        }
    }
}
