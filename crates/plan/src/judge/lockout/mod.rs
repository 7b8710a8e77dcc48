//! Checks whether the datacenter firewall locks the admin out, or would do so once enabled.

use std::net::IpAddr;

use ipnetwork::IpNetwork;
use serde::{Serialize, Serializer};

use agentguard_pve::firewall::{
    CLUSTER_FW, Cause, NodeFirewall, Probe, ProbeProtocol, Reach, ReachState, RemoteAccess,
    Skipped, format_network,
};

use crate::command;
use crate::model::finding::{Finding, Id, Severity};
use crate::model::fix::Fix;

pub const WEB_PORT: u16 = 8006;
const DEFAULT_SSH_PORT: u16 = 22;
/// Limits the warnings about skipped lines. A broken file can have thousands, and they go to the
/// task log at every start.
const MAX_SKIPPED_SHOWN: usize = 10;

/// An address or network from which an admin connects to the node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Admin {
    pub address: IpNetwork,
    /// The interface on which the admin's packets arrive, if known.
    pub interface: Option<String>,
    /// The address of the node that the admin connects to, if known.
    pub destination: Option<IpAddr>,
}

impl From<IpNetwork> for Admin {
    fn from(address: IpNetwork) -> Self {
        Self {
            address,
            interface: None,
            destination: None,
        }
    }
}

/// The admins whose access is checked. An empty list is equivalent to `Nobody`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Admins {
    /// Listed in the policy. Every one of them must keep access.
    Configured(Vec<Admin>),
    /// Discovered from logins. At least one of them must keep access.
    LoggedIn(Vec<Admin>),
    Nobody,
}

/// Whether one admin can reach SSH and the web UI.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct AdminReport {
    #[serde(serialize_with = "serialize_proxmox_address")]
    pub address: IpNetwork,
    /// Whether both SSH and the web UI are blocked. For a network, they must be blocked for all of
    /// its addresses.
    pub locked_out: bool,
    pub ssh: Reach,
    pub web: Reach,
}

fn serialize_proxmox_address<S: Serializer>(
    address: &IpNetwork,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(&format_network(*address))
}

fn or_default(ssh_ports: &[u16]) -> &[u16] {
    if ssh_ports.is_empty() {
        &[DEFAULT_SSH_PORT]
    } else {
        ssh_ports
    }
}

fn list(ports: &[u16], separator: &str) -> String {
    ports
        .iter()
        .map(u16::to_string)
        .collect::<Vec<_>>()
        .join(separator)
}

/// Returns a sort key that orders results from best (open) to worst (blocked).
fn rank(reach: &Reach) -> u8 {
    match reach.state {
        ReachState::Open => 0,
        ReachState::Unknown => 1,
        ReachState::Blocked => 2,
    }
}

/// Tests an admin's access to SSH and the web UI. The SSH result is the best among `ssh_ports`, or
/// that of port 22 if the list is empty.
pub fn admin_reach(firewall: &NodeFirewall, admin: &Admin, ssh_ports: &[u16]) -> AdminReport {
    let reach = |port| {
        let Admin {
            address: source,
            interface,
            destination,
        } = admin.clone();
        firewall.reach(&Probe {
            source,
            destination,
            interface,
            protocol: ProbeProtocol::Tcp,
            port,
        })
    };
    let ssh = ssh_ports
        .iter()
        .map(|&port| reach(port))
        .min_by_key(rank)
        .unwrap_or_else(|| reach(DEFAULT_SSH_PORT));
    let web = reach(WEB_PORT);
    let locked_out = ssh.state == ReachState::Blocked && web.state == ReachState::Blocked;
    AdminReport {
        address: admin.address,
        locked_out,
        ssh,
        web,
    }
}

/// Runs the lockout check. If `refuse` is false, as with `lockout = "warn"`, refusals become
/// warnings.
pub fn judge(
    firewall: &NodeFirewall,
    admins: &Admins,
    ssh_ports: &[u16],
    refuse: bool,
) -> Vec<Finding> {
    let check = LockoutCheck {
        firewall,
        ssh_ports: or_default(ssh_ports),
    };
    let severity = |refuses: bool| {
        if refuse && refuses {
            Severity::Refuse
        } else {
            Severity::Warn
        }
    };
    let mut findings: Vec<Finding> = match admins {
        Admins::Configured(list) | Admins::LoggedIn(list) if !list.is_empty() => {
            let reports: Vec<_> = list
                .iter()
                .map(|admin| admin_reach(firewall, admin, ssh_ports))
                .collect();
            let refuses = matches!(admins, Admins::Configured(_))
                || reports.iter().all(|report| report.locked_out);
            // One admin often has several sessions, which usually have the same outcome.
            let mut seen = std::collections::HashSet::new();
            list.iter()
                .zip(&reports)
                .filter(|(_, report)| {
                    let (ssh, web) = (rank(&report.ssh), rank(&report.web));
                    let (worst_state, worst_service) = (ssh.max(web), ssh.cmp(&web));
                    seen.insert((report.address, worst_state, worst_service))
                })
                .filter_map(|(admin, report)| check.admin(admin, report, severity(refuses)))
                .collect()
        }
        _ => check.anyone(severity(true)).into_iter().collect(),
    };

    findings.extend(skipped_lines(firewall.skipped()));
    findings
}

struct LockoutCheck<'a> {
    firewall: &'a NodeFirewall,
    ssh_ports: &'a [u16],
}

impl LockoutCheck<'_> {
    fn ssh(&self) -> String {
        format!("ssh ({})", list(self.ssh_ports, ", "))
    }

    fn neither(&self) -> String {
        format!("neither {} nor the web UI ({WEB_PORT})", self.ssh())
    }

    fn admin(
        &self,
        admin: &Admin,
        report: &AdminReport,
        if_locked_out: Severity,
    ) -> Option<Finding> {
        let who = format_network(report.address);
        let services = [
            (self.ssh(), &report.ssh),
            (format!("the web UI ({WEB_PORT})"), &report.web),
        ];
        let worst = services.iter().map(|(_, reach)| rank(reach)).max()?;
        let (names, reaches): (Vec<String>, Vec<&Reach>) = services
            .into_iter()
            .filter(|(_, r)| rank(r) == worst)
            .unzip();
        let first = *reaches.first()?;
        let last = *reaches.last()?;
        let what = names.join(" or ");
        let finding = match first.state {
            ReachState::Open => return None,
            ReachState::Blocked if report.locked_out => {
                let message = format!(
                    "the datacenter firewall would lock you out: {who} could reach {}",
                    self.neither()
                );
                Finding::new(if_locked_out, Id::Lockout, message)
            }
            ReachState::Blocked => Finding::warn(
                Id::LockoutPartial,
                format!("with the datacenter firewall on, {who} could not reach {what}"),
            ),
            ReachState::Unknown => Finding::warn(
                Id::LockoutUnknown,
                format!(
                    "cannot tell whether {who} could reach {what} with the datacenter firewall on"
                ),
            ),
        };
        let because = if first.because == last.because {
            first.because.clone()
        } else {
            format!(
                "for ssh, {}; for the web UI, {}",
                first.because, last.because
            )
        };
        let finding = Finding {
            file: first.file.clone(),
            line: first.line,
            ..finding
        };
        Some(Finding {
            fix: self.fix(admin, report),
            ..finding.because(because)
        })
    }

    /// Returns the fix for a blocked admin. `datacenter allow` is suggested only if a simulation
    /// shows that it works: an earlier DROP rule, the blacklist or a non-standard SSH port each
    /// defeat it.
    fn fix(&self, admin: &Admin, report: &AdminReport) -> Option<Fix> {
        let who = format_network(report.address);
        let causes = [report.ssh.cause, report.web.cause];
        let is_open = |report: AdminReport| {
            report.ssh.state == ReachState::Open && report.web.state == ReachState::Open
        };
        let allowed = || self.firewall.with_management(admin.address);
        if causes.contains(&Cause::NotLoaded) {
            // The faulty line is reported in a separate finding.
            None
        } else if causes.contains(&Cause::Blacklist) {
            Some(Fix::run(
                format!("remove {who} from [IPSET blacklist] in {CLUSTER_FW}, then run"),
                command!["agentguard", "datacenter", "check", "--from", who],
            ))
        } else if allowed().is_some_and(|after| is_open(admin_reach(&after, admin, self.ssh_ports)))
        {
            Some(command!["agentguard", "datacenter", "allow", who].into())
        } else {
            Some(self.first_rule(&who).into())
        }
    }

    /// Suggests an ACCEPT rule at the top of `host.fw`, which is evaluated before any other rule
    /// that an admin can write.
    fn first_rule(&self, source: &str) -> String {
        let ports = list(self.ssh_ports, ",");
        let path = self.firewall.host_fw_path();
        format!(
            "make 'IN ACCEPT -source {source} -p tcp -dport {ports},{WEB_PORT}' the first line under [RULES] in {path}"
        )
    }

    fn anyone(&self, severity: Severity) -> Option<Finding> {
        if !self.firewall.enabled() {
            return None;
        }
        match self
            .firewall
            .remote_access(&[self.ssh_ports, &[WEB_PORT]].concat())
        {
            RemoteAccess::Yes => None,
            RemoteAccess::Unknown => Some(
                Finding::warn(
                    Id::LockoutUnknown,
                    "cannot tell whether the datacenter firewall lets anyone in",
                )
                .fix(command![
                    "agentguard",
                    "datacenter",
                    "check",
                    "--from",
                    "YOUR-ADDRESS"
                ]),
            ),
            RemoteAccess::No => {
                let message = format!(
                    "the datacenter firewall locks everyone out: {} can be reached",
                    self.neither()
                );
                let finding = Finding::new(severity, Id::LockoutEveryone, message);
                // No admin address is known, so test the local network, which Proxmox allows by
                // default.
                let neighbour = self.firewall.attached_network().map(Admin::from);
                Some(
                    match neighbour
                        .map(|admin| admin_reach(self.firewall, &admin, self.ssh_ports).web)
                    {
                        Some(Reach {
                            cause: Cause::Blacklist,
                            because,
                            file,
                            line,
                            ..
                        }) => Finding {
                            file,
                            line,
                            ..finding.because(because)
                        }
                        .fix(format!(
                            "remove your address from [IPSET blacklist] in {CLUSTER_FW}"
                        )),
                        Some(Reach {
                            state: ReachState::Blocked,
                            because,
                            file,
                            line,
                            ..
                        }) => Finding {
                            file,
                            line,
                            ..finding.because(because)
                        }
                        .fix(self.first_rule("YOUR-ADDRESS")),
                        _ => finding.fix(self.first_rule("YOUR-ADDRESS")),
                    },
                )
            }
        }
    }
}

/// Returns one warning per skipped firewall line, most severe first. Lines of one file with the
/// same reason are reported once.
pub fn skipped_lines(skipped: &[Skipped]) -> Vec<Finding> {
    let mut seen = std::collections::HashSet::new();
    let mut reported: Vec<&Skipped> = skipped
        .iter()
        .filter(|line| seen.insert((&line.file, &line.reason)))
        .collect();
    reported.sort_by_key(|line| !line.stops_updates);
    reported.truncate(MAX_SKIPPED_SHOWN);
    let hidden = skipped.len() - reported.len();
    let warn = |Skipped {
                    file,
                    line,
                    text,
                    reason,
                    fix,
                    stops_updates,
                }: &Skipped| {
        let finding = if *stops_updates {
            Finding::warn(
                Id::FirewallNotLoaded,
                format!(
                    "line {line} of {file} can keep Proxmox from loading any firewall rules: {text}"
                ),
            )
        } else {
            Finding::warn(
                Id::FirewallLineSkipped,
                format!("line {line} of {file} does not work as written: {text}"),
            )
        };
        finding.at(file, Some(*line)).because(reason).fix(fix)
    };
    let mut findings: Vec<Finding> = reported.into_iter().map(warn).collect();
    if hidden > 0 {
        let message = format!("more firewall lines do not work as written: {hidden} not shown");
        findings.push(Finding::warn(Id::FirewallLineSkipped, message));
    }
    findings
}

#[cfg(test)]
mod tests;
