//! `agentguard domains`

use std::collections::BTreeSet;

use anyhow::Result;
use serde_json::json;

use super::log::History;
use super::output::{Output, Passed};
use crate::guard::gather;
use crate::judge::identity::Identity;
use crate::model::facts::POLICY_FILE;
use crate::model::name::Name;
use crate::node::log::journal::{Reader, Stream};
use crate::node::proxmox::pmxcfs;

pub fn run(history: &History, out: Output) -> Result<Passed> {
    let vmid = history.vmid;
    let events = history.read(&mut Reader::new(vmid, &[Stream::Learned]))?;
    let policy = match gather::container(vmid) {
        Ok(container) => Identity::of(&container, &pmxcfs::policy()).policy,
        Err(_) => pmxcfs::policy().effective(vmid),
    };
    let listed = policy.all_domains();
    let with_records = events.iter().filter(|event| event.text.is_none());
    let used: BTreeSet<Name> = with_records.filter_map(|event| event.name.as_ref()?.parse().ok()).collect();
    let mut new: Vec<_> =
        used.into_iter().filter(|name| !listed.iter().any(|domain| domain.matches(name))).collect();
    // Names of one site stand together.
    new.sort_by_cached_key(|name| name.as_str().rsplit('.').map(String::from).collect::<Vec<_>>());
    let entries: Vec<_> = policy.domains.iter().map(|(entry, _)| entry.to_string()).collect();
    let advice = if events.is_empty() {
        format!(
            "# No name is recorded for CT {vmid}. To record them, set egress = \"learn\" in {POLICY_FILE}."
        )
    } else {
        format!(
            "# The container chose these names, and can send data to each. Review them, then put both keys into\n\
             # its section of {POLICY_FILE}, beside the others that it has."
        )
    };
    let mut lines =
        vec![advice, format!("[container.{vmid}]"), "egress = \"allowlist\"".into(), "domains = [".into()];
    lines.extend(entries.iter().map(|entry| format!("    \"{entry}\",")));
    lines.extend(new.iter().map(|name| format!("    \"{name}\", # learned")));
    lines.push("]".into());
    out.show(json!({ "vmid": vmid, "domains": entries, "learned": new }), lines)?;
    Ok(Passed(true))
}
