//! Resolves names with the resolvers of a running container.

use std::time::Duration;

use agentguard_dns::upstream;
use agentguard_guard::node::filter::records;
use agentguard_plan::model::learned::LearnedAddress;
use agentguard_plan::policy::AccessEntry;
use agentguard_pve::id::Vmid;
use agentguard_sys::run;

const MAX_LOOKUPS: usize = 32;
/// Timeout for each resolver. If a resolver is slower, only the check of the result is lost.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(1);

/// Resolves the names in parallel. Returns nothing unless the container uses the service for DNS.
pub(super) fn resolve_exact_names(vmid: Vmid, openings: &[AccessEntry]) -> Vec<LearnedAddress> {
    let Some(record) = records::running(vmid).filter(|record| record.plan.uses_service_dns())
    else {
        return Vec::new();
    };
    let mut lookups = Vec::new();
    for name in openings
        .iter()
        .filter_map(AccessEntry::exact_name)
        .take(MAX_LOOKUPS)
    {
        let name = name.clone();
        let resolvers = record.plan.forwarders.clone();
        lookups.extend(run::background(move || {
            let addresses = upstream::addresses(&resolvers, &name, LOOKUP_TIMEOUT);
            let admission = |address| LearnedAddress {
                address,
                name: name.clone(),
                until: u64::MAX,
            };
            addresses.into_iter().map(admission).collect::<Vec<_>>()
        }));
    }
    lookups
        .into_iter()
        .filter_map(|lookup| lookup.recv().ok())
        .flatten()
        .collect()
}
