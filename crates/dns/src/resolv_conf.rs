//! Reads the node's `resolv.conf`, which Proxmox uses for containers without their own DNS
//! settings.

use std::net::IpAddr;
use std::str::FromStr;

use agentguard_guard::node::proxmox::pmxcfs;
use agentguard_plan::model::name::DnsName;
use agentguard_pve::id::Vmid;
use agentguard_pve::property::list;
use agentguard_sys::files;

use crate::search::SearchConfig;

fn values<T: FromStr>(keywords: &[&str]) -> Vec<T> {
    let mut values = Vec::new();
    for line in files::read_text("/etc/resolv.conf")
        .unwrap_or_default()
        .lines()
    {
        let mut words = line.split_whitespace();
        if words
            .next()
            .is_some_and(|keyword| keywords.contains(&keyword))
        {
            values.extend(words.filter_map(|word| word.parse().ok()));
        }
    }
    values
}

pub fn nameservers() -> Vec<IpAddr> {
    values(&["nameserver"])
}

/// Returns the container's hostname and search domains. Unreadable values are omitted, which at
/// worst causes extra lines in the log of denied lookups.
pub fn search_config(vmid: Vmid) -> SearchConfig {
    let config = pmxcfs::container(vmid).ok();
    let setting = |key| config.as_ref()?.current.get(key);
    let mut search: Vec<DnsName> = values(&["search", "domain"]);
    search.extend(
        list(setting("searchdomain").unwrap_or_default()).filter_map(|domain| domain.parse().ok()),
    );
    SearchConfig {
        hostname: setting("hostname").and_then(|name| name.parse().ok()),
        search,
    }
}
