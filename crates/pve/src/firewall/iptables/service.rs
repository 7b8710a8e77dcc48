//! Parses a rule's protocol, ports and macro, as pve-firewall validates them and iptables
//! interprets them.

use super::address::has_leading_zero;
use crate::firewall::addresses::IpFamily;
use crate::firewall::file::{Backend, Problem};
use crate::firewall::macros::{self, MacroService};
use crate::firewall::names::{self, Services, is_digits};
use crate::firewall::rule::{PortRanges, ServiceMatch};

/// The maximum number of ports in one iptables list. A range counts as two.
const MAX_PORTS: usize = 15;

/// Filters out the value `0`, because pve-firewall treats an option with that value as absent.
pub(super) fn non_zero(value: Option<&str>) -> Option<&str> {
    value.filter(|&value| value != "0")
}

/// A rule's protocol and port options, as written.
#[derive(Clone, Copy, Default)]
pub(super) struct ServiceOptions<'a> {
    pub protocol: Option<&'a str>,
    pub ports: Option<&'a str>,
    pub source_ports: Option<&'a str>,
    pub icmp_type: Option<&'a str>,
}

impl ServiceOptions<'_> {
    /// Returns the address family that the protocol implies. Only ICMP, given by name, implies one.
    pub fn family(&self) -> Option<IpFamily> {
        match self.protocol? {
            "icmp" => Some(IpFamily::V4),
            "icmpv6" | "ipv6-icmp" => Some(IpFamily::V6),
            _ => None,
        }
    }

    /// Parses the options. An error that arises only when the rule is compiled is stored in
    /// `compile_problem`.
    pub fn read(
        &self,
        services: &Services,
        compile_problem: &mut Option<Problem>,
    ) -> Result<ServiceMatch, Problem> {
        let ports = non_zero(self.ports);
        let source_ports = non_zero(self.source_ports);
        let Some(name) = non_zero(self.protocol) else {
            return match ports.or(source_ports).or(non_zero(self.icmp_type)) {
                Some(_) => Err(Problem::skipped(
                    "the rule does not specify a protocol",
                    "add one, such as '-p tcp'",
                )),
                None => Ok(ServiceMatch::default()),
            };
        };
        let number = names::protocol(name).ok_or_else(|| {
            Problem::skipped(
                format!("'{name}' is not a protocol"),
                "write it in lower case, such as '-p tcp'",
            )
        })?;
        // In iptables, protocol 0 matches any protocol.
        let mut service = ServiceMatch {
            protocol: Some(number).filter(|&n| n != 0),
            ..ServiceMatch::default()
        };
        let no_ports = || {
            Problem::skipped(
                format!("{name} has no ports"),
                "remove the port, or use tcp or udp",
            )
        };
        if let Some(family) = self.family() {
            if source_ports.is_some() {
                return Err(no_ports());
            }
            service.excludes_ping = !self.matches_ping(family, services, compile_problem)?;
        } else if non_zero(self.icmp_type).is_some() {
            return Err(Problem::skipped(
                "-icmp-type needs ICMP",
                "write '-p icmp' or '-p icmpv6'",
            ));
        } else if let Some(transport) = names::transport(name) {
            let mut read = |list| port_list(list, transport, services, compile_problem);
            service.ports = ports.map(&mut read).transpose()?;
            service.source_ports = source_ports.map(&mut read).transpose()?;
        } else if ports.or(source_ports).is_some() {
            return Err(no_ports());
        } else if self.ports.is_some() {
            compile_problem.get_or_insert(no_ports());
        }
        Ok(service)
    }

    /// Returns whether the ICMP type matches an echo request. The type may also be given in
    /// `-dport`, where old versions stored it.
    fn matches_ping(
        &self,
        family: IpFamily,
        services: &Services,
        compile_problem: &mut Option<Problem>,
    ) -> Result<bool, Problem> {
        let v6 = family == IpFamily::V6;
        let known = if v6 {
            names::is_icmpv6_type
        } else {
            names::is_icmp_type
        };
        let bad = |text: &str| {
            Problem::skipped(
                format!("'{text}' is not an ICMP type here"),
                "write one like '-icmp-type echo-request'",
            )
        };
        if let Some(text) =
            non_zero(self.icmp_type).filter(|text| !known(text) || non_zero(self.ports).is_some())
        {
            return Err(bad(text));
        }
        if let Some(text) = self.ports {
            let any_type = |item| names::is_icmp_type(item) || names::is_icmpv6_type(item);
            if !text.split(',').all(any_type) {
                port_list(text, "icmp", services, &mut None).map_err(|_| bad(text))?;
            }
            let valid = known(text) || (is_digits(text) && text.parse::<u8>().is_ok());
            if !valid || self.protocol == Some("ipv6-icmp") {
                compile_problem.get_or_insert(bad(text));
            }
        }
        Ok(self
            .icmp_type
            .iter()
            .chain(&self.ports)
            .all(|text| names::includes_ping(text, v6)))
    }

    /// Expands a macro. The rule's options may extend or repeat the macro's values, but not
    /// contradict them.
    pub fn with_macro(
        &self,
        name: &str,
        family: Option<IpFamily>,
        services: &Services,
        compile_problem: &mut Option<Problem>,
    ) -> Result<Vec<(Option<IpFamily>, ServiceMatch)>, Problem> {
        let parts = macros::find(name, Backend::Iptables).ok_or_else(|| {
            Problem::skipped(
                format!("there is no macro '{name}'"),
                "write the protocol and port instead",
            )
        })?;
        let mut expanded = Vec::new();
        for MacroService {
            protocol,
            ports,
            source_ports,
        } in parts
        {
            let part = ServiceOptions {
                protocol: Some(protocol),
                ports: ports.or(self.ports),
                source_ports: source_ports.or(self.source_ports),
                icmp_type: None,
            };
            let only = if macros::is_ipv6_only(name) {
                Some(IpFamily::V6)
            } else {
                part.family()
            };
            if only
                .zip(family)
                .is_some_and(|(only, family)| only != family)
            {
                continue;
            }
            let differs =
                |in_rule: Option<&str>, in_macro| in_rule.is_some() && in_rule != in_macro;
            if differs(self.protocol, part.protocol)
                || differs(self.ports, part.ports)
                || differs(self.source_ports, part.source_ports)
            {
                let fix = "use either the macro, or -p with ports";
                return Err(Problem::skipped(
                    format!("the rule's protocol or ports contradict the macro {name}"),
                    fix,
                ));
            }
            let mut service = part.read(services, compile_problem)?;
            service.excludes_ping |= self
                .icmp_type
                .is_some_and(|text| !names::includes_ping(text, only == Some(IpFamily::V6)));
            expanded.push((only.or(family), service));
        }
        Ok(expanded)
    }
}

fn port_list(
    list: &str,
    transport: &str,
    services: &Services,
    compile_problem: &mut Option<Problem>,
) -> Result<PortRanges, Problem> {
    let too_many =
        format!("iptables accepts at most {MAX_PORTS} ports in a list, and a range counts as two");
    let several = list.contains(',');
    let mut ports = PortRanges::new();
    let mut numbers = 0;
    let mut named = 0;
    let mut stop = |reason: &dyn Fn() -> String, fix: &str| {
        compile_problem.get_or_insert_with(|| Problem::fatal(reason(), fix));
    };
    for item in list.split(',') {
        let bad = || {
            let fix =
                "write numbers up to 65535 or names from /etc/services, and a range like 8000:8010";
            Problem::skipped(format!("'{item}' is not a port"), fix)
        };
        let (first, last) = item.split_once(':').unwrap_or((item, item));
        if is_digits(first) && is_digits(last) {
            let range =
                first.parse::<u16>().map_err(|_| bad())?..=last.parse().map_err(|_| bad())?;
            if range.is_empty() {
                return Err(Problem::skipped(
                    format!("the port range {item} starts above its end"),
                    format!("write {last}:{first}"),
                ));
            }
            let is_range = item.contains(':');
            numbers += 1 + usize::from(is_range);
            if has_leading_zero(first) || has_leading_zero(last) {
                stop(
                    &|| format!("iptables refuses or misreads '{item}'"),
                    "drop the leading zero",
                );
            } else if several && is_range && first == last {
                stop(
                    &|| format!("iptables refuses {item} in a list"),
                    "write the port once",
                );
            }
            ports.push(range);
        } else if services.known_to_perl(item) {
            named += 1;
            match services.for_iptables(item, transport) {
                Some(port) => ports.push(port..=port),
                None => stop(
                    &|| format!("/etc/services has no {item} for {transport}"),
                    "write the number",
                ),
            }
        } else {
            return Err(bad());
        }
    }
    // pve-firewall does not count named ports towards the limit.
    if numbers > MAX_PORTS {
        return Err(Problem::skipped(too_many, "split the rule"));
    } else if numbers + named > MAX_PORTS {
        stop(&|| too_many.clone(), "split the rule");
    } else if transport == "udplite" && !several {
        stop(
            &|| "iptables matches udplite ports only in a list".into(),
            "list the port twice",
        );
    }
    Ok(ports)
}
