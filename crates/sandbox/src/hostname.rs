//! Keeps the hostnames of sandboxes unambiguous.

use anyhow::{Result, anyhow, bail};

use agentguard_admin::hostname::choose;
use agentguard_admin::platform::FactSource;
use agentguard_guard::gather;
use agentguard_plan::judge::facts::Container;
use agentguard_pve::id::Vmid;

use crate::copies::store;

/// Returns the container that has this hostname, if any.
///
/// During `rebuild`, the old sandbox and the unfinished new one have the same hostname, which then
/// still means the old one.
pub fn resolve(hostname: &str) -> Result<Option<Vmid>> {
    let mut named = gather::by_hostname(hostname)?;
    let is_finished = |container: &Container| !store::exists(container.vmid);
    if named.iter().any(|it| it.is_guarded() && is_finished(it)) {
        named.retain(is_finished);
    }
    choose(&named).map_err(|problem| anyhow!(problem))
}

/// Fails if a container in the cluster already has this hostname.
pub(crate) fn require_unused(platform: &impl FactSource, hostname: &str) -> Result<()> {
    for (vmid, config) in platform.all_configs()? {
        let existing = config.current.get("hostname").unwrap_or_default();
        if existing.eq_ignore_ascii_case(hostname) {
            bail!("CT {vmid} already has the hostname `{existing}`; choose another --hostname");
        }
    }
    Ok(())
}
