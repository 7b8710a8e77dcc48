//! A guest's `VMID.fw`, and what it lets through on a NIC that has `firewall=1`.

use std::collections::HashSet;
use std::net::IpAddr;
use std::sync::Arc;

use serde::Serialize;

use super::addresses::{AddressSet, Family};
use super::file::{Backend, Context, File, Kind, Skipped};
use super::host_chain::blacklist;
use super::node::NodeFirewall;
use super::resolve::{Resolved, Resolver};
use super::rule::{Action, Addresses, Case, Cause, Direction, Protocol, Rule, Service, Step, UDP};
use super::sets::{Names, Scopes};
use super::walk::{Outcome, Packet, Reach};

/// With Proxmox's defaults filled in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct GuestOptions {
    pub enable: bool,
    pub dhcp: bool,
    pub ndp: bool,
    pub radv: bool,
    pub macfilter: bool,
    pub ipfilter: bool,
    pub policy_in: Action,
    pub policy_out: Action,
}

impl GuestOptions {
    fn of(file: &File) -> Self {
        Self {
            enable: file.switch("enable", false),
            // The API's schema says off, but both back ends let DHCP through unless told not to.
            dhcp: file.switch("dhcp", true),
            ndp: file.switch("ndp", true),
            radv: file.switch("radv", false),
            macfilter: file.switch("macfilter", true),
            ipfilter: file.switch("ipfilter", false),
            policy_in: file.policy("policy_in", Action::Drop),
            policy_out: file.policy("policy_out", Action::Accept),
        }
    }
}

#[derive(Clone, Debug)]
pub struct GuestFirewall {
    options: GuestOptions,
    chain: Vec<Step>,
    skipped: Vec<Skipped>,
    /// The answer for every packet, if these rules may never be loaded.
    not_loaded: Option<Reach>,
}

impl GuestFirewall {
    /// Its answers call the file `VMID.fw`.
    pub fn read(bytes: &[u8], node: &NodeFirewall) -> Self {
        Self::read_at("VMID.fw", bytes, node)
    }

    pub fn read_at(path: &str, bytes: &[u8], node: &NodeFirewall) -> Self {
        let backend = node.backend();
        let release = node.inputs.release(backend);
        let context = Context {
            kind: Kind::Guest,
            path,
            cluster: Some(&node.cluster),
            services: &node.services,
            release,
        };
        let mut file = File::parse(backend, bytes, context);
        let options = GuestOptions::of(&file);

        let mut resolved = Resolved::default();
        let names = Names::resolve(backend, &file, Some(&node.names), &[], &mut resolved.skipped);
        let scopes = Scopes { own: Some(&names), cluster: &node.names };
        Resolver { backend, scopes, altnames: &[] }.rules(&file, &node.groups, &mut resolved);
        if backend == Backend::Nftables {
            resolved.skipped.extend(release.uses_of_uncreated_set(&file));
        }
        release.aggravate(&mut resolved.skipped);
        // A file that is switched off is parsed, but not compiled.
        resolved.skipped.iter_mut().for_each(|line| line.stops_updates &= options.enable);
        let mut skipped = std::mem::take(&mut file.skipped);
        skipped.extend(release.objections(&file));
        skipped.append(&mut resolved.skipped);
        skipped.sort_by(|a, b| (&a.file, a.line, &a.reason).cmp(&(&b.file, b.line, &b.reason)));

        let stopper = skipped.iter().find(|line| line.stops_updates).or(node.stopper());
        let not_loaded =
            stopper.or(resolved.abandoned.as_ref().filter(|_| options.enable)).map(Reach::not_loaded);

        let mut before =
            Vec::from_iter(blacklist(&node.cluster, &node.names).filter(|_| backend == Backend::Iptables));
        if !options.enable {
            let text = "the guest's firewall is switched off";
            let off = |direction| Rule::built_in(direction, Action::Accept, text, Case::default());
            before.extend(
                [Direction::In, Direction::Out].map(|d| off(d).set_at(&file.path, file.line_of("enable"))),
            );
        }
        let (dhcp, ipfilter) = (dhcp(backend, options), ipfilter(backend, options, &names));
        before.extend(match backend {
            Backend::Iptables => [dhcp, ipfilter].concat(),
            Backend::Nftables => [ipfilter, dhcp].concat(),
        });
        let policies = [
            (Direction::In, "policy_in", options.policy_in),
            (Direction::Out, "policy_out", options.policy_out),
        ]
        .map(|(direction, key, action)| {
            let text = format!("no rule matches, and {key} is {}", action.name());
            let rule = Rule::built_in(direction, action, text, Case::default());
            Step::Rule(Rule { cause: Cause::Policy, ..rule }.set_at(&file.path, file.line_of(key)))
        });
        let chain = before.into_iter().map(Step::Rule).chain(resolved.steps).chain(policies).collect();
        Self { options, chain, skipped, not_loaded }
    }

    /// The file's own switch. The datacenter's and the NIC's have to be on as well.
    pub fn enabled(&self) -> bool {
        self.options.enable
    }

    pub fn options(&self) -> GuestOptions {
        self.options
    }

    pub fn skipped(&self) -> &[Skipped] {
        &self.skipped
    }

    pub(super) fn stopper(&self) -> Option<&Skipped> {
        self.skipped.iter().find(|line| line.stops_updates)
    }

    /// The rules that Proxmox takes, in order, with `|` rules among them. A group's rules stand in place of
    /// its call, once for each NIC that it is called for.
    pub fn rules(&self) -> impl Iterator<Item = Rule> {
        let mut expanded = HashSet::new();
        self.chain.iter().flat_map(move |step| {
            let (rules, call) = match step {
                Step::Rule(rule) if rule.cause == Cause::Rule => (std::slice::from_ref(rule), None),
                Step::Call(call) if expanded.insert((call.rules.as_ptr(), call.enabled, &call.interface)) => {
                    (&*call.rules, Some(call))
                }
                _ => (&[][..], None),
            };
            rules.iter().cloned().map(move |rule| match call {
                None => rule,
                Some(call) => Rule {
                    enabled: rule.enabled && call.enabled,
                    interface: call.interface.clone(),
                    called_at: Some(call.line),
                    ..rule
                },
            })
        })
    }

    /// The first packet of a connection, with the datacenter firewall on. `nic` is a key such as `net0`.
    pub fn decide(
        &self,
        direction: Direction,
        nic: &str,
        protocol: Protocol,
        source: IpAddr,
        destination: IpAddr,
        port: u16,
    ) -> Reach {
        if let Some(reach) = &self.not_loaded {
            return reach.clone();
        }
        let (family, destination, interface) = (Family::of(source), Some(destination), Some(nic));
        let packet = Packet { direction, family, protocol, port, destination, interface, on_nic: true };
        Outcome::of(&self.chain, packet, &AddressSet::of([source])).reach()
    }
}

/// With `dhcp: 0`, iptables leaves DHCP to the rules, and nftables drops it.
fn dhcp(backend: Backend, options: GuestOptions) -> Vec<Rule> {
    let (action, text) = match (options.dhcp, backend) {
        (true, _) => (Action::Accept, "the dhcp option lets DHCP through"),
        (false, Backend::Nftables) => (Action::Drop, "the dhcp option blocks DHCP"),
        (false, Backend::Iptables) => return Vec::new(),
    };
    let mut rules = Vec::new();
    for (family, client, server) in [(Family::V4, 68, 67), (Family::V6, 546, 547)] {
        for (direction, from, to) in [(Direction::Out, client, server), (Direction::In, server, client)] {
            let family = (backend == Backend::Iptables).then_some(family);
            let case =
                Case { family, service: Service::new(UDP, &[to..=to]).sent_from(from), ..Case::default() };
            rules.push(Rule::built_in(direction, action, text, case));
        }
    }
    rules
}

/// Proxmox adds the addresses from the guest's config to these sets, so an unlisted source is only in doubt.
fn ipfilter(backend: Backend, options: GuestOptions, names: &Names) -> Vec<Rule> {
    let rule = |action, source, interface: Option<&str>| Rule {
        interface: interface.map(Into::into),
        doubt: Some("it depends on the addresses in the guest's config"),
        ..Rule::built_in(
            Direction::Out,
            action,
            "the IP filter may drop this source",
            Case { source, ..Case::default() },
        )
    };
    if options.ipfilter {
        return vec![rule(Action::Drop, Addresses::Any, None)];
    }
    // Under iptables the set alone switches the filter on.
    let sets = names.sets.iter().filter(|_| backend == Backend::Iptables);
    sets.filter_map(|(name, set)| {
        let unlisted = Addresses::Only(Arc::new(AddressSet::everything().without(set)));
        Some(rule(Action::Drop, unlisted, Some(name.strip_prefix("ipfilter-")?)))
    })
    .collect()
}
