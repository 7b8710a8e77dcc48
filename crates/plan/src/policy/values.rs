//! Parses the individual values of policy keys.

use ipnetwork::IpNetwork;

use agentguard_pve::id::Vmid;
use agentguard_pve::storage::split_snippet;

use super::domains::DomainEntry;
use super::settings::{Policy, Waiver};
use crate::model::container_id::ContainerId;
use crate::model::credentials::{self, Confidence};
use crate::model::entries::AllowEntry;
use crate::model::facts::is_agentguard_hookscript;
use crate::model::profile::ProfileName;
use crate::model::text::join;

/// Parses an entry of `admins`.
pub fn parse_admin(text: &str) -> Result<IpNetwork, String> {
    let network: IpNetwork = text
        .trim()
        .parse()
        .map_err(|_| format!("`{text}` is not an address or a network"))?;
    if network.ip() != network.network() {
        let (host, net, prefix) = (network.ip(), network.network(), network.prefix());
        return Err(format!(
            "`{text}` has host bits set; write {host} for the host or {net}/{prefix} for the network"
        ));
    }
    Ok(network)
}

pub(super) fn one_of<T: Copy>(text: &str, choices: &[(&str, T)]) -> Result<T, String> {
    let found = choices.iter().find(|(name, _)| *name == text);
    found.map(|(_, value)| *value).ok_or(format!(
        "`{text}` is not one of {}",
        join(choices.iter().map(|c| c.0))
    ))
}

pub(super) fn parse_chain(text: &str) -> Result<String, String> {
    match split_snippet(text) {
        None => Err(format!(
            "`{text}` is not a hookscript such as local:snippets/mine.sh"
        )),
        Some(_) if is_agentguard_hookscript(text) => {
            Err("agentguard cannot be chained to itself".into())
        }
        Some(_) => Ok(text.into()),
    }
}

pub(super) fn parse_allow_entry(text: &str) -> Result<AllowEntry, String> {
    text.parse().map_err(|problem| match text.parse::<DomainEntry>() {
        Ok(_) => {
            format!("`{text}` is a name; it belongs in `domains`, and a host on the LAN needs its address")
        }
        Err(_) => problem,
    })
}

pub(super) fn parse_id(text: &str, vmid: Option<Vmid>) -> Result<ContainerId, String> {
    let id: ContainerId = text.parse()?;
    if Some(id.vmid) != vmid {
        return Err(format!(
            "it is the id of CT {}, so the section was copied",
            id.vmid
        ));
    }
    Ok(id)
}

pub fn parse_profile(text: &str, policy: &Policy) -> Result<ProfileName, String> {
    let name = text.trim().parse()?;
    if !policy.profiles.contains_key(&name) {
        let known = join(policy.profile_names());
        return Err(format!(
            "there is no profile `{name}`; define [profile.{name}], or use one of {known}"
        ));
    }
    Ok(name)
}

/// Returns whether a value is a credential in a provider's format. Such a value is rejected even if
/// it is well formed, for example as a domain, because valid values appear in the status, the Notes
/// and the logs.
pub(super) fn is_credential(key: &str, text: &str) -> bool {
    // A URL is neither a hostname nor a config line, although it parses as both.
    let is_url = text
        .split_once("://")
        .is_some_and(|(scheme, _)| scheme.bytes().all(|b| b.is_ascii_alphabetic()));
    if is_url && credentials::contains(text, Confidence::Certain) {
        return true;
    }
    credentials::has_key(text) && !(key == "waive" && Waiver::may_hold_credential(text))
}

pub(super) fn parse_keep(text: &str) -> Result<usize, String> {
    text.parse()
        .ok()
        .filter(|keep| (1..=1000).contains(keep))
        .ok_or(format!("`{text}` is not a number from 1 to 1000"))
}
