//! Resolves a hostname given by the admin to a container.

use agentguard_plan::judge::facts::Container;
use agentguard_plan::model::text::join;
use agentguard_pve::id::Vmid;

/// Returns whether `text` could be a hostname. A string of only digits is always a VMID.
pub fn is_valid(text: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_alphanumeric())
        && text
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || "-.".contains(c))
        && !text.chars().all(|c| c.is_ascii_digit())
}

/// Selects the guarded container among those with the same hostname. Unguarded containers are
/// considered only if none is guarded.
pub fn choose(named: &[Container]) -> Result<Option<Vmid>, String> {
    let any_is_guarded = named.iter().any(Container::is_guarded);
    let candidates = named
        .iter()
        .filter(|container| container.is_guarded() == any_is_guarded);
    let vmids: Vec<_> = candidates.map(|container| container.vmid).collect();
    match vmids[..] {
        [] => Ok(None),
        [vmid] => Ok(Some(vmid)),
        _ => Err(format!(
            "several containers have that hostname; give one of the VMIDs {}",
            join(vmids)
        )),
    }
}
