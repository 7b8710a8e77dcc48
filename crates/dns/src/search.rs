//! Classifies denied DNS lookups: which are routine, and which only repeat another lookup with a
//! search domain appended.

use std::collections::{BTreeMap, BTreeSet};

use agentguard_plan::model::name::DnsName;

/// The time, in milliseconds, within which a C library tries all of its search domains.
const SEARCH_WINDOW_MS: u64 = 5000;
const MAX_RECENT: usize = 256;
/// The maximum number of inferred search domains. These are known only to the container, for
/// example from its DHCP lease.
const MAX_INFERRED: usize = 6;
/// Names that resolvers look up on their own.
const ROUTINE_NAMES: [&str; 4] = [
    "localhost",
    "localhost.localdomain",
    "_dns.resolver.arpa",
    "ipv4only.arpa",
];
/// The prefixes of the SRV records that apt queries before it looks up a mirror.
const APT_SRV_PREFIXES: [&str; 2] = ["_http._tcp.", "_https._tcp."];

/// The hostname and search domains that Proxmox configures for a container. None of this data comes
/// from the guest.
#[derive(Debug, Default)]
pub struct SearchConfig {
    pub hostname: Option<DnsName>,
    pub search: Vec<DnsName>,
}

/// Returns whether the name is a reverse lookup that encodes nothing but an address.
pub fn is_reverse(name: &DnsName) -> bool {
    if let Some(octets) = name.as_str().strip_suffix(".in-addr.arpa") {
        return octets.split('.').count() <= 4
            && octets.split('.').all(|octet| octet.parse::<u8>().is_ok());
    }
    let is_digit =
        |label: &str| label.len() == 1 && label.bytes().all(|byte| byte.is_ascii_hexdigit());
    let digits = name.as_str().strip_suffix(".ip6.arpa");
    digits.is_some_and(|digits| digits.split('.').count() <= 32 && digits.split('.').all(is_digit))
}

/// Returns the host that apt is about to look up, if `name` is one of its SRV queries.
pub fn host_of_srv_query(name: &DnsName) -> Option<DnsName> {
    APT_SRV_PREFIXES
        .iter()
        .find_map(|prefix| name.as_str().strip_prefix(prefix)?.parse().ok())
}

/// Returns every split of a name into a stem and a suffix, shortest stem first.
fn splits(name: &DnsName) -> impl Iterator<Item = (DnsName, DnsName)> {
    let text = name.as_str();
    text.match_indices('.')
        .filter_map(|(at, _)| Some((text[..at].parse().ok()?, text[at + 1..].parse().ok()?)))
}

fn has_dot(name: &DnsName) -> bool {
    name.as_str().contains('.')
}

impl SearchConfig {
    /// Returns the stem that remains after stripping each search domain that the name ends in.
    fn stems(&self, name: &DnsName) -> impl Iterator<Item = DnsName> {
        splits(name)
            .filter(|(_, suffix)| self.search.contains(suffix))
            .map(|(stem, _)| stem)
    }

    /// Returns the original name, if `name` is a dotted name with a search domain appended.
    pub fn original(&self, name: &DnsName) -> Option<DnsName> {
        self.stems(name).find(has_dot)
    }

    /// Returns whether an idle container also looks up this name, in which case the lookup says
    /// nothing about the agent.
    pub fn is_routine(&self, name: &DnsName) -> bool {
        let is_known = |name: &DnsName| {
            let hostname = self.hostname.as_ref().map_or("", DnsName::as_str);
            let short = hostname.split('.').next().unwrap_or(hostname);
            [hostname, short].contains(&name.as_str()) || ROUTINE_NAMES.contains(&name.as_str())
        };
        is_reverse(name) || is_known(name) || self.stems(name).any(|stem| is_known(&stem))
    }
}

/// A lookup that revealed a search domain that Proxmox did not configure.
#[derive(Debug, PartialEq, Eq)]
pub struct InferredSearchDomain {
    pub name: DnsName,
    pub suffix: DnsName,
}

/// Merges denied lookups that differ only by a search domain.
///
/// A name is merged only into a name that is logged, and only if its suffix is a search domain that
/// the admin configured or that the log has already reported.
#[derive(Default)]
pub struct SearchVariantMerger {
    /// The time at which each recent name was denied.
    recent: BTreeMap<DnsName, u64>,
    inferred: BTreeSet<DnsName>,
}

impl SearchVariantMerger {
    /// Merges one batch of lookups and their counts in place. Returns the newly inferred search
    /// domains, which the caller must log.
    pub fn merge(
        &mut self,
        naming: &SearchConfig,
        lookups: &mut BTreeMap<DnsName, u64>,
        now: u64,
    ) -> Vec<InferredSearchDomain> {
        self.recent
            .retain(|_, denied| now < *denied + SEARCH_WINDOW_MS);
        let mut newly_inferred = Vec::new();
        let mut bare = BTreeSet::new();
        // In sorted order, a name precedes its variants.
        for (name, count) in std::mem::take(lookups) {
            let is_search =
                |suffix: &DnsName| naming.search.contains(suffix) || self.inferred.contains(suffix);
            let has_capacity = self.inferred.len() < MAX_INFERRED;
            let variant = splits(&name).find(|(stem, suffix)| {
                let was_denied = lookups.contains_key(stem) || self.recent.contains_key(stem);
                has_dot(stem) && was_denied && (has_capacity || is_search(suffix))
            });
            let Some((stem, suffix)) = variant else {
                bare.extend(naming.stems(&name).filter(|stem| !has_dot(stem)));
                *lookups.entry(name).or_default() += count;
                continue;
            };
            if !is_search(&suffix) {
                self.inferred.insert(suffix.clone());
                newly_inferred.push(InferredSearchDomain { name, suffix });
            }
            *lookups.entry(stem).or_default() += count;
        }
        // Of `db` and `db.example.org`, only the second is worth allowing.
        lookups.retain(|name, _| !bare.contains(name));
        let capacity = MAX_RECENT.saturating_sub(self.recent.len());
        self.recent.extend(
            lookups
                .keys()
                .take(capacity)
                .map(|name| (name.clone(), now)),
        );
        newly_inferred
    }
}

#[cfg(test)]
mod tests {
    use agentguard_plan::model::text::join;

    use super::*;

    fn search_config() -> SearchConfig {
        SearchConfig {
            hostname: "box".parse().ok(),
            search: vec!["home.example".parse().unwrap()],
        }
    }

    /// Returns the log lines and the newly inferred search domains.
    fn fold(variants: &mut SearchVariantMerger, names: &str, now: u64) -> [String; 2] {
        let mut lookups = names
            .split(' ')
            .map(|name| (name.parse().unwrap(), 1))
            .collect();
        let newly_inferred = variants.merge(&search_config(), &mut lookups, now);
        let lines = lookups
            .iter()
            .map(|(name, count)| format!("{name} x{count}"));
        [
            join(lines),
            join(newly_inferred.iter().map(|inferred| &inferred.suffix)),
        ]
    }

    #[test]
    fn a_variant_is_folded_only_into_a_name_that_was_just_denied() {
        let mut variants = SearchVariantMerger::default();
        assert_eq!(
            fold(&mut variants, "a.net.home.example a.net", 0),
            ["a.net x2", ""]
        );
        assert_eq!(
            fold(&mut variants, "a.net.home.example", 1000),
            ["a.net x1", ""]
        );
        assert_eq!(
            fold(&mut variants, "a.net.home.example", 60_000),
            ["a.net.home.example x1", ""]
        );
        assert_eq!(
            fold(&mut variants, "db db.home.example", 60_000),
            ["db.home.example x1", ""]
        );
    }

    #[test]
    fn another_suffix_is_named_once_and_only_a_few_are_folded() {
        let mut variants = SearchVariantMerger::default();
        assert_eq!(
            fold(&mut variants, "a.net a.net.lan", 0),
            ["a.net x2", "lan"]
        );
        assert_eq!(fold(&mut variants, "b.net b.net.lan", 0), ["b.net x2", ""]);
        for suffix in (1..MAX_INFERRED).map(|n| format!("s{n}")) {
            assert_eq!(
                fold(&mut variants, &format!("a.net.{suffix}"), 0)[1],
                suffix
            );
        }
        assert_eq!(
            fold(&mut variants, "a.net.evil.example", 0),
            ["a.net.evil.example x1", ""]
        );
    }

    #[test]
    fn only_names_without_guest_chosen_text_are_routine() {
        let is_routine = |name: &str| search_config().is_routine(&name.parse().unwrap());
        for name in [
            "box",
            "box.home.example",
            "1.10.168.192.in-addr.arpa",
            "f.0.ip6.arpa",
            "localhost",
        ] {
            assert!(is_routine(name), "{name}");
        }
        for name in [
            "box.evil.example",
            "secret.1.in-addr.arpa",
            "beef.ip6.arpa",
            "db.home.example",
        ] {
            assert!(!is_routine(name), "{name}");
        }
    }
}
