//! `agentguard verify`

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddrV4};

use anyhow::Result;
use clap::Args;

use agentguard_admin::verify::{ProbeResult, Targets, Verification, verify};
use agentguard_plan::model::finding::report;
use agentguard_plan::model::name::DnsName;
use agentguard_plan::model::net::{Port, parse_address, parse_port};
use agentguard_pve::id::Vmid;

use super::output::{OutputFormat, Passed, coloured, serialized_name, table};

fn host_and_port(text: &str) -> Result<SocketAddrV4, String> {
    let (address, port) = text.split_once(':').unwrap_or((text, "80"));
    Ok(SocketAddrV4::new(
        parse_address(address)?,
        parse_port(port)?.get(),
    ))
}

#[derive(Args)]
#[command(next_help_heading = "Probe targets")]
pub struct TargetArgs {
    /// An internet address that responds to ping
    #[arg(long, value_name = "ADDR", default_value = "1.1.1.1")]
    ping: Ipv4Addr,
    /// A domain name to resolve and connect to
    #[arg(long, default_value = "github.com")]
    name: DnsName,
    /// The TCP port to connect to on the --name host
    #[arg(long, value_name = "PORT", default_value = "443", value_parser = parse_port)]
    https_port: Port,
    /// A DNS resolver to query in addition to the container's own
    #[arg(long, value_name = "ADDR")]
    resolver: Option<Ipv4Addr>,
    /// The router to probe [default: the container's gateway, port 80]
    #[arg(long, value_name = "ADDR[:PORT]", value_parser = host_and_port)]
    router: Option<SocketAddrV4>,
    /// The LAN host to probe [default: a neighbour of the node, port 80]
    #[arg(long, value_name = "ADDR[:PORT]", value_parser = host_and_port)]
    lan: Option<SocketAddrV4>,
    /// The node address to probe [default: the one nearest to the container]
    #[arg(long, value_name = "ADDR")]
    node: Option<Ipv4Addr>,
    /// The destination of the IPv6 test packet
    #[arg(long, value_name = "ADDR", default_value = "ff02::1")]
    ipv6: Ipv6Addr,
}

impl From<TargetArgs> for Targets {
    fn from(
        TargetArgs {
            ping,
            name,
            https_port,
            resolver,
            router,
            lan,
            node,
            ipv6,
        }: TargetArgs,
    ) -> Self {
        Self {
            ping,
            name,
            https_port: https_port.get(),
            resolver,
            router,
            lan,
            node,
            ipv6,
        }
    }
}

/// Formats the probe results as a table, followed by a summary and the findings.
pub fn lines(vmid: Vmid, verification: &Verification) -> Vec<String> {
    let Verification { probes, findings } = verification;
    let row = |probe: &ProbeResult| {
        [
            probe.probe.into(),
            probe.target.clone(),
            serialized_name(probe.expected),
            serialized_name(probe.result),
            probe.detail.clone(),
        ]
    };
    let mut lines = table(
        ["PROBE", "TARGET", "EXPECTED", "RESULT", "DETAIL"],
        probes.iter().map(row),
    );
    for (line, probe) in lines.iter_mut().skip(1).zip(probes) {
        *line = coloured(std::mem::take(line), probe.passed());
    }
    let headline = match probes.iter().filter(|probe| !probe.passed()).count() {
        0 if verification.passed() => format!("CT {vmid} passed all {} probes", probes.len()),
        0 => format!("CT {vmid} failed: its network does not work"),
        failed => format!("CT {vmid} failed {failed} of {} probes", probes.len()),
    };
    lines.extend(report(&headline, findings));
    lines
}

pub fn run(vmid: Vmid, targets: TargetArgs, out: OutputFormat) -> Result<Passed> {
    let verification = verify(vmid, &targets.into())?;
    let result = verification.report(vmid);
    out.show(&result, lines(vmid, &verification))?;
    Ok(Passed(result.passed))
}
