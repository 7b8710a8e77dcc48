//! The messages between the service and the resolver process.

use serde::{Deserialize, Serialize};

use agentguard_dns::message::{Answer, Question};
use agentguard_pve::id::Vmid;

/// From the service.
#[derive(Serialize, Deserialize)]
pub enum Order {
    /// With its UDP and its TCP socket.
    Serve(Vmid),
    Leave(Vmid),
    Reply {
        vmid: Vmid,
        ticket: u64,
        answer: Answer,
    },
}

/// To the service.
#[derive(Serialize, Deserialize)]
pub enum Request {
    Ask {
        vmid: Vmid,
        ticket: u64,
        question: Question,
    },
    Throttled(Vmid),
}
