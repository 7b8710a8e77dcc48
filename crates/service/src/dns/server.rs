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

use agentguard_dns::message::{DnsAnswer, DnsQuestion};
use agentguard_guard::node::container::dns_intercept::DnsIntercept;
use agentguard_guard::node::container::lxc::Init;
use agentguard_guard::node::filter::events::RecordWatcher;
use agentguard_guard::node::filter::records::{self, running};
use agentguard_pve::id::Vmid;
use agentguard_sys::channel::{Channel, MAX_MESSAGE};
use agentguard_sys::poll::{PollFlags, ready};
use agentguard_sys::pool::JobPool;
use agentguard_sys::run;

use super::lookup::{LookupError, Lookups};
use super::resolver::{ResolverCommand, ResolverRequest};
use crate::denial_log::DnsEvent;
use crate::rate_limited_log::RateLimitedLog;

/// The maximum number of concurrent lookups, each of which uses a thread. The resolver process
/// limits each container to far fewer.
const MAX_IN_FLIGHT: usize = 1023;
const RETRY: Duration = Duration::from_secs(2);
const IDLE: Duration = Duration::from_secs(3600);

struct ServedContainer {
    init: Init,
    exit_fd: OwnedFd,
    sockets: DnsIntercept,
}

struct ResolverProcess {
    process: Child,
    channel: Arc<Channel>,
}

impl ResolverProcess {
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

    fn serve(&self, vmid: Vmid, sockets: &DnsIntercept) -> Result<()> {
        self.channel.send(
            &ResolverCommand::Serve(vmid),
            &[sockets.udp.as_fd(), sockets.tcp.as_fd()],
        )
    }
}

impl Drop for ResolverProcess {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

/// Returns the message to log for an unanswered query, if one is needed.
fn event_to_log(
    lookups: &Lookups,
    vmid: Vmid,
    question: &DnsQuestion,
    reason: LookupError,
) -> Option<DnsEvent> {
    match (reason, &question.name) {
        (LookupError::Denied, Some(name)) => Some(DnsEvent::Denied(
            lookups.name_to_log(vmid, name)?,
            lookups.search_config(vmid),
        )),
        (LookupError::Denied, None) => Some(DnsEvent::NoHostName),
        (LookupError::Throttled, _) => Some(DnsEvent::Throttled),
        (LookupError::AddressLimit | LookupError::Disconnected, _) => None,
        (LookupError::Failed(error), _) => Some(DnsEvent::Failed(error)),
    }
}

/// The thread that manages the containers' DNS sockets and the resolver process.
pub struct DnsServer {
    records: RecordWatcher,
    served: BTreeMap<Vmid, ServedContainer>,
    /// The containers whose setup failed and will be retried.
    unserved: BTreeSet<Vmid>,
    last_retry: Instant,
    /// The resolver process, which runs only while at least one container is served.
    resolver: Option<ResolverProcess>,
    lookups: Arc<Lookups>,
    jobs: JobPool,
    log: SyncSender<(Vmid, DnsEvent)>,
    error_log: RateLimitedLog,
}

impl DnsServer {
    pub fn new(log: SyncSender<(Vmid, DnsEvent)>) -> Result<Self> {
        let mut server = Self {
            records: RecordWatcher::watch()?,
            served: BTreeMap::new(),
            unserved: BTreeSet::new(),
            last_retry: Instant::now(),
            resolver: None,
            lookups: Arc::new(Lookups::new()?),
            jobs: JobPool::new(MAX_IN_FLIGHT),
            log,
            error_log: RateLimitedLog::default(),
        };
        server.update(records::recorded());
        Ok(server)
    }

    fn stop_serving(&mut self, vmid: Vmid) {
        if self.served.remove(&vmid).is_some() {
            self.lookups.forget(vmid);
            let sent = self
                .resolver
                .as_ref()
                .map(|resolver| resolver.channel.send(&ResolverCommand::Leave(vmid), &[]));
            if self.served.is_empty() || sent.is_some_and(|sent| sent.is_err()) {
                self.resolver = None;
            }
        }
    }

    fn serve(&mut self, vmid: Vmid, init: Init) -> Result<()> {
        let served = ServedContainer {
            init,
            exit_fd: init.pidfd()?,
            sockets: DnsIntercept::open(init)?,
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

    fn start_resolver(&self) -> Result<ResolverProcess> {
        let resolver = ResolverProcess::start()?;
        self.served
            .iter()
            .try_for_each(|(&vmid, served)| resolver.serve(vmid, &served.sockets))?;
        Ok(resolver)
    }

    fn update(&mut self, vmids: BTreeSet<Vmid>) {
        for vmid in vmids {
            let wanted = running(vmid)
                .filter(|record| record.plan.uses_service_dns())
                .and_then(|record| record.init);
            if wanted != self.served.get(&vmid).map(|served| served.init) {
                self.stop_serving(vmid);
                let outcome = wanted.map_or(Ok(()), |init| self.serve(vmid, init));
                if self
                    .error_log
                    .log_err(&format!("intercept the DNS queries of CT {vmid}"), outcome)
                    .is_none()
                {
                    self.unserved.insert(vmid);
                }
            }
        }
        if self.resolver.is_none() && !self.served.is_empty() {
            let outcome = self.start_resolver();
            self.resolver = self
                .error_log
                .log_err("start the DNS resolver process", outcome);
        }
    }

    fn answer(
        &self,
        channel: &Arc<Channel>,
        vmid: Vmid,
        ticket: u64,
        question: DnsQuestion,
    ) -> Result<()> {
        let lookups = self.lookups.clone();
        let log = self.log.clone();
        let reply = channel.clone();
        let work = move || {
            let answer = lookups.answer(vmid, &question).unwrap_or_else(|reason| {
                let answer = if matches!(reason, LookupError::Denied) {
                    DnsAnswer::Denied
                } else {
                    DnsAnswer::Failed
                };
                if let Some(message) = event_to_log(&lookups, vmid, &question, reason) {
                    let _ = log.try_send((vmid, message));
                }
                answer
            });
            // If sending fails, for example because the records are too large for one message,
            // report a failed lookup instead.
            if reply
                .send(
                    &ResolverCommand::Reply {
                        vmid,
                        ticket,
                        answer,
                    },
                    &[],
                )
                .is_err()
            {
                let _ = reply.send(
                    &ResolverCommand::Reply {
                        vmid,
                        ticket,
                        answer: DnsAnswer::Failed,
                    },
                    &[],
                );
            }
        };
        if self.jobs.spawn(work).is_err() {
            channel.send(
                &ResolverCommand::Reply {
                    vmid,
                    ticket,
                    answer: DnsAnswer::Failed,
                },
                &[],
            )?;
        }
        Ok(())
    }

    /// Handles one request from the resolver process. That process is untrusted, and can only make
    /// queries that a container it serves could make.
    fn handle_request(&self, buffer: &mut [u8]) -> Result<()> {
        let Some(ResolverProcess { channel, .. }) = &self.resolver else {
            return Ok(());
        };
        match channel.receive(buffer)?.0 {
            ResolverRequest::Ask {
                vmid,
                ticket,
                question,
            } if self.served.contains_key(&vmid) => {
                self.answer(channel, vmid, ticket, question)?;
            }
            ResolverRequest::Throttled(vmid) if self.served.contains_key(&vmid) => {
                drop(self.log.try_send((vmid, DnsEvent::Throttled)))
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
                    .map(|served| (served.exit_fd.as_fd(), PollFlags::POLLIN)),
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
                let outcome = self.handle_request(&mut buffer);
                if self
                    .error_log
                    .log_err(
                        "communicate with the resolver process (it will be restarted)",
                        outcome,
                    )
                    .is_none()
                {
                    self.resolver = None;
                    std::thread::sleep(Duration::from_millis(100));
                }
            }
            ended.into_iter().for_each(|vmid| self.stop_serving(vmid));
            if self.last_retry.elapsed() >= RETRY {
                changed.append(&mut self.unserved);
                self.last_retry = Instant::now();
            }
            self.update(changed);
        }
    }
}
