//! Collects denied lookups for the log, and merges search-domain variants of the same name.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use agentguard_dns::search::{InferredSearchDomain, SearchConfig, SearchVariantMerger};
use agentguard_guard::node::log::journal;
use agentguard_plan::model::event::{Event, EventKind};
use agentguard_plan::model::name::DnsName;
use agentguard_pve::id::Vmid;
use agentguard_sys::clock;

#[derive(Default)]
struct PendingLookups {
    /// The container's name resolution settings, which are replaced at each start. The lookup
    /// handler owns them, and drops them when the container stops.
    search_config: Weak<SearchConfig>,
    /// Keeps the settings alive until `lookups` have been taken, in case the container stops first.
    pending_search_config: Option<Arc<SearchConfig>>,
    variants: SearchVariantMerger,
    lookups: BTreeMap<DnsName, u64>,
}

/// The denied lookups of each container that have not been logged yet.
#[derive(Default)]
pub struct DeniedLookups(BTreeMap<Vmid, PendingLookups>);

fn event(InferredSearchDomain { name, suffix }: InferredSearchDomain) -> Event {
    let text = format!(
        "{suffix} is assumed to be a search domain; such lookups are counted under the name without it"
    );
    Event {
        name: Some(name.to_string()),
        text: Some(text),
        ..Event::new(clock::now(), EventKind::Lookup)
    }
}

impl DeniedLookups {
    pub fn add(&mut self, vmid: Vmid, name: DnsName, naming: Arc<SearchConfig>) {
        let gathered = self.0.entry(vmid).or_default();
        let current = Arc::downgrade(&naming);
        if !gathered.search_config.ptr_eq(&current) {
            gathered.search_config = current;
            gathered.variants = SearchVariantMerger::default();
        }
        gathered.pending_search_config = Some(naming);
        *gathered.lookups.entry(name).or_default() += 1;
    }

    /// Returns the names denied since the last call, each with its count.
    pub fn take(&mut self) -> Vec<(Vmid, DnsName, u64)> {
        let mut all = Vec::new();
        for (&vmid, gathered) in &mut self.0 {
            let Some(naming) = gathered
                .pending_search_config
                .take()
                .or_else(|| gathered.search_config.upgrade())
            else {
                continue;
            };
            let mut lookups = std::mem::take(&mut gathered.lookups);
            for inferred in gathered
                .variants
                .merge(&naming, &mut lookups, clock::uptime_ms())
            {
                let _ = journal::append(vmid, &[event(inferred)]);
            }
            all.extend(lookups.into_iter().map(|(name, count)| (vmid, name, count)));
        }
        // Forget the containers that have stopped.
        self.0
            .retain(|_, gathered| gathered.search_config.upgrade().is_some());
        all
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stopped_container_is_forgotten_after_its_last_lookups_are_taken() {
        let vmid: Vmid = "101".parse().unwrap();
        let name: DnsName = "a.example".parse().unwrap();
        let naming = Arc::new(SearchConfig::default());
        let mut denied = DeniedLookups::default();
        denied.add(vmid, name.clone(), naming.clone());
        assert_eq!(denied.take(), [(vmid, name.clone(), 1)]);
        assert!(denied.0.contains_key(&vmid));

        denied.add(vmid, name.clone(), naming);
        assert_eq!(denied.take(), [(vmid, name, 1)]);
        assert!(denied.0.is_empty());
    }
}
