//! The messages between the service and the resolver process.

use serde::{Deserialize, Serialize};

use agentguard_dns::message::{DnsAnswer, DnsQuestion};
use agentguard_pve::id::Vmid;

/// A message from the service to the resolver process.
#[derive(Serialize, Deserialize)]
pub enum ResolverCommand {
    /// Starts serving a container. The message carries its UDP and TCP sockets.
    Serve(Vmid),
    Leave(Vmid),
    Reply {
        vmid: Vmid,
        ticket: u64,
        answer: DnsAnswer,
    },
}

/// A message from the resolver process to the service.
#[derive(Serialize, Deserialize)]
pub enum ResolverRequest {
    Ask {
        vmid: Vmid,
        ticket: u64,
        question: DnsQuestion,
    },
    Throttled(Vmid),
}
