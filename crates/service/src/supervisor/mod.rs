//! `agentguard-proxy@VMID.service`: the supervisor of one container's proxy.
//!
//! The supervisor performs all privileged operations for the proxy, and never reads data from the
//! guest.

pub(crate) mod destinations;
mod dial;
pub(crate) mod proxy_redirect;
mod queries;
pub(crate) mod relay;
mod requests;

use std::collections::BTreeSet;
use std::net::{Ipv4Addr, TcpListener};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::process::{Child, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use signal_hook::consts::SIGTERM;

use agentguard_guard::node::container::lxc::Init;
use agentguard_guard::node::container::veths;
use agentguard_guard::node::filter::events::{LinkEvents, RecordWatcher};
use agentguard_guard::node::filter::records;
use agentguard_guard::node::proxy::{self, PROGRAM, ProxyState, ProxyTotals};
use agentguard_guard::state::Location;
use agentguard_guestfs::placeholders::update_guest;
use agentguard_guestfs::trust::TrustConfig;
use agentguard_plan::model::plan::NetworkPlan;
use agentguard_proxy_protocol::{
    MAX_CONNECTIONS, PrivateCa, ProxyMessage, ProxyQuery, ProxySetup, SupervisorAnswer,
    SupervisorMessage,
};
use agentguard_pve::id::Vmid;
use agentguard_sys::channel::{Channel, MAX_MESSAGE};
use agentguard_sys::files::{self};
use agentguard_sys::poll::{PollFlags, ready};
use agentguard_sys::pool::JobPool;
use agentguard_sys::{clock, net, run};

use proxy_redirect::ProxyRedirect;
use queries::{ProxiedGuest, QueryHandler};
use requests::RequestLog;

const SEND_TIMEOUT: Duration = Duration::from_secs(5);
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(1);
const SAVE_INTERVAL: Duration = Duration::from_millis(100);
const IDLE: Duration = Duration::from_secs(60);
/// How often to read the clock while the plan has an entry that will expire.
const EXPIRY_INTERVAL: Duration = Duration::from_millis(500);
/// The maximum number of queries that are answered at the same time, each on its own thread.
const MAX_PENDING_QUERIES: usize = MAX_CONNECTIONS - 1;

enum ExitReason {
    /// The container has stopped, or no longer needs a proxy.
    NotNeeded,
    /// systemd stopped the service.
    Stopped,
}

struct Supervisor {
    vmid: Vmid,
    /// The plan in the container's record. `guest` has this plan as it applies now.
    recorded: NetworkPlan,
    /// The time at which the next temporary entry expires.
    next_deadline: Option<i64>,
    guest: Arc<ProxiedGuest>,
    links: LinkEvents,
    process: Child,
    channel: Arc<Channel>,
    /// The listening socket, until it is passed to the proxy.
    listener: Option<TcpListener>,
    redirect: ProxyRedirect,
    handler: Arc<QueryHandler>,
    jobs: JobPool,
    /// The number of setup messages that the proxy has not answered yet.
    pending_setups: usize,
    /// The CA certificate, and the names that it covers.
    certificate: Option<(Vec<String>, String)>,
    requests: RequestLog,
    /// The interface indexes inside the container. The redirect table refers to them, so it must be
    /// updated when a NIC is replugged.
    nics: Vec<u32>,
}

fn nics_inside(vmid: Vmid) -> Result<Vec<u32>> {
    Ok(veths::of(vmid)?
        .into_iter()
        .filter_map(|(_, veth)| veth.peer)
        .collect())
}

impl Supervisor {
    fn start(vmid: Vmid, init: Init, plan: NetworkPlan) -> Result<Self> {
        let (listener, redirect) = init.in_network_namespace(|| {
            let listener = TcpListener::bind((Ipv4Addr::UNSPECIFIED, 0))?;
            net::set_backlog(&listener, 1024)?;
            let redirect = ProxyRedirect::create(listener.local_addr()?.port())?;
            Ok((listener, redirect))
        })?;
        // Subscribe first, so that no change is missed.
        let links = LinkEvents::subscribe()?;
        let connected = veths::connected(&plan)?;
        let (parent_end, child_end) = Channel::pair(SEND_TIMEOUT)?;
        let mut command = run::system(PROGRAM);
        command
            .arg("serve")
            .arg(Location::EmptyDir.create_dir()?)
            .stdin(child_end.0)
            .stdout(Stdio::null());
        let process = command
            .spawn()
            .with_context(|| format!("cannot run {PROGRAM}"))?;
        let now = clock::now();
        let mut supervisor = Self {
            vmid,
            guest: Arc::new(ProxiedGuest {
                init,
                plan: plan.at(now).into_owned(),
                connected,
            }),
            next_deadline: plan.deadlines_after(now).pop_first(),
            recorded: plan,
            links,
            process,
            channel: Arc::new(parent_end),
            listener: Some(listener),
            redirect,
            handler: Arc::default(),
            jobs: JobPool::new(MAX_PENDING_QUERIES),
            pending_setups: 0,
            certificate: None,
            requests: RequestLog::default(),
            nics: Vec::new(),
        };
        supervisor.set_up()?;
        Ok(supervisor)
    }

    /// Returns the host names that have a secret.
    fn secret_host_names(&self) -> Vec<String> {
        let names: BTreeSet<_> = self
            .guest
            .plan
            .secret_hosts()
            .map(|host| host.name.to_string())
            .collect();
        names.into_iter().collect()
    }

    fn private_cas(&self) -> Vec<PrivateCa> {
        let secrets = self.guest.plan.secrets.iter();
        secrets
            .filter_map(|secret| {
                let hosts = secret.hosts.iter();
                Some(PrivateCa {
                    certificates: secret.ca.clone()?,
                    servers: hosts
                        .map(|host| (host.name.to_string(), host.port))
                        .collect(),
                })
            })
            .collect()
    }

    /// Returns the certificate to install in the guest. The old one is kept while its names are
    /// unchanged, because a new file would look like a change made by the agent.
    fn stable_certificate(&mut self, new: Option<String>) -> Option<String> {
        let names = self.secret_host_names();
        if self
            .certificate
            .as_ref()
            .is_none_or(|(old, _)| *old != names)
        {
            self.certificate = new.map(|new| (names, new));
        }
        self.certificate
            .as_ref()
            .map(|(_, certificate)| certificate.clone())
    }

    fn set_up(&mut self) -> Result<()> {
        self.nics = nics_inside(self.vmid)?;
        self.redirect.apply(&self.guest.plan, &self.nics)?;
        let setup = ProxySetup {
            authority_key: proxy::ca_key(self.vmid, self.guest.init),
            names: self.secret_host_names(),
            private_cas: self.private_cas(),
            checks_names: self.guest.plan.egress.is_by_name(),
            has_allowlist: self.guest.plan.egress.is_allowlist(),
        };
        let listener = self.listener.take();
        self.pending_setups += 1;
        self.channel.send(
            &SupervisorMessage::Setup(setup),
            &listener.iter().map(AsFd::as_fd).collect::<Vec<_>>(),
        )
    }

    /// Applies a change to the plan or the NICs. The proxy then rechecks each of its open
    /// connections.
    fn update(&mut self, recorded: NetworkPlan) -> Result<()> {
        let now = clock::now();
        self.next_deadline = recorded.deadlines_after(now).pop_first();
        let plan = recorded.at(now).into_owned();
        let connected = veths::connected(&plan)?;
        if recorded == self.recorded
            && plan == self.guest.plan
            && connected == self.guest.connected
            && nics_inside(self.vmid)? == self.nics
        {
            return Ok(());
        }
        self.recorded = recorded;
        self.guest = Arc::new(ProxiedGuest {
            init: self.guest.init,
            plan,
            connected,
        });
        self.set_up()
    }

    fn answer(&self, ticket: u64, question: ProxyQuery) -> Result<()> {
        let handler = self.handler.clone();
        let guest = self.guest.clone();
        let channel = self.channel.clone();
        let busy = || {
            SupervisorMessage::Answer(
                ticket,
                SupervisorAnswer::Failed {
                    why: "the proxy is too busy".into(),
                    has_secret: false,
                },
            )
        };
        let too_long = SupervisorMessage::Answer(
            ticket,
            SupervisorAnswer::Refused("the secrets for that host have too many options".into()),
        );
        let is_quick = matches!(question, ProxyQuery::Check(_));
        let work = move || {
            let (answer, socket) = handler.answer(&guest, &question);
            let sockets: Vec<_> = socket.iter().map(AsFd::as_fd).collect();
            let _ = channel
                .send(&SupervisorMessage::Answer(ticket, answer), &sockets)
                .or_else(|_| channel.send(&too_long, &[]));
        };
        if is_quick {
            work();
        } else if self.jobs.spawn(work).is_err() {
            self.channel.send(&busy(), &[])?;
        }
        Ok(())
    }

    fn receive_report(&mut self, buffer: &mut [u8], state: &mut ProxyState) -> Result<()> {
        let Ok((report, _)) = self.channel.receive(buffer) else {
            let exit_status =
                files::poll(Duration::from_secs(1), || Ok(self.process.try_wait()?))?;
            bail!(
                "the proxy has exited ({})",
                exit_status.map_or("it sent an invalid message".into(), |status| status
                    .to_string())
            );
        };
        self.handle_report(report, state)
    }

    fn handle_report(&mut self, report: ProxyMessage, state: &mut ProxyState) -> Result<()> {
        match report {
            ProxyMessage::Question(ticket, question) => self.answer(ticket, question)?,
            ProxyMessage::Request(request) => {
                self.requests.add(self.vmid, request, &mut state.totals)
            }
            ProxyMessage::Carried { sent, received } => {
                state.totals.sent = state.totals.sent.saturating_add(sent);
                state.totals.received = state.totals.received.saturating_add(received);
            }
            ProxyMessage::Authority { .. } if self.pending_setups == 0 => {
                bail!("the proxy sent an unsolicited certificate")
            }
            ProxyMessage::Authority { key, certificate } => {
                self.pending_setups -= 1;
                if self.pending_setups == 0 {
                    proxy::save_ca_key(self.vmid, self.guest.init, &key)?;
                    let variables = self
                        .guest
                        .plan
                        .secrets
                        .iter()
                        .flat_map(|secret| secret.variables.clone())
                        .collect();
                    let certificate = self.stable_certificate(certificate);
                    state.certificate.clone_from(&certificate);
                    update_guest(
                        self.vmid,
                        self.guest.init,
                        TrustConfig {
                            certificate,
                            variables,
                        },
                    );
                    state.process = Init::of(self.process.id().try_into()?);
                    state.plan = Some(self.recorded.clone());
                    state.error = None;
                    state.write(self.vmid)?;
                }
            }
        }
        Ok(())
    }

    /// Makes the proxy close its connections, and logs the requests that this interrupts.
    fn shut_down(&mut self, state: &mut ProxyState) {
        let _ = self.channel.shut_down_sending();
        let mut buffer = vec![0; MAX_MESSAGE];
        let started = Instant::now();
        while let Some(left) = SHUTDOWN_TIMEOUT.checked_sub(started.elapsed())
            && let Ok(has_report) = ready(&[(self.channel.as_fd(), PollFlags::POLLIN)], left)
        {
            // A signal also interrupts the wait, and a quarantine sends SIGTERM at exactly this
            // point.
            if has_report != [true] {
                continue;
            }
            let Ok((report, _)) = self.channel.receive(&mut buffer) else {
                break;
            };
            if matches!(
                report,
                ProxyMessage::Request(_) | ProxyMessage::Carried { .. }
            ) {
                let _ = self.handle_report(report, state);
            }
        }
    }

    fn serve(&mut self, records: &RecordWatcher, state: &mut ProxyState) -> Result<ExitReason> {
        let ended = self.guest.init.pidfd()?;
        let (stopped, on_signal) = UnixStream::pair()?;
        signal_hook::low_level::pipe::register(SIGTERM, on_signal)?;
        let mut buffer = vec![0; MAX_MESSAGE];
        let mut saved = (state.totals, Instant::now());
        loop {
            let all = [
                stopped.as_fd(),
                ended.as_fd(),
                records.as_fd(),
                self.links.as_fd(),
                self.channel.as_fd(),
            ]
            .map(|fd| (fd, PollFlags::POLLIN));
            let timeout = if saved.0 != state.totals || !self.jobs.is_idle() {
                SAVE_INTERVAL
            } else if self.next_deadline.is_some() {
                EXPIRY_INTERVAL
            } else {
                IDLE
            };
            let [
                is_stopped,
                has_ended,
                has_record_events,
                has_link_events,
                has_report,
            ] = ready(&all, timeout)?[..]
            else {
                continue;
            };
            if is_stopped {
                return Ok(ExitReason::Stopped);
            }
            if has_ended {
                return Ok(ExitReason::NotNeeded);
            }
            // If the directory was removed, the record is missing until the service writes it
            // again.
            if has_record_events && records.changed()?.contains(&self.vmid) {
                match proxied_container(self.vmid) {
                    Some((init, plan)) if init == self.guest.init => self.update(plan)?,
                    _ => return Ok(ExitReason::NotNeeded),
                }
            }
            let has_expired = self.next_deadline.is_some_and(|time| time <= clock::now());
            if (has_link_events && self.links.affects(self.vmid)) || has_expired {
                self.update(self.recorded.clone())?;
            }
            if has_report {
                self.receive_report(&mut buffer, state)?;
            }
            state.totals.refused += self.handler.take_refused();
            if saved.0 != state.totals && saved.1.elapsed() >= SAVE_INTERVAL {
                // If /run is full, the only effect is stale counters.
                let _ = state.write(self.vmid);
                saved = (state.totals, Instant::now());
            }
        }
    }
}

impl Drop for Supervisor {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

fn proxied_container(vmid: Vmid) -> Option<(Init, NetworkPlan)> {
    let record = records::running(vmid).filter(|record| record.plan.is_proxied())?;
    Some((record.init?, record.plan))
}

/// Runs the supervisor for a container. After an error, systemd restarts it.
pub fn run(vmid: Vmid) -> Result<()> {
    let records = RecordWatcher::watch()?;
    let Some((init, plan)) = proxied_container(vmid) else {
        return proxy::remove_state(vmid);
    };
    let fresh = ProxyState {
        init,
        process: None,
        plan: None,
        certificate: None,
        totals: ProxyTotals::default(),
        error: None,
    };
    let mut state = ProxyState::read(vmid)
        .filter(|state| state.init == init)
        .unwrap_or(fresh);
    // Write the state file first, because a quarantine uses it to find the proxy.
    state.write(vmid)?;
    let outcome = Supervisor::start(vmid, init, plan).and_then(|mut supervisor| {
        let outcome = supervisor.serve(&records, &mut state);
        supervisor.shut_down(&mut state);
        outcome
    });
    if !matches!(outcome, Ok(ExitReason::NotNeeded)) {
        state.error = outcome.as_ref().err().map(|error| format!("{error:#}"));
        let _ = state.write(vmid);
        return outcome.map(drop);
    }
    let is_cut_off = records::readable(vmid).is_some_and(|record| record.plan.nics.is_empty());
    if init.is_alive() && !is_cut_off {
        update_guest(vmid, init, TrustConfig::default());
    }
    proxy::remove_state(vmid)
}
