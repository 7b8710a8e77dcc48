//! Builds a guest's chain from the rules in its `VMID.fw` and Proxmox's built-in rules.

use std::sync::Arc;

use super::addresses::{AddressSet, IpFamily};
use super::context::Context;
use super::file::{Backend, FirewallFile, FirewallFileKind, Skipped};
use super::host_chain::blacklist;
use super::names::Services;
use super::parse::parse_file;
use super::release::Release;
use super::resolve::{Groups, Resolved, RuleResolver};
use super::rule::{
    Action, Addresses, Cause, FirewallRule, KernelMatch, RuleDirection, ServiceMatch, Step, UDP,
};
use super::sets::{Names, Scopes};

/// The context that a guest's file depends on: the back end, and the definitions in `cluster.fw`.
#[derive(Clone, Copy)]
pub(super) struct DatacenterContext<'a> {
    pub backend: Backend,
    pub release: Release,
    pub services: &'a Services,
    pub file: &'a FirewallFile,
    pub names: &'a Names,
    pub groups: &'a Groups,
}

/// A guest's firewall options, with Proxmox's defaults applied.
#[derive(Clone, Copy, Debug)]
struct GuestOptions {
    enable: bool,
    dhcp: bool,
    ipfilter: bool,
    policy_in: Action,
    policy_out: Action,
}

impl GuestOptions {
    fn of(file: &FirewallFile) -> Self {
        Self {
            enable: file.bool_option("enable", false),
            // The API schema gives the default as off, but both back ends allow DHCP unless the
            // option is 0.
            dhcp: file.bool_option("dhcp", true),
            ipfilter: file.bool_option("ipfilter", false),
            policy_in: file.policy("policy_in", Action::Drop),
            policy_out: file.policy("policy_out", Action::Accept),
        }
    }
}

#[derive(Clone, Debug)]
pub(super) struct GuestChain {
    /// The file's own `enable` option.
    pub enabled: bool,
    pub steps: Vec<Step>,
    pub skipped: Vec<Skipped>,
    /// The invalid rule in a group that this guest calls, if pve-firewall stops compiling the group
    /// at that rule.
    pub abandoned: Option<Skipped>,
}

impl GuestChain {
    pub fn build(path: &str, bytes: &[u8], datacenter: DatacenterContext<'_>) -> Self {
        let DatacenterContext {
            backend,
            release,
            services,
            ..
        } = datacenter;
        let context = Context {
            kind: FirewallFileKind::Guest,
            path,
            cluster: Some(datacenter.file),
            services,
            release,
        };
        let mut file = parse_file(backend, bytes, context);
        let options = GuestOptions::of(&file);

        let mut resolved = Resolved::default();
        let names = Names::resolve(
            backend,
            &file,
            Some(datacenter.names),
            &[],
            &mut resolved.skipped,
        );
        let scopes = Scopes {
            own: Some(&names),
            cluster: datacenter.names,
        };
        RuleResolver {
            backend,
            scopes,
            altnames: &[],
        }
        .rules(&file, datacenter.groups, &mut resolved);
        if backend == Backend::Nftables {
            resolved
                .skipped
                .extend(release.uses_of_uncreated_set(&file));
        }
        release.mark_fatal(&mut resolved.skipped);
        if !options.enable {
            // Proxmox parses a disabled file, but does not compile it.
            for line in &mut resolved.skipped {
                line.stops_updates = false;
            }
            resolved.abandoned = None;
        }
        let mut skipped = std::mem::take(&mut file.skipped);
        skipped.extend(release.refused_lines(&file));
        skipped.append(&mut resolved.skipped);
        skipped.sort_by(|a, b| (&a.file, a.line, &a.reason).cmp(&(&b.file, b.line, &b.reason)));

        let mut steps: Vec<Step> = rules_before(datacenter, &file, options, &names)
            .into_iter()
            .map(Step::Rule)
            .collect();
        steps.append(&mut resolved.steps);
        steps.push(policy(
            &file,
            RuleDirection::In,
            "policy_in",
            options.policy_in,
        ));
        steps.push(policy(
            &file,
            RuleDirection::Out,
            "policy_out",
            options.policy_out,
        ));
        Self {
            enabled: options.enable,
            steps,
            skipped,
            abandoned: resolved.abandoned,
        }
    }

    /// Returns the first line that stops Proxmox from loading any rules.
    pub fn fatal_line(&self) -> Option<&Skipped> {
        self.skipped.iter().find(|line| line.stops_updates)
    }
}

/// Returns the built-in rules that precede the admin's rules.
fn rules_before(
    datacenter: DatacenterContext<'_>,
    file: &FirewallFile,
    options: GuestOptions,
    names: &Names,
) -> Vec<FirewallRule> {
    let backend = datacenter.backend;
    let mut rules = Vec::new();
    if backend == Backend::Iptables {
        rules.extend(blacklist(datacenter.file, datacenter.names));
    }
    if !options.enable {
        for direction in [RuleDirection::In, RuleDirection::Out] {
            let text = "the guest's firewall is switched off";
            let rule =
                FirewallRule::built_in(direction, Action::Accept, text, KernelMatch::default());
            rules.push(rule.configured_at(&file.path, file.line_of("enable")));
        }
    }
    let dhcp = dhcp(backend, options);
    let ipfilter = ipfilter(backend, options, names);
    rules.extend(match backend {
        Backend::Iptables => [dhcp, ipfilter].concat(),
        Backend::Nftables => [ipfilter, dhcp].concat(),
    });
    rules
}

fn policy(file: &FirewallFile, direction: RuleDirection, key: &str, action: Action) -> Step {
    let text = format!("no rule matches, and {key} is {}", action.name());
    let rule = FirewallRule::built_in(direction, action, text, KernelMatch::default());
    Step::Rule(
        FirewallRule {
            cause: Cause::Policy,
            ..rule
        }
        .configured_at(&file.path, file.line_of(key)),
    )
}

/// Returns the built-in DHCP rules. With `dhcp: 0`, the iptables back end leaves DHCP to the
/// admin's rules, and the nftables back end drops it.
fn dhcp(backend: Backend, options: GuestOptions) -> Vec<FirewallRule> {
    let (action, text) = match (options.dhcp, backend) {
        (true, _) => (Action::Accept, "the dhcp option lets DHCP through"),
        (false, Backend::Nftables) => (Action::Drop, "the dhcp option blocks DHCP"),
        (false, Backend::Iptables) => return Vec::new(),
    };
    let mut rules = Vec::new();
    for (family, client, server) in [(IpFamily::V4, 68, 67), (IpFamily::V6, 546, 547)] {
        for (direction, from, to) in [
            (RuleDirection::Out, client, server),
            (RuleDirection::In, server, client),
        ] {
            let family = (backend == Backend::Iptables).then_some(family);
            let case = KernelMatch {
                family,
                service: ServiceMatch::new(UDP, &[to..=to]).with_source_port(from),
                ..KernelMatch::default()
            };
            rules.push(FirewallRule::built_in(direction, action, text, case));
        }
    }
    rules
}

/// Returns the built-in IP filter rules. They are uncertain matches: Proxmox adds the addresses
/// from the guest's config to the `ipfilter-*` sets, so an unlisted source may still pass.
fn ipfilter(backend: Backend, options: GuestOptions, names: &Names) -> Vec<FirewallRule> {
    let rule = |action, source, interface: Option<&str>| FirewallRule {
        interface: interface.map(Into::into),
        caveat: Some("it depends on the addresses in the guest's config"),
        ..FirewallRule::built_in(
            RuleDirection::Out,
            action,
            "the IP filter may drop this source",
            KernelMatch {
                source,
                ..KernelMatch::default()
            },
        )
    };
    if options.ipfilter {
        return vec![rule(Action::Drop, Addresses::Any, None)];
    }
    // With the iptables back end, defining the set is enough to enable the filter.
    if backend != Backend::Iptables {
        return Vec::new();
    }
    let mut rules = Vec::new();
    for (name, set) in &names.sets {
        if let Some(nic) = name.strip_prefix("ipfilter-") {
            let unlisted = Addresses::Only(Arc::new(AddressSet::everything().without(set)));
            rules.push(rule(Action::Drop, unlisted, Some(nic)));
        }
    }
    rules
}
