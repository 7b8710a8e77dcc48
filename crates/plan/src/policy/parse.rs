//! Parses the policy file, and reports each error with its line number.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::LazyLock;

use toml_edit::{Document, Item, TableLike, Value};

use super::access_entry::AccessEntry;
use super::domains::{BUILTIN_TOML, DomainEntry, Presets, parse_preset_name};
use super::section_path::{SECTION_KEYS, SectionPath, TOP_KEYS};
use super::settings::{MAX_DOMAINS, MAX_ENTRIES, Policy, PolicySection, SnapshotMode, Waiver};
use super::temporary::{self, MAX_TEMPORARY, TemporaryEntry};
use super::values::{
    is_credential, one_of, parse_admin, parse_allow_entry, parse_chain, parse_id, parse_keep,
    parse_profile,
};
use super::{lints, syntax};
use crate::command;
use crate::model::credentials::{self, Confidence, NOT_SHOWN};
use crate::model::facts::POLICY_FILE;
use crate::model::finding::{Finding, Id};
use crate::model::fix::{CommandLine, Fix};
use crate::model::net::parse_address;
use crate::model::profile::ProfileName;
use crate::model::text::join;

/// The maximum number of errors reported per section. More would only obscure the first ones.
const MAX_ERRORS: usize = 20;

const REMOVE_CREDENTIAL: &str = "remove it from the file with an editor; to give a key to a container, see `agentguard secret set --help`";

static BUILTIN_FILE: LazyLock<Option<Document<&str>>> =
    LazyLock::new(|| Document::parse(BUILTIN_TOML).ok());
static BUILTIN_PRESETS: LazyLock<Presets> = LazyLock::new(|| {
    let mut presets = Presets::default();
    if let Some(item) = BUILTIN_FILE.as_ref().and_then(|file| file.get("presets")) {
        PolicyParser::new(&[], SectionPath::Top).presets(item, &mut presets);
    }
    presets
});

/// Builds a finding for an error in the file. All such errors go through this function, so that
/// none repeats a pasted credential.
fn policy_error(message: String, line: Option<usize>) -> Finding {
    Finding::refuse(
        Id::Policy,
        credentials::redact(&message, Confidence::Possible),
    )
    .at(POLICY_FILE, line)
    .fix("correct it; `man agentguard.toml` lists every key")
}

/// Decodes the file as UTF-8, and strips the byte order mark that Windows editors add.
pub(super) fn decode(bytes: &[u8]) -> Result<&str, Box<Finding>> {
    let text = str::from_utf8(bytes).map_err(|error| {
        let line = bytes
            .iter()
            .take(error.valid_up_to())
            .filter(|&&b| b == b'\n')
            .count()
            + 1;
        policy_error("the policy file is not UTF-8".into(), Some(line)).fix("save it as UTF-8")
    })?;
    Ok(text.trim_start_matches('\u{feff}'))
}

impl Policy {
    /// Parses a policy file. Errors are recorded in the returned policy; see [`Self::errors`].
    pub fn parse(bytes: &[u8]) -> Self {
        let text = match decode(bytes) {
            Ok(text) => text,
            Err(error) => return Self::broken(*error),
        };
        let breaks: Vec<usize> = text.match_indices('\n').map(|(at, _)| at).collect();
        let mut reader = PolicyParser::new(&breaks, SectionPath::Top);
        match Document::parse(text) {
            Ok(document) => reader.policy(document.as_table()),
            Err(error) => Self::broken(policy_error(
                syntax::explain(text, &error),
                reader.line(error.span()),
            )),
        }
    }
}

/// Returns every key that has an error. A preset or a section header is listed under
/// [`SectionPath::Top`], with its dotted path as the key.
pub(super) fn invalid_keys(top: &dyn TableLike) -> BTreeSet<(SectionPath, String)> {
    let mut reader = PolicyParser::new(&[], SectionPath::Top);
    reader.policy(top);
    reader.invalid
}

/// Returns the commands that fix an error in this key, or `None` for an error in a whole section.
fn fix_commands(place: &SectionPath, key: &str) -> Option<Fix> {
    let set = place.set_command();
    let delete = Fix::run("to remove it", set.clone().args(["--delete", key]));
    let is_settable = match place {
        SectionPath::Top => ["admins", "lockout"].contains(&key),
        SectionPath::Container(_) if key == "profile" => true,
        _ => SECTION_KEYS.contains(&key) && key != "waive",
    };
    match (place, key) {
        (SectionPath::Container(_), "id") => Some(Fix::run(
            "if the section is this container's",
            set.args(["--adopt"]),
        )),
        (_, "container" | "defaults" | "presets") => None,
        (SectionPath::Top, "profile") => None,
        _ if key.starts_with("container.") || key.starts_with("profile.") => None,
        _ if is_settable => {
            let option = format!("--{}", key.replace('_', "-"));
            Some(Fix::run("to correct it", set.args([&option, "VALUE"])).and(delete))
        }
        _ => Some(delete),
    }
}

struct PolicyParser<'a> {
    /// The byte offsets of the line breaks.
    line_breaks: &'a [usize],
    place: SectionPath,
    errors: Vec<Finding>,
    warnings: Vec<Finding>,
    /// Every invalid key. Unlike `errors`, this set has no size limit.
    invalid: BTreeSet<(SectionPath, String)>,
}

impl<'a> PolicyParser<'a> {
    fn new(breaks: &'a [usize], place: SectionPath) -> Self {
        Self {
            line_breaks: breaks,
            place,
            errors: Vec::new(),
            warnings: Vec::new(),
            invalid: BTreeSet::new(),
        }
    }

    fn line(&self, span: Option<Range<usize>>) -> Option<usize> {
        span.map(|span| self.line_breaks.partition_point(|&at| at < span.start) + 1)
    }

    fn fail(&mut self, key: &str, span: Option<Range<usize>>, problem: &str) {
        self.invalid.insert((self.place.clone(), key.into()));
        if self.errors.len() >= MAX_ERRORS {
            return;
        }
        if key
            .split('.')
            .chain([key])
            .any(|part| credentials::contains(part, Confidence::Possible))
        {
            let error = policy_error(
                format!("a policy key or section name is wrong: {NOT_SHOWN}"),
                self.line(span),
            );
            return self
                .errors
                .push(error.key(credentials::REDACTED).fix(REMOVE_CREDENTIAL));
        }
        let mut error =
            policy_error(format!("policy key `{key}`: {problem}"), self.line(span)).key(key);
        error.fix = fix_commands(&self.place, key).or(error.fix);
        self.errors.push(error);
    }

    fn warn(&mut self, key: &str, span: Option<Range<usize>>, problem: &str, fix: CommandLine) {
        if self.warnings.len() < MAX_ERRORS {
            let warning =
                Finding::warn(Id::DoubtfulEntry, format!("policy key `{key}`: {problem}"));
            self.warnings
                .push(warning.key(key).at(POLICY_FILE, self.line(span)).fix(fix));
        }
    }

    fn lint(&mut self, key: &str, item: &Item) {
        let mut values: Vec<&Value> = match item.as_array() {
            Some(array) => array.iter().take(MAX_ENTRIES).collect(),
            None => item.as_value().into_iter().collect(),
        };
        if self.invalid.contains(&(self.place.clone(), key.into())) {
            // The fix repeats the list's other entries, and the invalid one may be a pasted key.
            values.retain(|value| {
                !value
                    .as_str()
                    .is_some_and(|text| credentials::contains(text, Confidence::Possible))
            });
        }
        let texts = values.iter().filter_map(|value| value.as_str());
        let rest: Vec<_> = texts
            .filter(|text| lints::lint_entry(key, text).is_none())
            .map(String::from)
            .collect();
        for value in values {
            let text = value.as_str().unwrap_or_default();
            let Some(problem) = lints::lint_entry(key, text) else {
                continue;
            };
            let fix = match (&self.place, key) {
                // A `set` command that repeats the remaining entries would be too long to display.
                (SectionPath::Container(vmid), "allow" | "domains") if rest.len() > 20 => {
                    command!["agentguard", "revoke", vmid, text.trim()]
                }
                _ => lints::replace_list_command(&self.place, key, &rest),
            };
            self.warn(key, value.span(), &problem, fix);
        }
    }

    fn unknown_key(&mut self, table: &dyn TableLike, key: &str, known: &[&str]) {
        let problem = match key {
            "id" | "hostname" | "profile" | temporary::KEY => {
                "it belongs in [container.VMID]".into()
            }
            _ if SECTION_KEYS.contains(&key) => {
                "it belongs in [defaults] or [container.VMID]".into()
            }
            "admins" | "lockout" => {
                "it belongs at the top of the file, before any [section]".into()
            }
            _ => format!("unknown here; the keys are {}", join(known)),
        };
        self.fail(key, table.key(key).and_then(|key| key.span()), &problem);
    }

    fn value<T>(
        &mut self,
        key: &str,
        value: &Value,
        parse: impl Fn(&str) -> Result<T, String>,
    ) -> Option<T> {
        let hidden =
            || format!("a value is refused: {NOT_SHOWN}; store a key with `agentguard secret set`");
        let parsed = match value {
            Value::String(text) if is_credential(key, text.value()) => Err(hidden()),
            // A parser may quote any part of the value, so redacting its message is not enough.
            Value::String(text) => parse(text.value()).map_err(|problem| {
                if credentials::contains(text.value(), Confidence::Possible) {
                    hidden()
                } else {
                    problem
                }
            }),
            Value::Integer(number) => parse(&number.value().to_string()),
            Value::Boolean(flag) => parse(&flag.value().to_string())
                .and(Err("expected text in quotes, found boolean".into())),
            other => Err(format!(
                "expected text in quotes or a number, found {}",
                other.type_name()
            )),
        };
        parsed
            .map_err(|problem| self.fail(key, value.span(), &problem))
            .ok()
    }

    fn scalar<T>(
        &mut self,
        key: &str,
        item: &Item,
        parse: impl Fn(&str) -> Result<T, String>,
    ) -> Option<T> {
        let Some(value) = item.as_value() else {
            self.fail(key, item.span(), "expected a value, found a section");
            return None;
        };
        self.value(key, value, parse)
    }

    fn list<T>(
        &mut self,
        key: &str,
        item: &Item,
        parse: impl Fn(&str) -> Result<T, String>,
    ) -> Vec<T> {
        match item.as_array() {
            Some(array) if array.len() <= MAX_ENTRIES => {
                return array
                    .iter()
                    .filter_map(|value| self.value(key, value, &parse))
                    .collect();
            }
            Some(_) => self.fail(
                key,
                item.span(),
                &format!("a list may have {MAX_ENTRIES} entries at most"),
            ),
            None => self.fail(
                key,
                item.span(),
                &format!("expected a list, as in {key} = [...]"),
            ),
        }
        Vec::new()
    }

    fn table<'i>(&mut self, key: &str, item: &'i Item) -> Option<&'i dyn TableLike> {
        if !item.is_table_like() {
            self.fail(
                key,
                item.span(),
                &format!("expected a section, as in [{key}]"),
            );
        }
        item.as_table_like()
    }

    fn policy(&mut self, top: &dyn TableLike) -> Policy {
        let mut policy = Policy {
            presets: BUILTIN_PRESETS.clone(),
            ..Policy::default()
        };
        if let Some(item) = top.get("presets") {
            self.presets(item, &mut policy.presets);
        }
        for item in BUILTIN_FILE
            .iter()
            .map(|file| file.get("profile"))
            .chain([top.get("profile")])
            .flatten()
        {
            self.profiles(item, &mut policy);
        }
        for (key, item) in top.iter() {
            match key {
                "presets" | "profile" => {}
                "admins" => policy.admins = self.list(key, item, parse_admin),
                "lockout" => {
                    let warns = self.scalar(key, item, |text| {
                        one_of(text, &[("refuse", false), ("warn", true)])
                    });
                    policy.lockout_only_warns = warns == Some(true);
                }
                "defaults" => policy.defaults = self.section(SectionPath::Defaults, item, &policy),
                "container" => {
                    let Some(containers) = self.table(key, item) else {
                        continue;
                    };
                    for (id, item) in containers.iter() {
                        let name = format!("container.{id}");
                        match id.parse() {
                            Ok(vmid) => {
                                let section =
                                    self.section(SectionPath::Container(vmid), item, &policy);
                                policy.containers.insert(vmid, section);
                            }
                            Err(problem) => self.fail(
                                &name,
                                containers.key(id).and_then(|key| key.span()),
                                &problem,
                            ),
                        }
                    }
                }
                _ => self.unknown_key(top, key, TOP_KEYS),
            }
        }
        policy.defaults.errors.append(&mut self.errors);
        policy.defaults.warnings.append(&mut self.warnings);
        policy.defaults.errors.sort_by_key(|error| error.line);
        policy
    }

    /// Parses the profiles. A profile with the same name as a built-in one extends it, so that
    /// setting one key cannot remove the built-in allowlist.
    fn profiles(&mut self, item: &Item, policy: &mut Policy) {
        let Some(table) = item.as_table_like() else {
            let problem = "write [profile.NAME] to define one; profile = \"NAME\" belongs in [container.VMID]";
            return self.fail("profile", item.span(), problem);
        };
        for (name, item) in table.iter() {
            let span = table.key(name).and_then(|key| key.span());
            match name.parse::<ProfileName>() {
                Ok(_) if credentials::has_key(name) => {
                    self.fail(&format!("profile.{name}"), span, NOT_SHOWN)
                }
                Ok(_) if !item.is_table_like() => {
                    self.fail(
                        &format!("profile.{name}"),
                        span,
                        "a profile needs a name, as in [profile.NAME]",
                    );
                }
                Ok(name) => {
                    let section = self.section(SectionPath::Profile(name.clone()), item, policy);
                    let shipped = policy.profiles.remove(&name).unwrap_or_default();
                    policy.profiles.insert(name, section.merge_over(shipped));
                }
                Err(problem) => self.fail(&format!("profile.{name}"), span, &problem),
            }
        }
    }

    fn presets(&mut self, item: &Item, presets: &mut Presets) {
        let Some(table) = self.table("presets", item) else {
            return;
        };
        let member = |text: &str| {
            if text.trim().starts_with('@') {
                return Err(format!(
                    "`{text}`: a preset cannot name another; put both into `domains`"
                ));
            }
            text.parse()
        };
        for (name, item) in table.iter() {
            let key = format!("presets.{name}");
            if SECTION_KEYS.contains(&name) || TOP_KEYS.contains(&name) {
                let problem = format!(
                    "below [presets], this line defines a preset @{name}, and sets no policy key"
                );
                let fix = command!["agentguard", "set", "defaults", "--delete", key];
                self.warn(
                    &key,
                    table.key(name).and_then(|key| key.span()),
                    &problem,
                    fix,
                );
            }
            match parse_preset_name(name) {
                Ok(_) if credentials::has_key(name) => {
                    self.fail(&key, table.key(name).and_then(|key| key.span()), NOT_SHOWN);
                }
                Ok(name) => drop(presets.0.insert(name, self.list(&key, item, member))),
                Err(problem) => {
                    self.fail(&key, table.key(name).and_then(|key| key.span()), &problem)
                }
            }
        }
    }

    fn domains(&mut self, item: &Item, presets: &Presets) -> Vec<DomainEntry> {
        let entries = self.list("domains", item, |text| presets.parse_entry(text));
        if entries
            .iter()
            .map(|entry| presets.size_of(entry))
            .sum::<usize>()
            <= MAX_DOMAINS
        {
            return entries;
        }
        self.fail(
            "domains",
            item.span(),
            &format!("with its presets it may have {MAX_DOMAINS} names at most"),
        );
        Vec::new()
    }

    fn temporary(&mut self, item: &Item, presets: &Presets) -> Vec<TemporaryEntry> {
        let entries = self.list(temporary::KEY, item, |text| {
            let parsed: TemporaryEntry = text.parse()?;
            if let AccessEntry::Name(name) = &parsed.entry {
                presets.parse_entry(&name.to_string())?;
            }
            Ok(parsed)
        });
        let size = |it: &TemporaryEntry| match &it.entry {
            AccessEntry::Name(name) => presets.size_of(name),
            _ => 0,
        };
        let problem = if entries.len() > MAX_TEMPORARY {
            format!("it may have {MAX_TEMPORARY} entries at most")
        } else if entries.iter().map(size).sum::<usize>() > MAX_DOMAINS {
            format!("with its presets it may have {MAX_DOMAINS} names at most")
        } else {
            return entries;
        };
        self.fail(temporary::KEY, item.span(), &problem);
        Vec::new()
    }

    fn section(&mut self, place: SectionPath, item: &Item, policy: &Policy) -> PolicySection {
        let name = place.path().join(".");
        let mut parser = PolicyParser::new(self.line_breaks, place);
        let section = parser
            .table(&name, item)
            .map(|table| parser.settings(table, policy));
        self.invalid.extend(parser.invalid);
        PolicySection {
            errors: parser.errors,
            warnings: parser.warnings,
            ..section.unwrap_or_default()
        }
    }

    fn settings(&mut self, table: &dyn TableLike, policy: &Policy) -> PolicySection {
        let vmid = if let SectionPath::Container(vmid) = self.place {
            Some(vmid)
        } else {
            None
        };
        let of_container = vmid.is_some();
        let answers = [("drop", false), ("reject", true)];
        let modes = [
            ("required", SnapshotMode::Required),
            ("best-effort", SnapshotMode::BestEffort),
            ("off", SnapshotMode::Off),
        ];
        let mut section = PolicySection::default();
        for (key, item) in table.iter() {
            match key {
                "id" if of_container => {
                    section.id = self.scalar(key, item, |text| parse_id(text, vmid))
                }
                "hostname" if of_container => {
                    section.hostname = self.scalar(key, item, |text| Ok(text.into()))
                }
                "profile" if of_container => {
                    section.profile = self.scalar(key, item, |text| parse_profile(text, policy));
                }
                temporary::KEY if of_container => {
                    section.temporary = self.temporary(item, &policy.presets);
                }
                "egress" => section.egress = self.scalar(key, item, str::parse),
                "blocked" => {
                    section.rejects = self.scalar(key, item, |text| one_of(text, &answers))
                }
                "domains" => section.domains = self.domains(item, &policy.presets),
                "allow" => section.allow = self.list(key, item, parse_allow_entry),
                "deny" => section.deny = self.list(key, item, |text| text.trim().parse()),
                "public" => section.public = self.list(key, item, |text| text.trim().parse()),
                "gateway" => {
                    section.gateway = self.scalar(key, item, |text| parse_address(text.trim()))
                }
                "dns" => {
                    section.dns = Some(self.list(key, item, |text| parse_address(text.trim())))
                }
                "inbound" => section.inbound = Some(self.list(key, item, str::parse)),
                "waive" => section.waive = self.list(key, item, Waiver::parse),
                "secrets" if self.place == SectionPath::Defaults => {
                    self.fail(
                        key,
                        item.span(),
                        "it belongs in a profile or a container's section, since every copy has the defaults",
                    );
                }
                "secrets" => section.secrets = Some(self.list(key, item, str::parse)),
                "snapshots" => {
                    section.snapshots = self.scalar(key, item, |text| one_of(text, &modes))
                }
                "snapshot_interval" => {
                    section.snapshot_interval = self.scalar(key, item, str::parse)
                }
                "keep" => section.keep = self.scalar(key, item, parse_keep),
                "chain" => section.chain = self.scalar(key, item, parse_chain),
                _ if of_container => self.unknown_key(
                    table,
                    key,
                    &[&["id", "hostname", "profile", temporary::KEY], SECTION_KEYS].concat(),
                ),
                _ => self.unknown_key(table, key, SECTION_KEYS),
            }
            self.lint(key, item);
        }
        section
    }
}

#[cfg(test)]
mod tests;
