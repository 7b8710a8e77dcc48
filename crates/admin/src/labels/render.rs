//! Renders the tag and the block in the container's Notes that identify a guarded container in the
//! Proxmox web UI.

use agentguard_plan::model::plan::{Egress, NetworkPlan};
use agentguard_plan::model::text::join;
use agentguard_pve::property::list;

const TAG: &str = "agentguard";
const BEGIN: &str = "<!-- agentguard -->";
const END: &str = "<!-- /agentguard -->";
/// The maximum number of entries per list. The Notes are limited to 8 KiB, most of which is left to
/// the admin.
const MAX_LISTED: usize = 12;

/// Returns the `tags` value with agentguard's tag added or removed, or `None` if no change is
/// needed.
pub fn tags(tags: &str, guarded: bool) -> Option<String> {
    if has_tag(tags) == guarded {
        return None;
    }
    let mut new: Vec<_> = list(tags).filter(|tag| *tag != TAG).collect();
    if guarded {
        new.push(TAG);
    }
    Some(new.join(";"))
}

pub fn has_tag(tags: &str) -> bool {
    list(tags).any(|tag| tag == TAG)
}

/// Formats the entries as a list of Markdown code spans. They are all validated values, so none can
/// contain a backtick.
fn format_list(entries: &[impl ToString]) -> String {
    let text = join(
        entries
            .iter()
            .take(MAX_LISTED)
            .map(|entry| format!("`{}`", entry.to_string())),
    );
    match entries.len() {
        0 => "nothing".into(),
        1..=MAX_LISTED => text,
        more => format!("{text} and {} more", more - MAX_LISTED),
    }
}

fn block(plan: &NetworkPlan) -> String {
    let vmid = plan.vmid;
    let internet = match plan.egress {
        Egress::Internet => "all of it".into(),
        Egress::Learn => "any name, and each is recorded".into(),
        Egress::Strict | Egress::Allowlist | Egress::None => format_list(&plan.domains),
    };
    let entries: Vec<_> = plan.temporary.iter().map(|grant| &grant.source).collect();
    let temporary = if entries.is_empty() {
        String::new()
    } else {
        format!("\n- Temporarily: {}", format_list(&entries))
    };
    let body = if plan.quarantined {
        format!(
            "**Quarantined by agentguard.** It has no network until `agentguard release {vmid}`."
        )
    } else {
        format!(
            "**Guarded by agentguard.** `agentguard status {vmid}` shows what is enforced.\n\n\
             - Internet: {internet}\n- LAN: {}\n- Inbound: {}{temporary}",
            format_list(&plan.allow),
            format_list(&plan.inbound),
        )
    };
    format!("{BEGIN}\n\n{body}\n\n{END}")
}

/// Returns the text before and after agentguard's block. If a marker is missing, returns `None`,
/// and all of the text belongs to the admin.
fn split(notes: &str) -> Option<(&str, &str)> {
    let (head, after) = notes.rsplit_once(END)?;
    Some((head.rsplit_once(BEGIN)?.0, after))
}

pub fn has_block(notes: &str) -> bool {
    split(notes).is_some()
}

/// Returns the Notes with agentguard's block replaced by the one for `plan`, or removed if `plan`
/// is `None`. Returns `None` if no change is needed.
pub fn notes(notes: &str, plan: Option<&NetworkPlan>) -> Option<String> {
    let (before, after) = split(notes).unwrap_or((notes, ""));
    let block = plan.map(block).unwrap_or_default();
    let parts = [
        before.trim_end_matches('\n'),
        &block,
        after.trim_matches('\n'),
    ];
    let new = parts
        .into_iter()
        .filter(|part| !part.is_empty())
        .collect::<Vec<_>>()
        .join("\n\n");
    (new != notes.trim_end_matches('\n')).then_some(new)
}

#[cfg(test)]
mod tests {
    use agentguard_plan::model::plan::{Egress, NetworkPlan};
    use agentguard_plan::testing::samples::vmid;

    use super::{notes, tags};

    fn with_entries(count: u16) -> NetworkPlan {
        let entries = (1..=count)
            .map(|port| format!("10.0.0.1:{port}").parse().unwrap())
            .collect();
        NetworkPlan {
            allow: entries,
            egress: Egress::Internet,
            ..NetworkPlan::block_all(vmid())
        }
    }

    #[test]
    fn adding_and_removing_the_tag_preserves_other_tags() {
        assert_eq!(tags("", true).unwrap(), "agentguard");
        assert_eq!(
            tags("work;agentguard-test", true).unwrap(),
            "work;agentguard-test;agentguard"
        );
        assert_eq!(tags("a;agentguard;b", false).unwrap(), "a;b");
        assert_eq!(tags("a;agentguard", true), None);
        assert_eq!(tags("a", false), None);
    }

    #[test]
    fn the_block_is_replaced_in_place_and_removed_cleanly() {
        let guarded = notes("above\n", Some(&with_entries(1))).unwrap();
        assert_eq!(notes(&format!("{guarded}\n"), Some(&with_entries(1))), None);
        let changed = notes(&format!("{guarded}\n\nbelow\n"), Some(&with_entries(2))).unwrap();
        assert!(
            changed.starts_with("above\n\n<!--") && changed.ends_with("-->\n\nbelow"),
            "{changed}"
        );
        assert_eq!(changed.matches("10.0.0.1:").count(), 2);
        assert_eq!(notes(&changed, None).unwrap(), "above\n\nbelow");
        assert_eq!(notes("above\n", None), None);
    }

    #[test]
    fn text_after_an_unmatched_marker_is_preserved() {
        let original = "<!-- agentguard -->\nmine";
        assert_eq!(
            notes(&notes(original, Some(&with_entries(1))).unwrap(), None).unwrap(),
            original
        );
    }

    #[test]
    fn long_lists_are_truncated() {
        let block = notes("", Some(&with_entries(512))).unwrap();
        assert!(
            block.len() < 1024 && block.contains("and 500 more"),
            "{block}"
        );
    }

    #[test]
    fn a_quarantine_shows_the_release_command_and_no_entries() {
        let block = notes(
            "",
            Some(&NetworkPlan {
                quarantined: true,
                ..with_entries(1)
            }),
        )
        .unwrap();
        assert!(
            block.contains("agentguard release 101") && !block.contains("10.0.0.1"),
            "{block}"
        );
    }
}
