//! `agentguard-proxy@VMID.service`: the supervisor of one container's proxy.
//!
//! The supervisor performs all privileged operations for the proxy, and never reads data from the
//! guest.

mod answers;
pub mod destinations;
mod dial;
pub mod diversion;
pub mod relay;
mod requests;

use std::collections::BTreeSet;
use std::net::{Ipv4Addr, TcpListener};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::process::{Child, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use nix::poll::PollFlags;
use rustix::net::Shutdown;
use signal_hook::consts::SIGTERM;

use agentguard_guard::node::container::lxc::Init;
use agentguard_guard::node::container::veths;
use agentguard_guard::node::filter::events::{LinkEvents, Records};
use agentguard_guard::node::filter::records;
use agentguard_guard::node::paths::RUN;
use agentguard_guard::node::proxy::{self, PROGRAM, ProxyState, Totals};
use agentguard_guestfs::placeholders::tell_guest;
use agentguard_guestfs::trust::Trust;
use agentguard_plan::model::plan::NetworkPlan;
use agentguard_proxy_protocol::{Answer, MAX_CONNECTIONS, Order, Question, Report, Setup};
use agentguard_pve::id::Vmid;
use agentguard_sys::channel::{Channel, MAX_MESSAGE};
use agentguard_sys::files::{self, private_dir};
use agentguard_sys::poll::ready;
use agentguard_sys::run;

use answers::{Answerer, Guest};
use diversion::Diversion;
use requests::RequestLog;

const SENDING: Duration = Duration::from_secs(5);
const WINDING_UP: Duration = Duration::from_secs(1);
const SAVE_EVERY: Duration = Duration::from_millis(100);
const IDLE: Duration = Duration::from_secs(60);

enum End {
    /// The container has stopped, or no longer needs a proxy.
    NotNeeded,
    /// systemd stopped the service.
    Stopped,
}

struct Keeper {
    vmid: Vmid,
    guest: Arc<Guest>,
    links: LinkEvents,
    process: Child,
    channel: Arc<Channel>,
    /// The listening socket, until it is passed to the proxy.
    listener: Option<TcpListener>,
    diversion: Diversion,
    answerer: Arc<Answerer>,
    /// The number of setup messages that the proxy has not answered yet.
    unanswered: usize,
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

impl Keeper {
    fn start(vmid: Vmid, init: Init, plan: NetworkPlan) -> Result<Self> {
        let (listener, diversion) = init.inside(|| {
            let listener = TcpListener::bind((Ipv4Addr::UNSPECIFIED, 0))?;
            rustix::net::listen(&listener, 1024)?;
            let diversion = Diversion::create(listener.local_addr()?.port())?;
            Ok((listener, diversion))
        })?;
        // Subscribe first, so that no change is missed.
        let links = LinkEvents::subscribe()?;
        let connected = veths::connected(&plan)?;
        let (parent_end, child_end) = Channel::pair(SENDING)?;
        let mut command = run::system(PROGRAM);
        command
            .arg("serve")
            .arg(private_dir(format!("{RUN}/empty"))?)
            .stdin(child_end.0)
            .stdout(Stdio::null());
        let process = command
            .spawn()
            .with_context(|| format!("cannot run {PROGRAM}"))?;
        let mut supervisor = Self {
            vmid,
            guest: Arc::new(Guest {
                init,
                plan,
                connected,
            }),
            links,
            process,
            channel: Arc::new(parent_end),
            listener: Some(listener),
            diversion,
            answerer: Arc::default(),
            unanswered: 0,
            certificate: None,
            requests: RequestLog::default(),
            nics: Vec::new(),
        };
        supervisor.set_up()?;
        Ok(supervisor)
    }

    /// Returns the host names that have a secret.
    fn names(&self) -> Vec<String> {
        let names: BTreeSet<_> = self
            .guest
            .plan
            .secret_hosts()
            .map(|host| host.name.to_string())
            .collect();
        names.into_iter().collect()
    }

    /// Returns the certificate to install in the guest. The old one is kept while its names are
    /// unchanged, because a new file would look like a change made by the agent.
    fn lasting(&mut self, new: Option<String>) -> Option<String> {
        let names = self.names();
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
        self.diversion.follow(&self.guest.plan, &self.nics)?;
        let setup = Setup {
            authority_key: proxy::authority_key(self.vmid, self.guest.init),
            names: self.names(),
            checks_names: self.guest.plan.egress.is_by_name(),
            has_allowlist: self.guest.plan.egress.is_allowlist(),
        };
        let listener = self.listener.take();
        self.unanswered += 1;
        self.channel.send(
            &Order::Setup(setup),
            &listener.iter().map(AsFd::as_fd).collect::<Vec<_>>(),
        )
    }

    /// Applies a change to the plan or the NICs. The proxy then rechecks each of its open
    /// connections.
    fn follow(&mut self, plan: NetworkPlan) -> Result<()> {
        let connected = veths::connected(&plan)?;
        if plan == self.guest.plan
            && connected == self.guest.connected
            && nics_inside(self.vmid)? == self.nics
        {
            return Ok(());
        }
        self.guest = Arc::new(Guest {
            init: self.guest.init,
            plan,
            connected,
        });
        self.set_up()
    }

    fn answer(&self, ticket: u64, question: Question) -> Result<()> {
        let answerer = self.answerer.clone();
        let guest = self.guest.clone();
        let channel = self.channel.clone();
        let busy = || {
            Order::Answer(
                ticket,
                Answer::Failed {
                    why: "the proxy is too busy".into(),
                    has_secret: false,
                },
            )
        };
        let too_long = Order::Answer(
            ticket,
            Answer::Refused("its secrets for that host have too many options".into()),
        );
        let is_quick = matches!(question, Question::Check(_));
        let work = move || {
            let (answer, socket) = answerer.answer(&guest, &question);
            let sockets: Vec<_> = socket.iter().map(AsFd::as_fd).collect();
            let _ = channel
                .send(&Order::Answer(ticket, answer), &sockets)
                .or_else(|_| channel.send(&too_long, &[]));
        };
        if is_quick {
            work();
        } else if Arc::strong_count(&self.answerer) > MAX_CONNECTIONS
            || run::background(work).is_err()
        {
            self.channel.send(&busy(), &[])?;
        }
        Ok(())
    }

    fn listen(&mut self, buffer: &mut [u8], state: &mut ProxyState) -> Result<()> {
        let Ok((report, _)) = self.channel.receive(buffer) else {
            let exit_status =
                files::poll(Duration::from_secs(1), || Ok(self.process.try_wait()?))?;
            bail!(
                "the proxy has ended ({})",
                exit_status.map_or("it sent an invalid message".into(), |status| status
                    .to_string())
            );
        };
        self.take(report, state)
    }

    fn take(&mut self, report: Report, state: &mut ProxyState) -> Result<()> {
        match report {
            Report::Question(ticket, question) => self.answer(ticket, question)?,
            Report::Request(request) => self.requests.add(self.vmid, request, &mut state.totals),
            Report::Carried { sent, received } => {
                state.totals.sent = state.totals.sent.saturating_add(sent);
                state.totals.received = state.totals.received.saturating_add(received);
            }
            Report::Authority { .. } if self.unanswered == 0 => {
                bail!("the proxy sent an unsolicited certificate")
            }
            Report::Authority { key, certificate } => {
                self.unanswered -= 1;
                if self.unanswered == 0 {
                    proxy::save_authority_key(self.vmid, self.guest.init, &key)?;
                    let variables = self
                        .guest
                        .plan
                        .secrets
                        .iter()
                        .flat_map(|secret| secret.variables.clone())
                        .collect();
                    let certificate = self.lasting(certificate);
                    tell_guest(
                        self.vmid,
                        self.guest.init,
                        Trust {
                            certificate,
                            variables,
                        },
                    );
                    state.process = Init::of(self.process.id().try_into()?);
                    state.plan = Some(self.guest.plan.clone());
                    state.error = None;
                    state.write(self.vmid)?;
                }
            }
        }
        Ok(())
    }

    /// Makes the proxy close its connections, and logs the requests that this interrupts.
    fn wind_up(&mut self, state: &mut ProxyState) {
        let _ = rustix::net::shutdown(&self.channel, Shutdown::Write);
        let mut buffer = vec![0; MAX_MESSAGE];
        let started = Instant::now();
        while let Some(left) = WINDING_UP.checked_sub(started.elapsed())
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
            if matches!(report, Report::Request(_) | Report::Carried { .. }) {
                let _ = self.take(report, state);
            }
        }
    }

    fn serve(&mut self, records: &Records, state: &mut ProxyState) -> Result<End> {
        let ended = self.guest.init.watch()?;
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
            let timeout = if saved.0 == state.totals && Arc::strong_count(&self.answerer) == 1 {
                IDLE
            } else {
                SAVE_EVERY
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
                return Ok(End::Stopped);
            }
            if has_ended {
                return Ok(End::NotNeeded);
            }
            // If the directory was removed, the record is missing until the service writes it again.
            if has_record_events && records.changed()?.contains(&self.vmid) {
                match wanted(self.vmid) {
                    Some((init, plan)) if init == self.guest.init => self.follow(plan)?,
                    _ => return Ok(End::NotNeeded),
                }
            }
            if has_link_events && self.links.concern(self.vmid) {
                self.follow(self.guest.plan.clone())?;
            }
            if has_report {
                self.listen(&mut buffer, state)?;
            }
            state.totals.refused += self.answerer.take_refused();
            if saved.0 != state.totals && saved.1.elapsed() >= SAVE_EVERY {
                // If /run is full, the only effect is stale counters.
                let _ = state.write(self.vmid);
                saved = (state.totals, Instant::now());
            }
        }
    }
}

impl Drop for Keeper {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

fn wanted(vmid: Vmid) -> Option<(Init, NetworkPlan)> {
    let record = records::running(vmid).filter(|record| record.plan.is_proxied())?;
    Some((record.init?, record.plan))
}

/// Runs the supervisor for a container. After an error, systemd restarts it.
pub fn run(vmid: Vmid) -> Result<()> {
    let records = Records::watch()?;
    let Some((init, plan)) = wanted(vmid) else {
        return proxy::forget(vmid);
    };
    let fresh = ProxyState {
        init,
        process: None,
        plan: None,
        totals: Totals::default(),
        error: None,
    };
    let mut state = ProxyState::read(vmid)
        .filter(|state| state.init == init)
        .unwrap_or(fresh);
    // Write the state file first, because a quarantine uses it to find the proxy.
    state.write(vmid)?;
    let outcome = Keeper::start(vmid, init, plan).and_then(|mut supervisor| {
        let outcome = supervisor.serve(&records, &mut state);
        supervisor.wind_up(&mut state);
        outcome
    });
    if !matches!(outcome, Ok(End::NotNeeded)) {
        state.error = outcome.as_ref().err().map(|error| format!("{error:#}"));
        let _ = state.write(vmid);
        return outcome.map(drop);
    }
    let is_cut_off = records::readable(vmid).is_some_and(|record| record.plan.nics.is_empty());
    if init.is_alive() && !is_cut_off {
        tell_guest(vmid, init, Trust::default());
    }
    proxy::forget(vmid)
}
