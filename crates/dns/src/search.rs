//! Which of a container's denied lookups are routine, and which only repeat another with a search domain.

use std::collections::{BTreeMap, BTreeSet};

use agentguard_plan::model::name::Name;

/// Milliseconds within which a C library goes through its search domains.
const SEARCH_TIME: u64 = 5000;
const MAX_RECENT: usize = 256;
/// Search domains that only the container knows of, such as those of its DHCP lease.
const MAX_INFERRED: usize = 6;
/// Resolvers ask for these by themselves.
const ROUTINE: [&str; 4] = [
    "localhost",
    "localhost.localdomain",
    "_dns.resolver.arpa",
    "ipv4only.arpa",
];
/// apt asks for these SRV records before it looks up a mirror.
const SERVICES: [&str; 2] = ["_http._tcp.", "_https._tcp."];

/// What Proxmox tells a container about names. Nothing of it comes from the container.
#[derive(Debug, Default)]
pub struct Naming {
    pub hostname: Option<Name>,
    pub search: Vec<Name>,
}

/// Whether it asks for the name of an address, and says nothing else.
pub fn is_reverse(name: &Name) -> bool {
    if let Some(octets) = name.as_str().strip_suffix(".in-addr.arpa") {
        return octets.split('.').count() <= 4
            && octets.split('.').all(|octet| octet.parse::<u8>().is_ok());
    }
    let is_digit =
        |label: &str| label.len() == 1 && label.bytes().all(|byte| byte.is_ascii_hexdigit());
    let digits = name.as_str().strip_suffix(".ip6.arpa");
    digits.is_some_and(|digits| digits.split('.').count() <= 32 && digits.split('.').all(is_digit))
}

/// The host that apt is about to look up, if this is its SRV query.
pub fn host_of_service(name: &Name) -> Option<Name> {
    SERVICES
        .iter()
        .find_map(|prefix| name.as_str().strip_prefix(prefix)?.parse().ok())
}

/// Each way to cut a name in two, the shortest start first.
fn splits(name: &Name) -> impl Iterator<Item = (Name, Name)> {
    let text = name.as_str();
    text.match_indices('.')
        .filter_map(|(at, _)| Some((text[..at].parse().ok()?, text[at + 1..].parse().ok()?)))
}

fn has_dot(name: &Name) -> bool {
    name.as_str().contains('.')
}

impl Naming {
    /// What is left of the name without each search domain that it ends in.
    fn stems(&self, name: &Name) -> impl Iterator<Item = Name> {
        splits(name)
            .filter(|(_, suffix)| self.search.contains(suffix))
            .map(|(stem, _)| stem)
    }

    /// The full name that this one repeats with a search domain.
    pub fn original(&self, name: &Name) -> Option<Name> {
        self.stems(name).find(has_dot)
    }

    /// Whether an idle container looks this up, so that it says nothing about the agent.
    pub fn is_routine(&self, name: &Name) -> bool {
        let is_known = |name: &Name| {
            let own = self.hostname.as_ref().map_or("", Name::as_str);
            let short = own.split('.').next().unwrap_or(own);
            [own, short].contains(&name.as_str()) || ROUTINE.contains(&name.as_str())
        };
        is_reverse(name) || is_known(name) || self.stems(name).any(|stem| is_known(&stem))
    }
}

/// A lookup that showed a search domain which Proxmox did not give.
#[derive(Debug, PartialEq, Eq)]
pub struct Inferred {
    pub name: Name,
    pub suffix: Name,
}

/// Folds a container's denied lookups. A name is folded only into one that is logged, and only if the rest of
/// it is a search domain that the admin set or that the log has named.
#[derive(Default)]
pub struct Variants {
    /// When each was denied.
    recent: BTreeMap<Name, u64>,
    inferred: BTreeSet<Name>,
}

impl Variants {
    /// Takes the lookups of one moment, each with its count. The caller must log what is returned.
    pub fn fold(
        &mut self,
        naming: &Naming,
        lookups: &mut BTreeMap<Name, u64>,
        now: u64,
    ) -> Vec<Inferred> {
        self.recent.retain(|_, denied| now < *denied + SEARCH_TIME);
        let mut news = Vec::new();
        let mut bare = BTreeSet::new();
        // In this order a name stands before its variants.
        for (name, count) in std::mem::take(lookups) {
            let is_search =
                |suffix: &Name| naming.search.contains(suffix) || self.inferred.contains(suffix);
            let has_room = self.inferred.len() < MAX_INFERRED;
            let variant = splits(&name).find(|(stem, suffix)| {
                let was_denied = lookups.contains_key(stem) || self.recent.contains_key(stem);
                has_dot(stem) && was_denied && (has_room || is_search(suffix))
            });
            let Some((stem, suffix)) = variant else {
                bare.extend(naming.stems(&name).filter(|stem| !has_dot(stem)));
                *lookups.entry(name).or_default() += count;
                continue;
            };
            if !is_search(&suffix) {
                self.inferred.insert(suffix.clone());
                news.push(Inferred { name, suffix });
            }
            *lookups.entry(stem).or_default() += count;
        }
        // Of `db` and `db.example.org`, only the second is worth allowing.
        lookups.retain(|name, _| !bare.contains(name));
        let room = MAX_RECENT.saturating_sub(self.recent.len());
        self.recent
            .extend(lookups.keys().take(room).map(|name| (name.clone(), now)));
        news
    }
}

#[cfg(test)]
mod tests {
    use agentguard_plan::model::text::join;

    use super::*;

    fn naming() -> Naming {
        Naming {
            hostname: "box".parse().ok(),
            search: vec!["home.example".parse().unwrap()],
        }
    }

    /// The lines, and the search domains that are named.
    fn fold(variants: &mut Variants, names: &str, now: u64) -> [String; 2] {
        let mut lookups = names
            .split(' ')
            .map(|name| (name.parse().unwrap(), 1))
            .collect();
        let news = variants.fold(&naming(), &mut lookups, now);
        let lines = lookups
            .iter()
            .map(|(name, count)| format!("{name} x{count}"));
        [
            join(lines),
            join(news.iter().map(|inferred| &inferred.suffix)),
        ]
    }

    #[test]
    fn a_variant_is_folded_only_into_a_name_that_was_just_denied() {
        let mut variants = Variants::default();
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
        let mut variants = Variants::default();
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
    fn only_what_carries_no_text_of_the_guest_is_routine() {
        let is_routine = |name: &str| naming().is_routine(&name.parse().unwrap());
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
