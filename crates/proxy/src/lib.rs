//! The proxy for one container. It checks the server name of each connection, and adds secrets to
//! the requests that they apply to.
//!
//! The proxy has no privileges, files or network access. Its supervisor passes it each socket over
//! standard input.

mod anonymous;
mod body;
mod connection;
mod exchange;
mod git;
mod github;
mod hello;
mod path;
mod pattern;
mod private_ca;
mod refusal;
mod relay;
mod rules;
mod socket;
mod supervisor;
mod tls;
mod upstream;
mod usage;

#[cfg(any(test, fuzzing))]
pub mod fuzz;
#[cfg(test)]
mod tests;

use std::os::fd::AsFd;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use tokio::net::TcpListener;
use tokio::sync::{Semaphore, watch};

use agentguard_proxy_protocol::{MAX_CONNECTIONS, ProxyMessage, ProxySetup};
use agentguard_sys::channel::Channel;
use agentguard_sys::sandbox;

use connection::ProxyConfig;
use relay::buffer::MemoryBudget;
use supervisor::SupervisorClient;
use tls::{CertificateAuthority, ClientConfigs};

async fn accept(listener: TcpListener, shared: watch::Receiver<Arc<ProxyConfig>>) -> Result<()> {
    let slots = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    loop {
        let slot = slots.clone().acquire_owned().await?;
        let Ok((guest, _)) = listener.accept().await else {
            tokio::time::sleep(Duration::from_millis(50)).await;
            continue;
        };
        let shared = shared.clone();
        tokio::spawn(async move {
            // An error affects only this connection.
            let _ = connection::serve_redirected(guest, shared).await;
            drop(slot);
        });
    }
}

async fn set_up(
    setup: ProxySetup,
    supervisor: &Arc<SupervisorClient>,
    clients: &Arc<ClientConfigs>,
    memory: &MemoryBudget,
) -> Result<Arc<ProxyConfig>> {
    let authority = CertificateAuthority::new(setup.authority_key.as_deref(), &setup.names)?;
    supervisor
        .report(&ProxyMessage::Authority {
            key: authority.key.clone(),
            certificate: authority.certificate.clone(),
        })
        .await?;
    Ok(Arc::new(ProxyConfig {
        supervisor: supervisor.clone(),
        clients: clients.clone(),
        private_cas: setup.private_cas,
        authority,
        checks_names: setup.checks_names,
        has_allowlist: setup.has_allowlist,
        memory: memory.clone(),
    }))
}

async fn serve(channel: Channel, clients: Arc<ClientConfigs>) -> Result<()> {
    let (supervisor, mut setups) = SupervisorClient::start(channel)?;
    let (setup, listener) = setups.recv().await.context("the supervisor has exited")?;
    let listener =
        std::net::TcpListener::from(listener.context("the supervisor sent no listening socket")?);
    listener.set_nonblocking(true)?;
    let memory = MemoryBudget::default();
    let (publish, shared) = watch::channel(set_up(setup, &supervisor, &clients, &memory).await?);
    tokio::spawn(accept(TcpListener::from_std(listener)?, shared));
    while let Some((setup, _)) = setups.recv().await {
        publish.send_replace(set_up(setup, &supervisor, &clients, &memory).await?);
    }
    supervisor.set_blocking()
}

pub fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args_os()
        .skip(1)
        .map(|word| word.to_string_lossy().into_owned())
        .collect();
    match &arguments[..] {
        [command, name] if command == "hello" => Ok(serde_json::to_writer(
            std::io::stdout(),
            &tls::probe_hello(name)?,
        )?),
        [command] if command == "certificates" => {
            let text = std::io::read_to_string(std::io::stdin())?;
            let result = private_ca::normalize(&text).map_err(|error| error.to_string());
            Ok(serde_json::to_writer(std::io::stdout(), &result)?)
        }
        [command, empty_directory] if command == "serve" => {
            let channel = Channel(std::io::stdin().as_fd().try_clone_to_owned()?);
            let clients = Arc::new(ClientConfigs::with_system_roots()?);
            let runtime = tokio::runtime::Builder::new_current_thread()
                .enable_all()
                .build()?;
            sandbox::enter(Path::new(empty_directory))?;
            runtime.block_on(serve(channel, clients))
        }
        _ => bail!("agentguard runs this program itself; see `agentguard secret --help`"),
    }
}
