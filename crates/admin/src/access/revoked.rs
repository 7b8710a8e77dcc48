//! Reports what is still open after `revoke`.

use agentguard_plan::command;
use agentguard_plan::judge::fixes;
use agentguard_plan::model::entries::AllowEntry;
use agentguard_plan::model::facts::POLICY_FILE;
use agentguard_plan::model::finding::{Finding, Id, Severity};
use agentguard_plan::model::fix::{CommandLine, Fix};
use agentguard_plan::model::name::Domain;
use agentguard_plan::model::net::{Net, Ports};
use agentguard_plan::model::plan::{Decision, Egress, WEB_PORTS};
use agentguard_plan::model::text::join_commas;
use agentguard_plan::policy::{AccessEntry, DomainEntry, EffectivePolicy, Policy};
use agentguard_pve::firewall::ReachState;
use agentguard_pve::id::Vmid;
use agentguard_sys::clock;

use crate::explain::network_state::NetworkState;

/// The state of a container after `revoke`.
pub struct Revocation<'a> {
    pub situation: &'a NetworkState,
    /// The policy file, which provides the defaults and presets.
    pub file: &'a Policy,
    /// The container's effective policy after the revocation.
    pub policy: &'a EffectivePolicy,
    /// Whether any entry was removed.
    pub has_changed: bool,
}

/// An option of `agentguard set`, and its value.
type SetOption = [String; 2];

/// Returns the `agentguard set` option that replaces a list.
fn replace_list<T: std::fmt::Display>(
    key: &str,
    entries: impl IntoIterator<Item = T>,
) -> SetOption {
    [format!("--{key}"), join_commas(entries)]
}

/// Returns the `set` option that keeps everything `layer` adds to `base`, except `entry`. Returns
/// None if `layer` does not add that entry.
fn without(
    entry: &AccessEntry,
    layer: &EffectivePolicy,
    base: &EffectivePolicy,
) -> Option<SetOption> {
    let inherited: Vec<_> = AccessEntry::all_in(base).collect();
    let added = || AccessEntry::all_in(layer).filter(|opening| !inherited.contains(opening));
    if matches!(entry, AccessEntry::Inbound(_)) || added().all(|opening| opening != *entry) {
        return None;
    }
    Some(replace_list(
        entry.key(),
        added().filter(|opening| opening.key() == entry.key() && opening != entry),
    ))
}

/// Returns the `set` options that preserve the settings which the container gets from its profile,
/// except `domains` and waivers.
fn kept_without_profile(
    effective: &EffectivePolicy,
    profile: &EffectivePolicy,
    defaults: &EffectivePolicy,
) -> Vec<SetOption> {
    let options = |policy: &EffectivePolicy| {
        let mut inbound = policy.inbound.clone();
        inbound.sort_by_key(|entry| entry.from == Net::ALL);
        [
            Some(replace_list("egress", [policy.egress])),
            Some(replace_list(
                "blocked",
                [if policy.rejects { "reject" } else { "drop" }],
            )),
            Some(replace_list("allow", &policy.allow)),
            Some(replace_list("deny", &policy.deny)),
            Some(replace_list("public", &policy.public)),
            Some(replace_list("gateway", policy.gateway)),
            policy.dns.as_ref().map(|named| replace_list("dns", named)),
            Some(replace_list("inbound", inbound)),
            Some(replace_list("snapshots", [policy.snapshots.as_str()])),
            Some(replace_list(
                "snapshot-interval",
                [policy.snapshot_interval],
            )),
            Some(replace_list("keep", [policy.keep])),
            Some(replace_list("chain", &policy.chain)),
        ]
    };
    let is_from_profile = options(profile)
        .into_iter()
        .zip(options(defaults))
        .map(|(option, default)| option != default);
    let mut kept: Vec<_> = options(effective)
        .into_iter()
        .zip(is_from_profile)
        .filter(|(_, is_from)| *is_from)
        .filter_map(|(option, _)| option)
        .collect();
    if !effective.listed_secrets().is_empty() {
        kept.push(replace_list("secrets", effective.listed_secrets()));
    }
    kept
}

/// Returns the command that revokes one entry.
pub(super) fn revoke_command(vmid: Vmid, entry: &AccessEntry) -> CommandLine {
    let command = command!["agentguard", "revoke", vmid];
    match entry {
        AccessEntry::Inbound(inbound) => command.args(["--inbound", &inbound.to_string()]),
        _ => command.args([entry]),
    }
}

impl Revocation<'_> {
    /// Returns the command that removes an entry. Except for `inbound`, a container's section
    /// cannot remove an entry inherited from `[defaults]` or its profile.
    fn removal(&self, entry: &AccessEntry) -> Fix {
        let vmid = self.situation.plan.vmid;
        let defaults = self.file.defaults();
        if let Some(option) = without(entry, &defaults, &Policy::default().defaults()) {
            return Fix::from(command!["agentguard", "set", "defaults"].args(option))
                .and("that closes it for every container");
        }
        let Some(name) = &self.policy.profile else {
            return revoke_command(vmid, entry).into();
        };
        let profile = self.file.resolve(None, Some(name));
        let Some(option) = without(entry, &profile, &defaults) else {
            return revoke_command(vmid, entry).into();
        };
        // The admin's profile section can only add to a built-in profile. To lose a built-in entry,
        // the container must stop using the profile.
        let shipped = Policy::parse(b"").resolve(None, Some(name));
        if without(entry, &shipped, &defaults).is_none() {
            return Fix::from(
                command!["agentguard", "set", format!("profile.{name}")].args(option),
            )
            .and("that closes it for every container with that profile");
        }
        let mut options = kept_without_profile(self.policy, &profile, &defaults);
        options.extend(without(entry, self.policy, &defaults));
        Fix::from(fixes::set(vmid, ["--delete", "profile"]).args(options.concat())).and(format!(
            "that removes the profile {name} from the container"
        ))
    }

    fn by_entry(&self, opening: &AccessEntry, entry: &AccessEntry) -> Finding {
        let finding = Finding::refuse(
            Id::StillOpen,
            format!("{opening} is still opened by the entry `{entry}`"),
        );
        finding
            .key(opening.key())
            .at(POLICY_FILE, None)
            .fix(self.removal(entry))
    }

    fn still_opens(&self, entry: &Domain, revoked: &Domain) -> bool {
        let shares_a_port = match (entry.port(), revoked.port()) {
            (Some(entry_port), Some(port)) => entry_port == port,
            (None, Some(port)) => self.policy.egress != Egress::Strict || WEB_PORTS.contains(&port),
            (_, None) => true,
        };
        shares_a_port && entry.overlaps(revoked)
    }

    fn name(&self, opening: &AccessEntry, entry: &DomainEntry) -> Option<Finding> {
        let egress = self.policy.egress;
        if egress >= Egress::Learn {
            let finding = Finding::refuse(
                Id::StillOpen,
                format!("with egress = \"{egress}\" every name is open"),
            );
            let fix = fixes::set(self.situation.plan.vmid, ["--egress", "allowlist"]);
            return Some(finding.key("egress").fix(fix));
        }
        let revoked = self.file.expand(entry);
        let overlaps =
            |other: &Domain| revoked.iter().any(|domain| self.still_opens(other, domain));
        let policy = self.policy.at(clock::now());
        let (other, domains) = policy
            .domains
            .iter()
            .find(|(_, domains)| domains.iter().any(overlaps))?;
        let mut finding = self.by_entry(opening, &AccessEntry::Name(other.clone()));
        // A preset can only be removed as a whole, so its other names must be allowed again
        // individually.
        let rest: Vec<_> = domains.iter().filter(|domain| !overlaps(domain)).collect();
        // They would become permanent, so this is not offered for a temporary preset.
        if !rest.is_empty()
            && self.policy.domains.iter().any(|(entry, _)| entry == other)
            && let Some(removal) = finding.fix.as_mut().and_then(|fix| fix.steps.first_mut())
        {
            removal
                .commands
                .push(command!["agentguard", "allow", self.situation.plan.vmid].args(rest));
        }
        egress.is_allowlist().then_some(finding)
    }

    /// Reports traffic that remains open without any entry, such as internet addresses and
    /// resolvers.
    fn by_plan(&self, entry: AllowEntry) -> Vec<Finding> {
        let situation = self.situation;
        let plan = &situation.plan;
        let vmid = plan.vmid;
        let parts = situation.flow_verdicts(entry, false);
        let open = |wanted: &[Decision]| {
            let mut flows = parts
                .iter()
                .filter(|part| part.state() != ReachState::Blocked)
                .map(|part| part.flow);
            flows.find(|flow| {
                wanted.contains(&plan.decide(flow.peer, flow.service, &situation.dhcp_servers))
            })
        };
        let mut findings = Vec::new();
        if let Some(flow) = open(&[Decision::Internet, Decision::ByName]) {
            let because = if plan.egress == Egress::Internet {
                "the address is on the internet, which is open; `deny` blocks all ports of an address"
            } else {
                "an allowed name resolves to the address; `deny` blocks all ports of an address"
            };
            let option = if entry.net == Net::ALL {
                ["--egress", "none"].map(String::from)
            } else {
                replace_list("deny", self.policy.deny.iter().chain([&entry.net]))
            };
            let finding =
                Finding::refuse(Id::StillOpen, format!("{flow} is still open")).key("deny");
            findings.push(finding.because(because).fix(fixes::set(vmid, option)));
        }
        if let Some(flow) = open(&[Decision::Resolver]) {
            // Revoking a whole host or network is rarely meant to disable the container's DNS.
            let is_meant = entry.ports == Some(Ports::DNS) || !self.has_changed;
            let severity = if is_meant {
                Severity::Refuse
            } else {
                Severity::Warn
            };
            let others = plan
                .resolvers
                .iter()
                .filter(|resolver| !entry.net.contains(**resolver));
            let finding = Finding::new(
                severity,
                Id::StillOpen,
                format!("port 53 of {} is still open", flow.peer),
            )
            .because("the address is one of the container's resolvers; names resolve only while it has one");
            findings.push(
                finding
                    .key("dns")
                    .fix(fixes::set(vmid, replace_list("dns", others))),
            );
        }
        findings
    }

    /// Returns a finding for each reason why the revoked entry is still open.
    pub fn still_open(&self, opening: &AccessEntry) -> Vec<Finding> {
        if let AccessEntry::Name(entry) = opening {
            return self.name(opening, entry).into_iter().collect();
        }
        match (
            opening.overlapping_entry(&self.policy.at(clock::now())),
            opening,
        ) {
            (Some(entry), _) => vec![self.by_entry(opening, &entry)],
            (None, AccessEntry::Allow(entry)) => self.by_plan(*entry),
            (None, _) => Vec::new(),
        }
    }
}
