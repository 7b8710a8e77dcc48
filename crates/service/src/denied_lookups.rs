//! Collects denied lookups for the log, and merges search-domain variants of the same name.

use std::collections::BTreeMap;
use std::sync::Arc;

use agentguard_dns::search::{InferredSearchDomain, SearchConfig, SearchVariantMerger};
use agentguard_guard::node::log::journal;
use agentguard_plan::model::event::{Event, EventKind};
use agentguard_plan::model::name::DnsName;
use agentguard_pve::id::Vmid;
use agentguard_sys::clock;

struct PendingLookups {
    /// The container's name resolution settings, which are replaced at each start.
    naming: Arc<SearchConfig>,
    variants: SearchVariantMerger,
    lookups: BTreeMap<DnsName, u64>,
}

/// The denied lookups of each container that have not been logged yet.
#[derive(Default)]
pub struct DeniedLookups(BTreeMap<Vmid, PendingLookups>);

fn event(InferredSearchDomain { name, suffix }: InferredSearchDomain) -> Event {
    let text = format!(
        "{suffix} is taken for a search domain; such lookups are counted with the name before it"
    );
    Event {
        name: Some(name.to_string()),
        text: Some(text),
        ..Event::new(clock::now(), EventKind::Lookup)
    }
}

impl DeniedLookups {
    pub fn add(&mut self, vmid: Vmid, name: DnsName, naming: Arc<SearchConfig>) {
        let gathered = self.0.entry(vmid).or_insert_with(|| PendingLookups {
            naming: naming.clone(),
            variants: SearchVariantMerger::default(),
            lookups: BTreeMap::new(),
        });
        if !Arc::ptr_eq(&gathered.naming, &naming) {
            gathered.naming = naming;
            gathered.variants = SearchVariantMerger::default();
        }
        *gathered.lookups.entry(name).or_default() += 1;
    }

    /// Returns the names denied since the last call, each with its count.
    pub fn take(&mut self) -> Vec<(Vmid, DnsName, u64)> {
        let mut all = Vec::new();
        for (&vmid, gathered) in &mut self.0 {
            let mut lookups = std::mem::take(&mut gathered.lookups);
            for inferred in
                gathered
                    .variants
                    .merge(&gathered.naming, &mut lookups, clock::uptime_ms())
            {
                let _ = journal::append(vmid, &[event(inferred)]);
            }
            all.extend(lookups.into_iter().map(|(name, count)| (vmid, name, count)));
        }
        // The lookup handler drops its reference to `naming` when the container stops.
        self.0
            .retain(|_, gathered| Arc::strong_count(&gathered.naming) > 1);
        all
    }
}
