//! Reads the policy file, and finds every mistake in it with its line.

use std::ops::Range;

use ipnetwork::IpNetwork;
use toml_edit::{Document, Item, TableLike, Value};

use super::domains::{DomainEntry, Presets, SHIPPED, parse_preset_name};
use super::settings::{MAX_DOMAINS, MAX_ENTRIES, Policy, Section, Snapshots, Waiver};
use crate::model::container_id::ContainerId;
use crate::model::facts::{POLICY_FILE, is_our_hookscript};
use crate::model::finding::{Finding, Id};
use crate::model::net::{AllowEntry, parse_address};
use crate::model::text::join;
use crate::pve::id::Vmid;
use crate::pve::storage::split_snippet;

const TOP_KEYS: &[&str] = &["admins", "lockout", "defaults", "container", "presets"];
const SECTION_KEYS: &[&str] = &[
    "egress",
    "domains",
    "allow",
    "deny",
    "public",
    "gateway",
    "dns",
    "inbound",
    "waive",
    "snapshots",
    "keep",
    "chain",
];
/// More would only bury the first.
const MAX_ERRORS: usize = 20;

fn mistake(message: String, line: Option<usize>) -> Finding {
    Finding::refuse(Id::Policy, message)
        .at(POLICY_FILE, line)
        .fix("correct it; `man agentguard.toml` lists every key")
}

/// The file as text, without the byte order mark that Windows editors add.
pub(super) fn decode(bytes: &[u8]) -> Result<&str, Box<Finding>> {
    let text = str::from_utf8(bytes).map_err(|error| {
        let line = bytes.iter().take(error.valid_up_to()).filter(|&&b| b == b'\n').count() + 1;
        mistake("the policy file is not UTF-8".into(), Some(line)).fix("save it as UTF-8")
    })?;
    Ok(text.trim_start_matches('\u{feff}'))
}

impl Policy {
    pub fn parse(bytes: &[u8]) -> Self {
        let text = match decode(bytes) {
            Ok(text) => text,
            Err(error) => return Self::broken(*error),
        };
        let breaks: Vec<usize> = text.match_indices('\n').map(|(at, _)| at).collect();
        let mut reader = Reader { breaks: &breaks, errors: Vec::new() };
        match Document::parse(text) {
            Ok(document) => reader.policy(document.as_table()),
            Err(error) => {
                let culprit = error
                    .span()
                    .and_then(|span| text.get(span))
                    .filter(|part| (1..=60).contains(&part.len()));
                let culprit = culprit.map(|part| format!(" at `{part}`")).unwrap_or_default();
                let message = format!(
                    "the policy file is not valid TOML{culprit}: {}",
                    error.message().trim().replace('\n', "; ")
                );
                Self::broken(mistake(message, reader.line(error.span())))
            }
        }
    }
}

pub fn parse_admin(text: &str) -> Result<IpNetwork, String> {
    let network: IpNetwork =
        text.trim().parse().map_err(|_| format!("`{text}` is not an address or a network"))?;
    if network.ip() != network.network() {
        let (host, net, prefix) = (network.ip(), network.network(), network.prefix());
        return Err(format!(
            "`{text}` has host bits set; write {host} for the host or {net}/{prefix} for the network"
        ));
    }
    Ok(network)
}

fn one_of<T: Copy>(text: &str, choices: &[(&str, T)]) -> Result<T, String> {
    let found = choices.iter().find(|(name, _)| *name == text);
    found
        .map(|(_, value)| *value)
        .ok_or(format!("`{text}` is not one of {}", join(choices.iter().map(|c| c.0))))
}

fn parse_chain(text: &str) -> Result<String, String> {
    match split_snippet(text) {
        None => Err(format!("`{text}` is not a hookscript such as local:snippets/mine.sh")),
        Some(_) if is_our_hookscript(text) => Err("agentguard cannot be chained to itself".into()),
        Some(_) => Ok(text.into()),
    }
}

fn parse_allow_entry(text: &str) -> Result<AllowEntry, String> {
    text.parse().map_err(|problem| match text.parse::<DomainEntry>() {
        Ok(_) => {
            format!("`{text}` is a name; it belongs in `domains`, and a host on the LAN needs its address")
        }
        Err(_) => problem,
    })
}

fn parse_id(text: &str, vmid: Option<Vmid>) -> Result<ContainerId, String> {
    let id: ContainerId = text.parse()?;
    if Some(id.vmid) != vmid {
        return Err(format!("it is the id of CT {}; remove this line from the copied section", id.vmid));
    }
    Ok(id)
}

fn parse_keep(text: &str) -> Result<usize, String> {
    text.parse()
        .ok()
        .filter(|keep| (1..=1000).contains(keep))
        .ok_or(format!("`{text}` is not a number from 1 to 1000"))
}

struct Reader<'a> {
    /// Where the line breaks are.
    breaks: &'a [usize],
    errors: Vec<Finding>,
}

impl Reader<'_> {
    fn line(&self, span: Option<Range<usize>>) -> Option<usize> {
        span.map(|span| self.breaks.partition_point(|&at| at < span.start) + 1)
    }

    fn fail(&mut self, key: &str, span: Option<Range<usize>>, problem: &str) {
        if self.errors.len() < MAX_ERRORS {
            self.errors.push(mistake(format!("policy key `{key}`: {problem}"), self.line(span)).key(key));
        }
    }

    fn unknown(&mut self, table: &dyn TableLike, key: &str, known: &[&str]) {
        let problem = match key {
            "id" | "hostname" => "it belongs in [container.VMID]".into(),
            _ if SECTION_KEYS.contains(&key) => "it belongs in [defaults] or [container.VMID]".into(),
            "admins" | "lockout" => "it belongs at the top of the file, before any [section]".into(),
            _ => format!("unknown here; the keys are {}", join(known)),
        };
        self.fail(key, table.key(key).and_then(|key| key.span()), &problem);
    }

    fn value<T>(&mut self, key: &str, value: &Value, parse: impl Fn(&str) -> Result<T, String>) -> Option<T> {
        let parsed = match value {
            Value::String(text) => parse(text.value()),
            Value::Integer(number) => parse(&number.value().to_string()),
            Value::Boolean(flag) => {
                parse(&flag.value().to_string()).and(Err("expected text in quotes, found boolean".into()))
            }
            other => Err(format!("expected text in quotes or a number, found {}", other.type_name())),
        };
        parsed.map_err(|problem| self.fail(key, value.span(), &problem)).ok()
    }

    fn one<T>(&mut self, key: &str, item: &Item, parse: impl Fn(&str) -> Result<T, String>) -> Option<T> {
        let Some(value) = item.as_value() else {
            self.fail(key, item.span(), "expected a value, found a section");
            return None;
        };
        self.value(key, value, parse)
    }

    fn list<T>(&mut self, key: &str, item: &Item, parse: impl Fn(&str) -> Result<T, String>) -> Vec<T> {
        match item.as_array() {
            Some(array) if array.len() <= MAX_ENTRIES => {
                return array.iter().filter_map(|value| self.value(key, value, &parse)).collect();
            }
            Some(_) => self.fail(key, item.span(), &format!("a list may have {MAX_ENTRIES} entries at most")),
            None => self.fail(key, item.span(), &format!("expected a list, as in {key} = [...]")),
        }
        Vec::new()
    }

    fn table<'i>(&mut self, key: &str, item: &'i Item) -> Option<&'i dyn TableLike> {
        if !item.is_table_like() {
            self.fail(key, item.span(), &format!("expected a section, as in [{key}]"));
        }
        item.as_table_like()
    }

    fn policy(&mut self, top: &dyn TableLike) -> Policy {
        let mut policy = Policy::default();
        let shipped = Document::parse(SHIPPED).ok();
        for item in shipped.iter().map(|file| file.get("presets")).chain([top.get("presets")]).flatten() {
            self.presets(item, &mut policy.presets);
        }
        for (key, item) in top.iter() {
            match key {
                "presets" => {}
                "admins" => policy.admins = self.list(key, item, parse_admin),
                "lockout" => {
                    let warns =
                        self.one(key, item, |text| one_of(text, &[("refuse", false), ("warn", true)]));
                    policy.lockout_only_warns = warns == Some(true);
                }
                "defaults" => policy.defaults = self.section(key, None, item, &policy.presets),
                "container" => {
                    let Some(containers) = self.table(key, item) else { continue };
                    for (id, item) in containers.iter() {
                        let name = format!("container.{id}");
                        match id.parse() {
                            Ok(vmid) => {
                                let section = self.section(&name, Some(vmid), item, &policy.presets);
                                policy.containers.insert(vmid, section);
                            }
                            Err(problem) => {
                                self.fail(&name, containers.key(id).and_then(|key| key.span()), &problem)
                            }
                        }
                    }
                }
                _ => self.unknown(top, key, TOP_KEYS),
            }
        }
        policy.defaults.errors.append(&mut self.errors);
        policy.defaults.errors.sort_by_key(|error| error.line);
        policy
    }

    fn presets(&mut self, item: &Item, presets: &mut Presets) {
        let Some(table) = self.table("presets", item) else { return };
        let member = |text: &str| {
            if text.trim().starts_with('@') {
                return Err(format!("`{text}`: a preset cannot name another; put both into `domains`"));
            }
            text.parse()
        };
        for (name, item) in table.iter() {
            let key = format!("presets.{name}");
            match parse_preset_name(name) {
                Ok(name) => drop(presets.0.insert(name, self.list(&key, item, member))),
                Err(problem) => self.fail(&key, table.key(name).and_then(|key| key.span()), &problem),
            }
        }
    }

    fn domains(&mut self, item: &Item, presets: &Presets) -> Vec<DomainEntry> {
        let entries = self.list("domains", item, |text| presets.parse_entry(text));
        if entries.iter().map(|entry| presets.size_of(entry)).sum::<usize>() <= MAX_DOMAINS {
            return entries;
        }
        self.fail(
            "domains",
            item.span(),
            &format!("with its presets it may have {MAX_DOMAINS} names at most"),
        );
        Vec::new()
    }

    /// `vmid` is None for `[defaults]`.
    fn section(&self, name: &str, vmid: Option<Vmid>, item: &Item, presets: &Presets) -> Section {
        let mut own = Reader { breaks: self.breaks, errors: Vec::new() };
        let section = own.table(name, item).map(|table| own.settings(table, vmid, presets));
        Section { errors: own.errors, ..section.unwrap_or_default() }
    }

    fn settings(&mut self, table: &dyn TableLike, vmid: Option<Vmid>, presets: &Presets) -> Section {
        let of_container = vmid.is_some();
        let modes = [
            ("required", Snapshots::Required),
            ("best-effort", Snapshots::BestEffort),
            ("off", Snapshots::Off),
        ];
        let mut section = Section::default();
        for (key, item) in table.iter() {
            match key {
                "id" if of_container => section.id = self.one(key, item, |text| parse_id(text, vmid)),
                "hostname" if of_container => section.hostname = self.one(key, item, |text| Ok(text.into())),
                "egress" => section.egress = self.one(key, item, str::parse),
                "domains" => section.domains = self.domains(item, presets),
                "allow" => section.allow = self.list(key, item, parse_allow_entry),
                "deny" => section.deny = self.list(key, item, |text| text.trim().parse()),
                "public" => section.public = self.list(key, item, |text| text.trim().parse()),
                "gateway" => section.gateway = self.one(key, item, |text| parse_address(text.trim())),
                "dns" => section.dns = Some(self.list(key, item, |text| parse_address(text.trim()))),
                "inbound" => section.inbound = Some(self.list(key, item, str::parse)),
                "waive" => section.waive = self.list(key, item, Waiver::parse),
                "snapshots" => section.snapshots = self.one(key, item, |text| one_of(text, &modes)),
                "keep" => section.keep = self.one(key, item, parse_keep),
                "chain" => section.chain = self.one(key, item, parse_chain),
                _ if of_container => self.unknown(table, key, &[&["id", "hostname"], SECTION_KEYS].concat()),
                _ => self.unknown(table, key, SECTION_KEYS),
            }
        }
        section
    }
}

#[cfg(test)]
mod tests {
    use crate::model::text::join;
    use crate::policy::{Policy, Snapshots};
    use crate::tests::samples::vmid;

    const EXAMPLE: &str = include_str!("../../packaging/agentguard.toml");

    #[test]
    fn the_shipped_example_means_what_it_says() {
        let policy = Policy::parse(EXAMPLE.as_bytes());
        assert!(policy.containers().all(|vmid| policy.errors(vmid).is_empty()));
        let own = policy.effective(vmid());
        let other = policy.defaults();
        assert_eq!(join(&policy.admins), "192.168.20.0/24");
        assert_eq!((own.egress.to_string(), own.all_domains().len()), ("allowlist".into(), 9));
        assert_eq!(join(&own.allow), "192.168.1.20:11434, 192.168.1.30:8000-8010/tcp");
        assert_eq!(join(&own.inbound), "22, 3000 from 192.168.1.0/24, 60000-60010/udp");
        assert_eq!(
            (join(&other.inbound), join(&other.allow), join(&own.deny)),
            ("22".into(), "".into(), "203.0.113.7".into())
        );
        assert_eq!(
            (own.snapshots, own.keep, own.chain.as_deref()),
            (Snapshots::Required, 5, Some("local:snippets/mine.sh"))
        );
    }

    #[test]
    fn a_bom_and_crlf_change_nothing() {
        let windows = format!("\u{feff}{}", EXAMPLE.replace('\n', "\r\n"));
        assert_eq!(Policy::parse(windows.as_bytes()), Policy::parse(EXAMPLE.as_bytes()));
    }

    #[test]
    fn lists_add_and_other_keys_replace() {
        let text = "[defaults]\nallow = ['10.0.0.1']\ninbound = [80]\nkeep = 2\n[container.101]\nallow = ['10.0.0.2']\ninbound = []\nkeep = 9";
        let own = Policy::parse(text.as_bytes()).effective(vmid());
        assert_eq!((join(&own.allow), own.inbound.len(), own.keep), ("10.0.0.1, 10.0.0.2".into(), 0, 9));
    }

    #[test]
    fn a_mistake_in_one_section_refuses_only_that_container() {
        let policy = Policy::parse(b"[container.101]\n\nalow = []\n[container.102]\nkeep = 3\n");
        let errors = policy.errors(vmid());
        assert_eq!((errors.len(), errors[0].line, errors[0].key.as_deref()), (1, Some(3), Some("alow")));
        assert_eq!(policy.errors("102".parse().unwrap()), []);
    }

    #[test]
    fn every_mistake_is_named_with_its_line() {
        let too_many = format!("[defaults]\nallow = {:?}", vec!["10.0.0.1"; 513]);
        for (text, line, says) in [
            (&b"\nadmins = ['10.0.0.1/8']"[..], 2, "host bits"),
            (b"lockout = true", 1, "not one of refuse, warn"),
            (b"lockout = 1.5", 1, "found float"),
            (b"[defaults]\nallow = ['example.org']", 2, "belongs in `domains`"),
            (b"allow = []", 1, "belongs in [defaults]"),
            (b"[defaults]\nadmins = []", 2, "belongs at the top"),
            (b"[container.101]\nid = '100-000000000001'", 2, "id of CT 100"),
            (b"[default]\n", 1, "unknown here"),
            (b"[container.1O1]\n", 1, "a VMID is"),
            (b"[defaults]\nallow = '10.0.0.1'", 2, "expected a list"),
            (b"[defaults]\ninbound = [\n22,\n70000]", 4, "not a port"),
            (b"[defaults]\nkeep = 0", 2, "1 to 1000"),
            (b"[defaults]\nwaive = ['dev0']", 2, "whole config line"),
            (b"[defaults]\nchain = 'local:snippets/agentguard'", 2, "itself"),
            (b"[defaults]\nchain = 'local:snippets/../x'", 2, "not a hookscript"),
            (b"[defaults]\nallow = [\"10.0.0.1\n", 2, "not valid TOML"),
            (b"\n\n# caf\xe9", 3, "not UTF-8"),
            (too_many.as_bytes(), 2, "512 entries"),
        ] {
            let errors = Policy::parse(text).errors(vmid());
            assert!(
                matches!(&errors[..], [one] if one.line == Some(line) && one.message.contains(says)),
                "{says}: {errors:?}"
            );
        }
    }
}
