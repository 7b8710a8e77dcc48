//! Compares agentguard's parsing of random container configs with Proxmox's.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Debug;

use agentguard_pve::container::{Config, ConfigEntry, ConfigSection, raw_line};
use agentguard_pve::id::Mac;
use agentguard_pve::property::{Nic, Volume, boolean, properties};

use super::{container_files, perl};
use ipnetwork::Ipv4Network;
use serde::Deserialize;
use serde_json::json;

/// Bytes from the oracle, decoded as the parser decodes them.
#[derive(Deserialize)]
#[serde(from = "String")]
struct Text(String);

impl From<String> for Text {
    fn from(bytes: String) -> Self {
        Self(
            String::from_utf8_lossy(&bytes.chars().map(|byte| byte as u8).collect::<Vec<_>>())
                .into(),
        )
    }
}

type Properties = BTreeMap<String, Text>;

#[derive(Deserialize)]
struct OracleSection {
    keys: Properties,
    raw: Vec<(String, Text)>,
    notes: Text,
    /// The NICs, mounts and features that Proxmox accepts.
    parsed: BTreeMap<String, Properties>,
}

#[derive(Deserialize)]
struct OracleConfig {
    current: OracleSection,
    pending: OracleSection,
    snapshots: BTreeMap<String, OracleSection>,
    dropped: Vec<Text>,
    kept_raw_keys: BTreeSet<String>,
    next: OracleSection,
    not_applied: BTreeSet<String>,
}

/// Counts how often each parser accepted the values of one kind.
#[derive(Debug, Default)]
struct ValueCounts {
    both_read: usize,
    both_refuse: usize,
    /// Values that Proxmox rejects, which therefore cannot take effect.
    only_we_read: usize,
    /// Values that agentguard rejects on purpose, which causes the start to be refused.
    only_proxmox_reads: usize,
}

#[derive(Debug, Default)]
struct ConfigComparison {
    sections: usize,
    keys: usize,
    raw_lines: usize,
    dropped_lines: usize,
    pending_applied: usize,
    nics: ValueCounts,
    mounts: ValueCounts,
    features: ValueCounts,
    /// The disagreements in the current file.
    faults: Vec<String>,
}

fn differ<T: PartialEq + Debug>(what: &str, ours: T, theirs: T) -> Option<String> {
    (ours != theirs).then(|| format!("{what}: we read {ours:?}, Proxmox {theirs:?}"))
}

/// Returns whether two values are equivalent. Proxmox normalises booleans and integers.
fn is_equivalent(ours: &str, theirs: &str) -> bool {
    ours == theirs
        || boolean(ours).is_some_and(|on| theirs == if on { "1" } else { "0" })
        || ours
            .parse::<u64>()
            .is_ok_and(|number| number.to_string() == theirs)
}

fn same_values<'a>(
    ours: impl Iterator<Item = (&'a str, &'a str)>,
    theirs: &Properties,
) -> Option<String> {
    let respell = |(key, value)| match theirs.get(key) {
        Some(Text(true_value)) if is_equivalent(value, true_value) => (key, true_value.as_str()),
        _ => (key, value),
    };
    let theirs = theirs
        .iter()
        .map(|(key, value)| (key.as_str(), value.0.as_str()));
    differ(
        "values",
        ours.map(respell).collect::<BTreeMap<_, _>>(),
        theirs.collect(),
    )
}

fn oracle_nic(index: u8, nic: &Properties) -> Option<Nic> {
    let get = |key: &str| nic.get(key).map(|value| value.0.as_str());
    let network = |(address, prefix): (&str, &str)| {
        Ipv4Network::new(address.parse().unwrap(), prefix.parse().unwrap()).unwrap()
    };
    Some(Nic {
        index,
        mac: Mac::parse(get("hwaddr")?)?,
        bridge: get("bridge")?.into(),
        address: get("ip").and_then(|ip| ip.split_once('/')).map(network),
        dhcp: get("ip") == Some("dhcp"),
        gateway: get("gw").map(|gateway| gateway.parse().unwrap()),
        ipv6: get("ip6").is_some_and(|mode| mode != "manual"),
        tag: get("tag").map(String::from),
        firewall: get("firewall") == Some("1"),
        link_down: get("link_down") == Some("1"),
    })
}

/// Returns whether agentguard cannot filter the NIC. Its name, bridge and MAC address must be known
/// in advance.
fn is_unfilterable(entry: &ConfigEntry, nic: &Properties) -> bool {
    let is_defined = (0..32).any(|index| entry.key == format!("net{index}"));
    !is_defined || !entry.value.contains("hwaddr=") || oracle_nic(0, nic).is_none()
}

/// Returns whether the volume cannot be mounted because it has no storage, or because `volume=0`
/// hides a second volume from Proxmox's own check.
fn is_unmountable(entry: &ConfigEntry, mount: &Properties) -> bool {
    let is_nowhere = mount["type"].0 == "volume" && !mount["volume"].0.contains(':');
    is_nowhere || entry.value.split(',').any(|part| part == "volume=0")
}

impl ValueCounts {
    fn add<T>(
        &mut self,
        ours: Result<T, String>,
        theirs: Option<&Properties>,
        may_refuse: impl FnOnce(&Properties) -> bool,
        compare: impl FnOnce(T, &Properties) -> Option<String>,
    ) -> Option<String> {
        let (count, fault) = match (ours, theirs) {
            (Ok(ours), Some(theirs)) => (&mut self.both_read, compare(ours, theirs)),
            (Ok(_), None) => (&mut self.only_we_read, None),
            (Err(_), None) => (&mut self.both_refuse, None),
            (Err(why), Some(theirs)) => (
                &mut self.only_proxmox_reads,
                (!may_refuse(theirs)).then_some(why),
            ),
        };
        *count += 1;
        fault
    }
}

impl ConfigComparison {
    fn file(&mut self, bytes: &[u8], config: &Config, expected: &OracleConfig) {
        let lines = &bytes
            .split(|&byte| byte == b'\n')
            .map(String::from_utf8_lossy)
            .collect::<Vec<_>>();
        self.section(lines, &config.current, &expected.current, expected);
        self.section(lines, &config.pending, &expected.pending, expected);
        let names: Vec<_> = config.snapshots.keys().collect();
        self.faults.extend(differ(
            "snapshots",
            names,
            expected.snapshots.keys().collect(),
        ));
        for (ours, theirs) in config.snapshots.values().zip(expected.snapshots.values()) {
            self.section(lines, ours, theirs, expected);
        }
        self.dropped(lines, config, expected);
        self.next_start(config, expected);
    }

    fn section(
        &mut self,
        lines: &[Cow<str>],
        ours: &ConfigSection,
        theirs: &OracleSection,
        expected: &OracleConfig,
    ) {
        self.sections += 1;
        self.keys += theirs.keys.len();
        // agentguard treats a blank `description:` as a key, but the oracle treats it as Notes.
        let keys = ours
            .keys
            .values()
            .filter(|entry| entry.key != "description");
        self.faults.extend(same_values(
            keys.map(|entry| (&*entry.key, &*entry.value)),
            &theirs.keys,
        ));
        if let Ok(notes) = str::from_utf8(&ours.notes) {
            self.faults
                .extend(differ("notes", notes.trim(), theirs.notes.0.trim()));
        }
        let unprivileged = theirs
            .keys
            .get("unprivileged")
            .is_some_and(|value| value.0 == "1");
        self.faults.extend(differ(
            "unprivileged",
            ours.flag("unprivileged"),
            unprivileged,
        ));

        // agentguard also keeps the raw keys that this Proxmox version drops, and the lines that
        // only LXC sees.
        self.raw_lines += theirs.raw.len();
        let kept = ours
            .raw
            .iter()
            .filter(|entry| expected.kept_raw_keys.contains(&entry.key));
        let kept = kept
            .filter(|entry| raw_line(&lines[entry.line - 1]) == Some((&entry.key, &entry.value)));
        let mut raw: Vec<_> = kept.map(|entry| (&entry.key, &entry.value)).collect();
        let mut true_raw: Vec<_> = theirs
            .raw
            .iter()
            .map(|(key, value)| (key, &value.0))
            .collect();
        raw.sort_by_key(|&(key, _)| key);
        true_raw.sort_by_key(|&(key, _)| key);
        self.faults.extend(differ("raw lines", raw, true_raw));

        for entry in ours.keys.values() {
            let fault = self.value(entry, theirs.parsed.get(&entry.key));
            self.faults
                .extend(fault.map(|fault| format!("line {}: {fault}", entry.line)));
        }
    }

    fn value(&mut self, entry: &ConfigEntry, theirs: Option<&Properties>) -> Option<String> {
        if let Some(index) = entry.index("net") {
            let compare = |nic, theirs: &_| {
                differ("NIC", Some(nic), oracle_nic(index.parse().unwrap(), theirs))
            };
            self.nics.add(
                Nic::parse(entry),
                theirs,
                |nic| is_unfilterable(entry, nic),
                compare,
            )
        } else if entry.key == "rootfs" || entry.index("mp").is_some() {
            let compare = |volume: Volume, theirs: &Properties| {
                let true_volume = match (&*theirs["type"].0, &*theirs["volume"].0) {
                    ("volume", id) => Volume::Managed {
                        storage: id.split(':').next().unwrap(),
                    },
                    (_, path) => Volume::HostPath(path),
                };
                differ("volume", volume, true_volume)
            };
            self.mounts.add(
                Volume::parse(&entry.value),
                theirs,
                |mount| is_unmountable(entry, mount),
                compare,
            )
        } else if entry.key == "features" {
            let compare =
                |features: BTreeMap<_, _>, theirs: &_| same_values(features.into_iter(), theirs);
            self.features
                .add(properties(&entry.value, None), theirs, |_| false, compare)
        } else {
            None
        }
    }

    /// Compares the dropped lines. Proxmox also warns about lines in snapshots and about unknown
    /// raw keys.
    fn dropped(&mut self, lines: &[Cow<str>], config: &Config, expected: &OracleConfig) {
        let warned = expected
            .dropped
            .iter()
            .map(|line| &*line.0)
            .filter(|line| raw_line(line).is_none());
        let mut warned: Vec<_> = warned.collect();
        for line in config.dropped.iter().map(|number| &lines[number - 1]) {
            self.dropped_lines += 1;
            match warned
                .iter()
                .position(|text| text == line || (*text == "delete:" && line.starts_with(text)))
            {
                Some(at) => drop(warned.remove(at)),
                None => self.faults.push(format!("only we drop {line:?}")),
            }
        }
        if config.snapshots.is_empty() {
            self.faults.extend(
                warned
                    .iter()
                    .map(|line| format!("only Proxmox drops {line:?}")),
            );
        }
    }

    /// Compares the configs after pending changes are applied. Proxmox reformats the NICs and
    /// mounts that it applies, and lists detached volumes as unused.
    fn next_start(&mut self, config: &Config, expected: &OracleConfig) {
        if !expected.not_applied.is_empty() {
            return;
        }
        self.pending_applied += usize::from(config.pending != ConfigSection::default());
        let next = config.next_start();
        let counts = |key: &&String| !key.starts_with("unused") && *key != "description";
        let keys: Vec<_> = next.keys.keys().filter(counts).collect();
        let true_keys: Vec<_> = expected.next.keys.keys().filter(counts).collect();
        self.faults
            .extend(differ("keys at the next start", keys, true_keys));
        for (key, entry) in next.keys.iter().filter(|(key, _)| counts(key)) {
            let fault = match expected.next.parsed.get(key) {
                Some(parsed) => Self::default().value(entry, Some(parsed)),
                None => expected
                    .next
                    .keys
                    .get(key)
                    .filter(|value| !is_equivalent(&entry.value, &value.0))
                    .map(|value| value.0.clone()),
            };
            self.faults
                .extend(fault.map(|fault| format!("{key} at the next start: {fault}")));
        }
        let is_known = |(key, value): &&(String, Text)| {
            next.raw.iter().any(|e| e.key == *key && e.value == value.0)
        };
        let missed = expected.next.raw.iter().filter(|line| !is_known(line));
        self.faults
            .extend(missed.map(|(key, _)| format!("{key} is missing at the next start")));
    }
}

#[test]
#[ignore = "needs Proxmox's Perl modules"]
fn container_configs_mean_what_they_mean_to_proxmox() {
    let files: Vec<_> = (0..perl::case_count(20_000))
        .map(container_files::config)
        .collect();
    let configs: Vec<_> = files.iter().map(|bytes| Config::parse(bytes)).collect();
    let questions = files.iter().zip(&configs).map(|(bytes, config)| {
        let sections = [&config.current, &config.pending].into_iter().chain(config.snapshots.values());
        let raw_keys: BTreeSet<_> =
            sections.flat_map(|section| &section.raw).map(|entry| &entry.key).collect();
        json!({"text": bytes.iter().copied().map(char::from).collect::<String>(), "raw_keys": raw_keys})
    });
    let answers = perl::ask(include_str!("container.pl"), &questions.collect::<Vec<_>>());

    let mut comparison = ConfigComparison::default();
    let mut disagreements = 0;
    for (seed, answer) in answers.into_iter().enumerate() {
        comparison.file(
            &files[seed],
            &configs[seed],
            &serde_json::from_value(answer).unwrap(),
        );
        if let Some(fault) = std::mem::take(&mut comparison.faults).first() {
            disagreements += 1;
            if disagreements <= 20 {
                println!("seed {seed}: {fault}\n    {}", files[seed].escape_ascii());
            }
        }
    }
    println!(
        "{} container configs, {disagreements} read differently: {comparison:?}",
        files.len()
    );
    assert_eq!(disagreements, 0);
    for score in [comparison.nics, comparison.mounts, comparison.features] {
        assert!(
            score.both_read > 0 && score.both_refuse > 0,
            "too few cases to show anything: {score:?}"
        );
    }
}
