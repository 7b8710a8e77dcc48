//! Gathers denied lookups for the log, with search-domain variants folded.

use std::collections::BTreeMap;
use std::sync::Arc;

use agentguard_dns::search::{Inferred, Naming, Variants};
use agentguard_guard::node::log::journal;
use agentguard_plan::model::event::{Event, Kind};
use agentguard_plan::model::name::Name;
use agentguard_pve::id::Vmid;
use agentguard_sys::clock;

struct Gathered {
    /// Each start of the container has a new one.
    naming: Arc<Naming>,
    variants: Variants,
    lookups: BTreeMap<Name, u64>,
}

#[derive(Default)]
pub struct DeniedLookups(BTreeMap<Vmid, Gathered>);

fn event(Inferred { name, suffix }: Inferred) -> Event {
    let text = format!(
        "{suffix} is taken for a search domain; such lookups are counted with the name before it"
    );
    Event {
        name: Some(name.to_string()),
        text: Some(text),
        ..Event::new(clock::now(), Kind::Lookup)
    }
}

impl DeniedLookups {
    pub fn add(&mut self, vmid: Vmid, name: Name, naming: Arc<Naming>) {
        let gathered = self.0.entry(vmid).or_insert_with(|| Gathered {
            naming: naming.clone(),
            variants: Variants::default(),
            lookups: BTreeMap::new(),
        });
        if !Arc::ptr_eq(&gathered.naming, &naming) {
            gathered.naming = naming;
            gathered.variants = Variants::default();
        }
        *gathered.lookups.entry(name).or_default() += 1;
    }

    /// The names to log since the last call, each with its count.
    pub fn take(&mut self) -> Vec<(Vmid, Name, u64)> {
        let mut all = Vec::new();
        for (&vmid, gathered) in &mut self.0 {
            let mut lookups = std::mem::take(&mut gathered.lookups);
            for inferred in
                gathered
                    .variants
                    .fold(&gathered.naming, &mut lookups, clock::uptime_ms())
            {
                let _ = journal::append(vmid, &[event(inferred)]);
            }
            all.extend(lookups.into_iter().map(|(name, count)| (vmid, name, count)));
        }
        // The lookups let go of it when the container stops.
        self.0
            .retain(|_, gathered| Arc::strong_count(&gathered.naming) > 1);
        all
    }
}
