//! `agentguard set`

use std::fmt::Display;

use anyhow::{Result, anyhow, ensure};
use clap::{ArgGroup, Args};

use agentguard_admin::set::SectionChange;
use agentguard_admin::set::result::SetTarget;
use agentguard_admin::set::shared::restore;
use agentguard_plan::model::net::{Net, parse_address};
use agentguard_plan::model::secret::SecretName;
use agentguard_plan::policy::{KeyChange, arguments, parse_admin};
use agentguard_pve::id::Vmid;
use agentguard_sandbox::policy::change_section;

use super::change::{self, ChangeMode};
use super::container;
use super::output::{OutputFormat, Passed};

fn parse_set_target(text: &str) -> Result<SetTarget, String> {
    if text == "defaults" {
        return Ok(SetTarget::Shared(None));
    }
    if let Some(name) = text.strip_prefix("profile.") {
        return Ok(SetTarget::Shared(Some(name.parse()?)));
    }
    let vmid = container::parse(text);
    vmid.map(SetTarget::Container)
        .map_err(|problem| format!("write `defaults` or a VMID; {problem}"))
}

#[derive(Args)]
#[command(group = ArgGroup::new("section").conflicts_with("Keys"))]
pub struct SetArgs {
    /// The policy section to change: a container, `defaults` for all containers, or a profile,
    /// which is created if it does not exist
    #[arg(value_name = "VMID|defaults|profile.NAME", value_parser = parse_set_target)]
    subject: SetTarget,
    #[command(flatten)]
    keys: Keys,
    /// Assign the section to the container that now has this VMID, regardless of the id or hostname
    /// recorded in the section
    #[arg(long, group = "section")]
    adopt: bool,
    /// Remove the section, even if the container no longer exists
    #[arg(long, group = "section")]
    reset: bool,
    /// Replace the section with a copy of another container's
    #[arg(long, group = "section", value_name = "VMID")]
    copy_from: Option<Vmid>,
    /// Only for `defaults`: restore the settings that were lost when the policy file was emptied or
    /// truncated
    #[arg(long, group = "section")]
    restore: bool,
    #[command(flatten)]
    mode: ChangeMode,
}

#[derive(Args)]
struct Keys {
    /// The policy profile to apply, such as claude or codex
    #[arg(long, value_name = "NAME")]
    profile: Option<String>,
    /// How outbound access to the internet is restricted
    #[arg(long, value_name = "MODE", value_parser = ["internet", "strict", "allowlist", "learn", "none"])]
    egress: Option<String>,
    /// Whether a blocked connection times out (drop) or fails immediately (reject)
    #[arg(long, value_name = "MODE", value_parser = ["drop", "reject"])]
    blocked: Option<String>,
    /// The domain names, wildcards and presets in the allowlist
    #[arg(long, value_name = "NAME,...")]
    domains: Vec<String>,
    /// The secrets that the proxy may add to the container's requests; see `agentguard secret`
    #[arg(long, value_name = "NAME,...")]
    secrets: Vec<String>,
    /// The local destinations that the container may reach; use `agentguard allow` to add a single
    /// entry
    #[arg(long, value_name = "TARGET,...")]
    allow: Vec<String>,
    /// Additional addresses and networks to block in the same way as the LAN
    #[arg(long, value_name = "NET,...")]
    deny: Vec<String>,
    /// Private or reserved networks to treat as part of the internet, such as 198.18.0.0/15
    #[arg(long, value_name = "NET,...")]
    public: Vec<String>,
    /// The gateway for a NIC that has none in its configuration or DHCP lease
    #[arg(long, value_name = "ADDR")]
    gateway: Option<String>,
    /// The local DNS resolvers that the container may use
    #[arg(long, value_name = "ADDR,...")]
    dns: Vec<String>,
    /// The container's ports that other hosts may connect to
    #[arg(long, value_name = "PORT,...")]
    inbound: Vec<String>,
    /// Add a waiver for a line of the container's configuration that would otherwise be refused;
    /// may be repeated
    #[arg(long, value_name = "LINE")]
    waive: Vec<String>,
    /// Whether a snapshot is taken at each start, and whether the start is refused without one
    #[arg(long, value_name = "MODE", value_parser = ["required", "best-effort", "off"])]
    snapshots: Option<String>,
    /// How often to take a snapshot while the container is running, such as 12h or 1d, or off
    #[arg(long, value_name = "TIME")]
    snapshot_interval: Option<String>,
    /// The number of most recent snapshots to keep
    #[arg(long, value_name = "N")]
    keep: Option<String>,
    /// An additional hookscript to run, such as local:snippets/mine.sh
    #[arg(long, value_name = "SCRIPT")]
    chain: Option<String>,
    /// Only for `defaults`: the administrator addresses and networks that must remain able to reach
    /// the node
    #[arg(long, value_name = "NET,...")]
    admins: Vec<String>,
    /// Only for `defaults`: whether to refuse a start or only warn if an administrator would be
    /// locked out
    #[arg(long, value_name = "MODE", value_parser = ["refuse", "warn"])]
    lockout: Option<String>,
    /// Remove keys from the section so that their defaults apply; also accepts a misspelled key
    /// that is in the file
    #[arg(long, value_name = "KEY,...", value_delimiter = ',')]
    delete: Vec<String>,
}

/// Parses the values of a list option, dropping duplicates. Returns `None` if the option was not
/// given.
fn list<T: Display>(
    key: &'static str,
    words: &[String],
    parse: impl Fn(&str) -> Result<T, String>,
) -> Result<Option<KeyChange>> {
    let mut entries = Vec::new();
    let texts = words
        .iter()
        .flat_map(|word| word.split([',', ';']))
        .map(str::trim);
    for text in texts.filter(|text| !text.is_empty()) {
        let entry = parse(text)
            .map_err(|problem| anyhow!("--{key}: {problem}"))?
            .to_string();
        if !entries.contains(&entry) {
            entries.push(entry);
        }
    }
    Ok((!words.is_empty()).then_some(KeyChange::List(key, entries)))
}

impl Keys {
    fn changes(&self) -> Result<Vec<KeyChange>> {
        for word in &self.inbound {
            arguments::inbound_list(word).map_err(|problem| anyhow!("--inbound: {problem}"))?;
        }
        let value = |key, text: &Option<String>| {
            text.as_ref()
                .map(|text| KeyChange::Value(key, text.trim().into()))
        };
        let given = [
            value("profile", &self.profile),
            value("egress", &self.egress),
            value("blocked", &self.blocked),
            list("domains", &self.domains, arguments::domain)?,
            list("secrets", &self.secrets, str::parse::<SecretName>)?,
            list("allow", &self.allow, arguments::allow_entry)?,
            list("deny", &self.deny, str::parse::<Net>)?,
            list("public", &self.public, str::parse::<Net>)?,
            value("gateway", &self.gateway),
            list("dns", &self.dns, parse_address)?,
            list("inbound", &self.inbound, arguments::inbound)?,
            value("snapshots", &self.snapshots),
            value("snapshot_interval", &self.snapshot_interval),
            value("keep", &self.keep),
            value("chain", &self.chain),
            list("admins", &self.admins, |text| {
                parse_admin(text).map(|_| text.to_owned())
            })?,
            value("lockout", &self.lockout),
        ];
        // Deletions come first, so that `--delete waive --waive LINE` replaces the list of waivers.
        let mut changes: Vec<_> = self
            .delete
            .iter()
            .map(|key| KeyChange::Delete(key.trim().into()))
            .collect();
        for change in given.into_iter().flatten() {
            let key = change.key();
            ensure!(
                changes.iter().all(|other| other.key() != key),
                "give either --{} or --delete {key}",
                key.replace('_', "-")
            );
            changes.push(change);
        }
        changes.extend(self.waive.iter().cloned().map(KeyChange::Waive));
        ensure!(
            !changes.is_empty(),
            "specify what to change, as in --egress allowlist; `agentguard set --help` lists the keys"
        );
        Ok(changes)
    }
}

impl SetArgs {
    /// Fails if a key has an invalid value.
    pub fn check_keys(&self) -> Result<()> {
        self.keys.changes().map(drop)
    }
}

pub fn run(args: &SetArgs, out: OutputFormat) -> Result<Passed> {
    if args.restore {
        let is_for_all = matches!(args.subject, SetTarget::Shared(None));
        ensure!(
            is_for_all,
            "--restore applies to the whole file; use: agentguard set defaults --restore"
        );
        return change::run(args.mode, out, restore);
    }
    let change = match args.copy_from {
        Some(source) => SectionChange::CopyFrom(source),
        None if args.adopt => SectionChange::Adopt,
        None if args.reset => SectionChange::Reset,
        None => SectionChange::Keys(args.keys.changes()?),
    };
    change::run(args.mode, out, |steps| {
        change_section(steps, &args.subject, &change)
    })
}
