//! What is still open after `revoke`.

use agentguard_plan::model::entries::AllowEntry;
use agentguard_plan::model::facts::POLICY_FILE;
use agentguard_plan::model::finding::{Finding, Id, Severity};
use agentguard_plan::model::name::Domain;
use agentguard_plan::model::net::{Net, Ports};
use agentguard_plan::model::plan::{Decision, Egress, WEB_PORTS};
use agentguard_plan::model::text::{commas, shell_word};
use agentguard_plan::policy::{DomainEntry, Effective, Opening, Policy};
use agentguard_pve::firewall::State;
use agentguard_pve::id::Vmid;

use crate::explain::situation::Situation;

pub struct Revocation<'a> {
    pub situation: &'a Situation,
    /// For its defaults and presets.
    pub file: &'a Policy,
    /// The container's policy afterwards.
    pub policy: &'a Effective,
    /// Whether any entry was removed.
    pub has_changed: bool,
}

/// The option of `set` that replaces a list.
fn replace_list<T: std::fmt::Display>(key: &str, entries: impl IntoIterator<Item = T>) -> String {
    format!("--{key} {}", shell_word(&commas(entries)))
}

/// The option that leaves what `layer` adds to `base`, without the entry. None if it does not add that entry.
fn without(entry: &Opening, layer: &Effective, base: &Effective) -> Option<String> {
    let inherited: Vec<_> = Opening::all_in(base).collect();
    let added = || Opening::all_in(layer).filter(|own| !inherited.contains(own));
    if matches!(entry, Opening::Inbound(_)) || added().all(|own| own != *entry) {
        return None;
    }
    Some(replace_list(
        entry.key(),
        added().filter(|own| own.key() == entry.key() && own != entry),
    ))
}

/// The options that keep what the profile gives the container, but for `domains`, and for waivers.
fn kept_without_profile(own: &Effective, profile: &Effective, defaults: &Effective) -> Vec<String> {
    let options = |policy: &Effective| {
        let mut inbound = policy.inbound.clone();
        inbound.sort_by_key(|entry| entry.from == Net::ALL);
        [
            replace_list("egress", [policy.egress]),
            replace_list("blocked", [if policy.rejects { "reject" } else { "drop" }]),
            replace_list("allow", &policy.allow),
            replace_list("deny", &policy.deny),
            replace_list("public", &policy.public),
            replace_list("gateway", policy.gateway),
            policy
                .dns
                .as_ref()
                .map(|named| replace_list("dns", named))
                .unwrap_or_default(),
            replace_list("inbound", inbound),
            replace_list("snapshots", [policy.snapshots.word()]),
            replace_list("keep", [policy.keep]),
            replace_list("chain", &policy.chain),
        ]
    };
    let is_from_profile = options(profile)
        .into_iter()
        .zip(options(defaults))
        .map(|(it, default)| it != default);
    let mut kept: Vec<_> = options(own)
        .into_iter()
        .zip(is_from_profile)
        .filter(|(_, is_from)| *is_from)
        .map(|(option, _)| option)
        .collect();
    if !own.listed_secrets().is_empty() {
        kept.push(replace_list("secrets", own.listed_secrets()));
    }
    kept
}

fn revoke(vmid: Vmid, entry: &Opening) -> String {
    format!("agentguard revoke {vmid} {}", entry.arguments())
}

impl Revocation<'_> {
    /// A container cannot take away what it has from `[defaults]` or its profile, but for `inbound`.
    fn removal(&self, entry: &Opening) -> String {
        let vmid = self.situation.plan.vmid;
        let defaults = self.file.defaults();
        if let Some(option) = without(entry, &defaults, &Policy::default().defaults()) {
            return format!("agentguard set defaults {option}\nthat closes it for every container");
        }
        let Some(name) = &self.policy.profile else {
            return revoke(vmid, entry);
        };
        let profile = self.file.resolve(None, Some(name));
        let Some(option) = without(entry, &profile, &defaults) else {
            return revoke(vmid, entry);
        };
        // The admin's profile only adds to a shipped one. So it has to leave the profile.
        let shipped = Policy::parse(b"").resolve(None, Some(name));
        if without(entry, &shipped, &defaults).is_none() {
            return format!(
                "agentguard set profile.{name} {option}\nthat closes it for every container with that profile"
            );
        }
        let mut options = kept_without_profile(self.policy, &profile, &defaults);
        options.extend(without(entry, self.policy, &defaults));
        format!(
            "agentguard set {vmid} --delete profile {}\nthat takes its profile {name} away",
            options.join(" ")
        )
    }

    fn by_entry(&self, opening: &Opening, entry: &Opening) -> Finding {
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
            (Some(own), Some(port)) => own == port,
            (None, Some(port)) => self.policy.egress != Egress::Strict || WEB_PORTS.contains(&port),
            (_, None) => true,
        };
        shares_a_port && entry.shares_a_name_with(revoked)
    }

    fn name(&self, opening: &Opening, entry: &DomainEntry) -> Option<Finding> {
        let egress = self.policy.egress;
        if egress >= Egress::Learn {
            let finding = Finding::refuse(
                Id::StillOpen,
                format!("with egress = \"{egress}\" every name is open"),
            );
            let fix = format!(
                "agentguard set {} --egress allowlist",
                self.situation.plan.vmid
            );
            return Some(finding.key("egress").fix(fix));
        }
        let revoked = self.file.expand(entry);
        let overlaps = |other: &Domain| revoked.iter().any(|own| self.still_opens(other, own));
        let (other, domains) = self
            .policy
            .domains
            .iter()
            .find(|(_, domains)| domains.iter().any(overlaps))?;
        let mut finding = self.by_entry(opening, &Opening::Name(other.clone()));
        // A preset can only go as a whole, so its other names come back one by one.
        let rest: String = domains
            .iter()
            .filter(|own| !overlaps(own))
            .map(|own| format!(" {}", shell_word(&own.to_string())))
            .collect();
        if let Some(fix) = finding.fix.as_mut().filter(|_| !rest.is_empty()) {
            let end = fix.find('\n').unwrap_or(fix.len());
            fix.insert_str(
                end,
                &format!(" && agentguard allow {}{rest}", self.situation.plan.vmid),
            );
        }
        egress.is_allowlist().then_some(finding)
    }

    /// What is open without any entry.
    fn by_plan(&self, entry: AllowEntry) -> Vec<Finding> {
        let situation = self.situation;
        let plan = &situation.plan;
        let vmid = plan.vmid;
        let parts = situation.parts(entry, false);
        let open = |wanted: &[Decision]| {
            let mut flows = parts
                .iter()
                .filter(|part| part.state() != State::Blocked)
                .map(|part| part.flow);
            flows.find(|flow| {
                wanted.contains(&plan.decide(flow.peer, flow.service, &situation.dhcp_servers))
            })
        };
        let mut findings = Vec::new();
        if let Some(flow) = open(&[Decision::Internet, Decision::ByName]) {
            let because = if plan.egress == Egress::Internet {
                "it is on the internet, which is open; `deny` blocks all ports of an address"
            } else {
                "an allowed name resolves to it; `deny` blocks all ports of an address"
            };
            let option = if entry.net == Net::ALL {
                "--egress none".into()
            } else {
                replace_list("deny", self.policy.deny.iter().chain([&entry.net]))
            };
            let finding =
                Finding::refuse(Id::StillOpen, format!("{flow} is still open")).key("deny");
            findings.push(
                finding
                    .because(because)
                    .fix(format!("agentguard set {vmid} {option}")),
            );
        }
        if let Some(flow) = open(&[Decision::Resolver]) {
            // Whoever takes back a whole host or network hardly wants to end the container's DNS.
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
            .because("it is one of the container's resolvers; names resolve only while it has one");
            findings.push(finding.key("dns").fix(format!(
                "agentguard set {vmid} {}",
                replace_list("dns", others)
            )));
        }
        findings
    }

    pub fn still_open(&self, opening: &Opening) -> Vec<Finding> {
        if let Opening::Name(entry) = opening {
            return self.name(opening, entry).into_iter().collect();
        }
        match (opening.left_open_by(self.policy), opening) {
            (Some(entry), _) => vec![self.by_entry(opening, &entry)],
            (None, Opening::Allow(entry)) => self.by_plan(*entry),
            (None, _) => Vec::new(),
        }
    }
}
