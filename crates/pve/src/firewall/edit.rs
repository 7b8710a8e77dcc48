//! The two edits that agentguard makes to `cluster.fw`. All other bytes of the file are preserved.

use anyhow::{Result, bail, ensure};
use ipnetwork::IpNetwork;

use super::addresses::{AddressSet, Span, canonical, format_network};
use super::context::Context;
use super::file::{
    Backend, CLUSTER_FW, FirewallFile, FirewallFileKind, FirewallSection, MemberValue, Skipped,
};
use super::iptables;
use super::names::Services;
use super::parse::parse_file;
use super::release::Release;
use super::sets::{Names, ResolvedMember};

/// The maximum file size. pmxcfs truncates larger files.
const MAX_SIZE: usize = 1 << 20;

/// `cluster.fw` as parsed by one back end.
struct ParsedClusterFw {
    file: FirewallFile,
    names: Names,
    /// The problems found while resolving the IP sets.
    set_problems: Vec<Skipped>,
}

impl ParsedClusterFw {
    fn of(backend: Backend, bytes: &[u8], local_network: &[IpNetwork]) -> Self {
        let services = Services::default();
        let context = Context {
            kind: FirewallFileKind::Cluster,
            path: CLUSTER_FW,
            cluster: None,
            services: &services,
            release: Release(None),
        };
        let file = parse_file(backend, bytes, context);
        let mut faults = Vec::new();
        let local = ResolvedMember::local_network(&file, local_network);
        let names = Names::resolve(backend, &file, None, &local, &mut faults);
        Self {
            file,
            names,
            set_problems: faults,
        }
    }

    /// Returns the line number, network and `nomatch` flag of each entry in the management set.
    fn entries(&self) -> impl Iterator<Item = (usize, IpNetwork, bool)> {
        let members = self
            .file
            .sets
            .get("management")
            .into_iter()
            .flat_map(|set| &set.members);
        members.filter_map(|member| {
            let cidr = match &member.target {
                MemberValue::Cidr(cidr) => cidr,
                MemberValue::Alias(alias) => self.names.aliases.get(&alias.name)?,
            };
            Some((member.line.number, cidr.network()?, member.nomatch))
        })
    }

    fn listed(&self) -> AddressSet {
        AddressSet::of(self.entries().map(|(_, network, _)| network))
    }

    /// Returns the lines to add so that the set contains `wanted`. Addresses that are already in
    /// the set are omitted, because proxmox-firewall before 1.2.0 cannot load overlapping entries.
    fn lines_for(&self, mut wanted: Vec<IpNetwork>) -> String {
        let alias = self
            .names
            .aliases
            .get("local_network")
            .and_then(|alias| alias.network());
        let with_host_bits = alias.filter(|alias| alias.ip() != alias.network());
        let mut listed = self.listed();
        let mut lines = String::new();
        wanted.sort_by_key(IpNetwork::prefix);
        for network in wanted {
            let missing = AddressSet::of([network]).without(&listed);
            for part in missing.spans().iter().flat_map(|span| span.networks()) {
                // pve-firewall adds the alias as written, and ipset rejects a network that appears
                // in two notations.
                lines += &match with_host_bits {
                    Some(alias) if Span::from(alias) == part => format!("{alias}\n"),
                    _ => format!("{part}\n"),
                };
            }
            listed = AddressSet::of(listed.spans().iter().copied().chain([network.into()]));
        }
        lines
    }
}

/// Fails if a byte order mark or DOS line endings make Proxmox ignore sections of the file.
fn check_encoding(bytes: &[u8]) -> Result<()> {
    ensure!(
        !bytes.starts_with("\u{feff}".as_bytes()),
        "{CLUSTER_FW} starts with a byte order mark, so Proxmox ignores its first section; save it without \
         one, and check its rules before they take effect"
    );
    ensure!(
        !iptables::lines(bytes).any(|line| line.text.ends_with('\r')),
        "{CLUSTER_FW} has DOS line endings, so Proxmox ignores its sections; save it with Unix line endings, \
         and check its rules before they take effect"
    );
    Ok(())
}

fn check_size(bytes: &[u8]) -> Result<()> {
    ensure!(
        bytes.len() <= MAX_SIZE,
        "{CLUSTER_FW} would grow past 1 MiB, the most that /etc/pve holds"
    );
    Ok(())
}

fn raw_lines(bytes: &[u8]) -> impl Iterator<Item = (&[u8], usize)> {
    bytes.split_inclusive(|&byte| byte == b'\n').zip(1..)
}

fn insert_after(bytes: &[u8], line: usize, text: &str) -> Vec<u8> {
    let (head, tail) = bytes.split_at(raw_lines(bytes).take(line).map(|(raw, _)| raw.len()).sum());
    let unfinished = head.last().is_some_and(|&byte| byte != b'\n');
    [
        head,
        if unfinished { b"\n" } else { b"" },
        text.as_bytes(),
        tail,
    ]
    .concat()
}

/// Adds a section at the end of the file, so that no existing line ends up under the new header.
fn append_section(bytes: &[u8], header: &str, body: &str) -> Vec<u8> {
    let gap = if bytes.is_empty() || bytes.ends_with(b"\n\n") {
        ""
    } else {
        "\n"
    };
    insert_after(bytes, usize::MAX, &format!("{gap}{header}\n\n{body}"))
}

/// Adds `address` to the `management` set. Returns `None` if no change is needed.
///
/// `local_network`, from `NodeFirewall::local_network`, is added too, because in proxmox-firewall
/// before 1.2.0 the set replaces the local network.
pub fn add_management(
    cluster_fw: &[u8],
    address: IpNetwork,
    local_network: &[IpNetwork],
) -> Result<Option<Vec<u8>>> {
    let address = canonical(address);
    let formatted = format_network(address);
    ensure!(
        address.prefix() > 0,
        "a set cannot hold {formatted}; to allow every address, write a rule"
    );
    check_encoding(cluster_fw)?;
    let local_network: Vec<IpNetwork> = local_network.iter().copied().map(canonical).collect();
    let read = |backend, bytes: &[u8]| ParsedClusterFw::of(backend, bytes, &local_network);

    let before = read(Backend::Iptables, cluster_fw);
    let excludes = |&(_, network, nomatch): &(usize, IpNetwork, bool)| {
        nomatch && Span::from(network).overlaps(address.into())
    };
    if let Some((line, ..)) = before.entries().find(excludes) {
        bail!(
            "line {line} of {CLUSTER_FW} keeps {formatted} out of the management set; remove or narrow that line"
        );
    }
    let set = before.file.sets.get("management");
    let header = set.map(|set| set.header);
    let nft_header = read(Backend::Nftables, cluster_fw)
        .file
        .sets
        .get("management")
        .map(|set| set.header);
    if header != nft_header
        && let Some(line) = header.or(nft_header)
    {
        bail!(
            "the two firewall back ends disagree on line {line} of {CLUSTER_FW}; have one section headed \
             exactly [IPSET management]"
        );
    }
    let admitted = if set.is_some() {
        before.listed()
    } else {
        AddressSet::of(local_network.iter().copied())
    };
    if admitted.covers(address) {
        return Ok(None);
    }

    let kept = local_network
        .iter()
        .copied()
        .filter(|local| !local.ip().is_loopback() && local.prefix() > 0);
    let body = before.lines_for(kept.chain([address]).collect());
    let edited = match set {
        Some(set) => insert_after(
            cluster_fw,
            set.members
                .last()
                .map_or(set.header, |last| last.line.number),
            &body,
        ),
        None => append_section(cluster_fw, "[IPSET management]", &body),
    };
    check_size(&edited)?;
    let after = read(Backend::Iptables, &edited);
    ensure!(
        after.names.management.covers(address)
            && after.set_problems.len() == before.set_problems.len(),
        "Proxmox would not load the management set of {CLUSTER_FW} with {formatted} added; first correct the \
         lines that 'agentguard datacenter check' lists"
    );
    Ok(Some(edited))
}

/// Returns the value of `enable` as pve-firewall reads it: 0, 1, or the Unix time at which a trial
/// began.
pub fn enable_value(cluster_fw: &[u8]) -> Option<u64> {
    ParsedClusterFw::of(Backend::Iptables, cluster_fw, &[])
        .file
        .option("enable")?
        .parse()
        .ok()
}

/// Sets `enable`, or removes it if `value` is `None`. Returns `None` if no change is needed.
///
/// If the value is a Unix time, pve-firewall runs for 60 seconds from that time. proxmox-firewall
/// rejects such a file.
pub fn set_enable(cluster_fw: &[u8], value: Option<u64>) -> Result<Option<Vec<u8>>> {
    check_encoding(cluster_fw)?;
    let mut in_options = false;
    let mut header = None;
    let mut existing = Vec::new();
    for line in iptables::lines(cluster_fw) {
        let is_enable = |(key, _): (&str, &str)| key.trim().eq_ignore_ascii_case("enable");
        if let Some(section) = iptables::header(&line.text) {
            in_options = section == FirewallSection::Options;
            if in_options && header.is_none() {
                header = Some(line.number);
            }
        } else if in_options && line.text.split_once(':').is_some_and(is_enable) {
            // Include malformed lines, because proxmox-firewall rejects a duplicate key.
            existing.push(line.number);
        }
    }
    let setting = value
        .map(|value| format!("enable: {value}\n"))
        .unwrap_or_default();
    let edited = match (existing.first(), header) {
        (None, Some(header)) if value.is_some() => insert_after(cluster_fw, header, &setting),
        (None, None) if value.is_some() => append_section(cluster_fw, "[OPTIONS]", &setting),
        (first, _) => {
            let replace = |(raw, number)| match existing.binary_search(&number) {
                Ok(_) if first == Some(&number) => setting.as_bytes(),
                Ok(_) => &[],
                Err(_) => raw,
            };
            raw_lines(cluster_fw).flat_map(replace).copied().collect()
        }
    };
    check_size(&edited)?;
    Ok((edited != cluster_fw).then_some(edited))
}
