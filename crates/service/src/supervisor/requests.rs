//! Logs and counts the requests that the proxy reports.

use agentguard_guard::node::log::journal;
use agentguard_guard::node::proxy::ProxyTotals;
use agentguard_plan::model::event::{Event, EventKind};
use agentguard_plan::model::token_bucket::{Rate, TokenBucket};
use agentguard_proxy_protocol::LoggedRequest;
use agentguard_pve::id::Vmid;
use agentguard_sys::clock;

/// The rate limit for logging requests that were forwarded. It is higher than the rate at which
/// secrets are granted, so only a misbehaving proxy can reach it, even in a burst.
const SERVED_LOG_RATE: Rate = Rate {
    cost: 5,
    burst: 20_000,
};
/// The rate limit for logging refusals. They cost the guest nothing, and must not displace the
/// requests that used a secret.
const REFUSED_LOG_RATE: Rate = Rate {
    cost: 1000,
    burst: 300,
};
const FLOOD_LOG_RATE: Rate = Rate {
    cost: 600_000,
    burst: 1,
};

/// A rate-limited log of one container's proxied requests.
#[derive(Default)]
pub struct RequestLog {
    served: TokenBucket,
    refused: TokenBucket,
    flood_lines: TokenBucket,
}

impl RequestLog {
    pub fn add(&mut self, vmid: Vmid, request: LoggedRequest, totals: &mut ProxyTotals) {
        totals.requests += 1;
        totals.refused += u64::from(request.is_denied());
        let now = clock::uptime_ms();
        let is_within_limit = if request.used_secret || request.anonymous {
            self.served.try_take(SERVED_LOG_RATE, now)
        } else {
            self.refused.try_take(REFUSED_LOG_RATE, now)
        };
        if is_within_limit {
            let event = Event {
                request: Some(request),
                ..Event::new(clock::now(), EventKind::Request)
            };
            let _ = journal::append(vmid, &[event]);
        } else if self.flood_lines.try_take(FLOOD_LOG_RATE, now) {
            journal::record(
                vmid,
                EventKind::Flood,
                "the proxy refused more requests than the log lists",
            );
        }
    }
}
