//! `agentguard domains`

use std::collections::BTreeSet;

use anyhow::Result;
use serde_json::json;

use super::log::history;
use super::output::{Output, Passed};
use crate::model::facts::POLICY_FILE;
use crate::model::name::Name;
use crate::node::log::journal::{Reader, Stream};
use crate::node::proxmox::pmxcfs;
use crate::pve::id::Vmid;

pub fn run(vmid: Vmid, since: Option<i64>, out: Output) -> Result<Passed> {
    let events = history(vmid, &mut Reader::new(vmid, &[Stream::Learned]), since)?;
    let policy = pmxcfs::policy().effective(vmid);
    let (listed, used) = (
        policy.all_domains(),
        events
            .iter()
            .filter(|event| event.text.is_none())
            .filter_map(|event| event.name.as_ref()?.parse().ok()),
    );
    let mut new = Vec::from_iter(BTreeSet::<Name>::from_iter(used));
    new.retain(|name| !listed.iter().any(|domain| domain.matches(name)));
    // Names of one site stand together.
    new.sort_by_cached_key(|name| Vec::from_iter(name.as_str().rsplit('.').map(String::from)));
    let entries = Vec::from_iter(policy.domains.iter().map(|(entry, _)| entry.to_string()));
    let advice = match events.is_empty() {
        true => format!(
            "# No name is recorded for CT {vmid}. To record them, set egress = \"learn\" in {POLICY_FILE}."
        ),
        false => format!(
            "# Each name is a way out, and the container chose these. Review them, then put both keys into\n# its section of {POLICY_FILE}, beside the others that it has."
        ),
    };
    let mut lines =
        vec![advice, format!("[container.{vmid}]"), "egress = \"allowlist\"".into(), "domains = [".into()];
    lines.extend(entries.iter().map(|entry| format!("    \"{entry}\",")));
    lines.extend(new.iter().map(|name| format!("    \"{name}\", # learned")));
    lines.push("]".into());
    out.show(json!({ "vmid": vmid, "domains": entries, "learned": new }), lines)?;
    Ok(Passed(true))
}
