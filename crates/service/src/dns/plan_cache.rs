//! Provides the plan in force for each DNS query, without parsing the container's record each time.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use agentguard_guard::node::filter::records::Record;
use agentguard_guard::state::Location;
use agentguard_plan::model::plan::NetworkPlan;
use agentguard_pve::id::Vmid;

struct CachedPlan {
    /// The content of the record that `plan` was parsed from.
    source: Vec<u8>,
    plan: Arc<NetworkPlan>,
}

/// The most recently parsed plan of each container.
///
/// Every call reads the record and compares its bytes, so a replaced plan is never returned. File
/// metadata cannot guarantee that: a record is rewritten in place when `/run` is full, inode
/// numbers are reused, and timestamps are coarse. An inotify event could arrive after the next
/// query.
#[derive(Default)]
pub struct PlanCache(Mutex<BTreeMap<Vmid, CachedPlan>>);

impl PlanCache {
    fn entries(&self) -> MutexGuard<'_, BTreeMap<Vmid, CachedPlan>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns the container's plan, or `None` if its record is missing or damaged.
    pub fn current(&self, vmid: Vmid) -> Option<Arc<NetworkPlan>> {
        self.load(vmid, &Location::Record(vmid).path())
    }

    fn load(&self, vmid: Vmid, record: &Path) -> Option<Arc<NetworkPlan>> {
        let source = fs::read(record).ok()?;
        if let Some(cached) = self.entries().get(&vmid)
            && cached.source == source
        {
            return Some(cached.plan.clone());
        }
        let plan = Arc::new(serde_json::from_slice::<Record>(&source).ok()?.plan);
        // This may overwrite a newer entry from another thread, which only costs another parse.
        self.entries().insert(
            vmid,
            CachedPlan {
                source,
                plan: plan.clone(),
            },
        );
        Some(plan)
    }

    /// Frees the entry of a container that is no longer served.
    pub fn forget(&self, vmid: Vmid) {
        self.entries().remove(&vmid);
    }
}

#[cfg(test)]
mod tests {
    use std::fs::File;

    use tempfile::NamedTempFile;

    use agentguard_plan::testing::samples::{STATIC, plan};
    use agentguard_sys::files;

    use super::*;

    fn record_allowing(domain: &str) -> Vec<u8> {
        let policy = format!("[defaults]\negress = 'allowlist'\ndomains = ['{domain}']");
        serde_json::to_vec(&serde_json::json!({ "plan": plan(STATIC, &policy) })).unwrap()
    }

    fn load(cache: &PlanCache, record: &NamedTempFile) -> Option<Arc<NetworkPlan>> {
        cache.load("101".parse().unwrap(), record.path())
    }

    fn allows(cache: &PlanCache, record: &NamedTempFile, name: &str) -> bool {
        load(cache, record)
            .unwrap()
            .allows_name(&name.parse().unwrap())
    }

    /// Returns a record that allows `a.example`, and a cache that has loaded it.
    fn warm_cache() -> (PlanCache, NamedTempFile) {
        let record = NamedTempFile::new().unwrap();
        fs::write(&record, record_allowing("a.example")).unwrap();
        let cache = PlanCache::default();
        assert!(allows(&cache, &record, "a.example"));
        (cache, record)
    }

    #[test]
    fn an_unchanged_record_is_parsed_once() {
        let (cache, record) = warm_cache();
        let first = load(&cache, &record).unwrap();
        assert!(Arc::ptr_eq(&first, &load(&cache, &record).unwrap()));
    }

    #[test]
    fn a_record_replaced_by_rename_applies_at_once() {
        let (cache, record) = warm_cache();
        files::replace(&record, &record_allowing("b.example")).unwrap();
        assert!(!allows(&cache, &record, "a.example"));
        assert!(allows(&cache, &record, "b.example"));
    }

    #[test]
    fn a_rewrite_that_keeps_the_inode_size_and_timestamp_applies_at_once() {
        let (cache, record) = warm_cache();
        let before = fs::metadata(&record).unwrap();
        fs::write(&record, record_allowing("b.example")).unwrap();
        let file = File::open(&record).unwrap();
        file.set_modified(before.modified().unwrap()).unwrap();
        assert_eq!(file.metadata().unwrap().len(), before.len());
        assert!(!allows(&cache, &record, "a.example"));
        assert!(allows(&cache, &record, "b.example"));
    }

    #[test]
    fn a_damaged_or_missing_record_has_no_plan() {
        let (cache, record) = warm_cache();
        for damaged in [&record_allowing("a.example")[..20], b""] {
            fs::write(&record, damaged).unwrap();
            assert!(load(&cache, &record).is_none());
        }
        fs::remove_file(&record).unwrap();
        assert!(load(&cache, &record).is_none());
    }
}
