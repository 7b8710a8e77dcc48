//! The messages between the service and the resolver process.

use serde::{Deserialize, Serialize};

use agentguard_dns::message::{Answer, Question};
use agentguard_pve::id::Vmid;

/// A message from the service to the resolver process.
#[derive(Serialize, Deserialize)]
pub enum Order {
    /// Starts serving a container. The message carries its UDP and TCP sockets.
    Serve(Vmid),
    Leave(Vmid),
    Reply {
        vmid: Vmid,
        ticket: u64,
        answer: Answer,
    },
}

/// A message from the resolver process to the service.
#[derive(Serialize, Deserialize)]
pub enum Request {
    Ask {
        vmid: Vmid,
        ticket: u64,
        question: Question,
    },
    Throttled(Vmid),
}
