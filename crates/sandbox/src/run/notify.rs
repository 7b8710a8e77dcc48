//! Notifies the admin of the names that a detached run is denied, because nobody sees its output.

use agentguard_guard::node::log::{ledger, mail};
use agentguard_plan::model::text::shell_quote;

use super::record::RunRecord;

/// All runs share one topic, so that the mail's rate limit applies to the node as a whole.
const TOPIC: &str = "pending";
/// The maximum number of names per run. The agent chooses them, and must not fill the mail queue.
const MAX_NAMES: usize = 10;

/// Queues one line of mail for each name that a run is denied for the first time.
#[derive(Default)]
pub struct DenialNotifier {
    names: usize,
}

impl DenialNotifier {
    /// Reports the entry that would allow a denied name, unless the admin has dismissed it.
    pub fn notify(&mut self, run: &RunRecord, entry: &str) {
        if self.names > MAX_NAMES
            || ledger::read(run.source).is_some_and(|ledger| ledger.is_dismissed(entry))
        {
            return;
        }
        self.names += 1;
        let vmid = run.source.vmid;
        let text = if self.names > MAX_NAMES {
            format!("was denied more names; to list them: agentguard pending {vmid}")
        } else {
            format!(
                "was denied a name that the agent chose; if you trust it: agentguard allow {vmid} {} --for 1h",
                shell_quote(entry)
            )
        };
        mail::enqueue(TOPIC, &format!("CT {vmid}: {run} {text}"));
    }
}
