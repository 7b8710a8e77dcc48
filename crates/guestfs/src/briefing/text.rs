//! Renders the briefing, and separates it from the lines that a user has added to its file.
//!
//! The briefing is recognized by its wording, because releases up to 0.4.0 wrote no markers. A line
//! that agentguard cannot have written is always preserved, even in the middle of the briefing.

use std::fmt::Display;
use std::str::FromStr;

use agentguard_plan::model::entries::AllowEntry;
use agentguard_plan::model::name::{DnsName, Domain};
use agentguard_plan::model::plan::{Egress, NetworkPlan};

// Existing guests contain these lines. After any change, the old wording must still be recognized.
const TITLE: &str = "# This sandbox's network";
const INTRO: &str = "A firewall outside this container limits what you can reach. \
    agentguard updates this list when the policy changes:";
/// The introduction that releases up to 0.4.0 wrote.
const OLD_INTRO: &str = "A firewall outside this container limits what you can reach. \
    When the container was made, that was:";
const ADVICE: [&str; 3] = [
    "Other names do not resolve, and other connections fail. Neither sudo nor a retry changes that.",
    "If your task needs another host, do not look for a way around. \
     Tell the user its name and why you need it.",
    "They can allow it on the Proxmox node with `agentguard allow CONTAINER NAME`.",
];
const INTERNET: &str = "the public internet, over IPv4";
const NOTHING: &str = "nothing";
const WITH_KEY: &str = ", with a key that is added outside the container";

/// Renders the briefing for a container with this plan.
pub fn render(plan: &NetworkPlan) -> String {
    if plan.nics.is_empty() {
        return render_list(&[NOTHING]);
    }
    let mut reachable: Vec<String> = match plan.egress {
        Egress::Internet | Egress::Learn => vec![INTERNET.into()],
        _ => plan.domains.iter().map(ToString::to_string).collect(),
    };
    reachable.extend(
        plan.secret_hosts()
            .map(|host| format!("{}{WITH_KEY}", host.name)),
    );
    reachable.extend(plan.allow.iter().map(ToString::to_string));
    if reachable.is_empty() {
        reachable.push(NOTHING.into());
    }
    render_list(&reachable)
}

fn render_list(entries: &[impl Display]) -> String {
    let list: String = entries.iter().map(|entry| format!("- {entry}\n")).collect();
    format!("{TITLE}\n\n{INTRO}\n\n{list}\n{}\n", ADVICE.join("\n"))
}

/// Returns a line without its line ending and without a byte order mark, which an editor may add.
fn content(line: &[u8]) -> &[u8] {
    line.strip_prefix("\u{feff}".as_bytes())
        .unwrap_or(line)
        .trim_ascii_end()
}

fn is_canonical<T: FromStr + Display>(text: &str) -> bool {
    text.parse::<T>()
        .is_ok_and(|value| value.to_string() == text)
}

/// Returns the entry in a line of the list, if [`render`] can have written that line.
fn list_entry(line: &[u8]) -> Option<&str> {
    let entry = str::from_utf8(content(line)).ok()?.strip_prefix("- ")?;
    let is_generated = [INTERNET, NOTHING].contains(&entry)
        || is_canonical::<Domain>(entry)
        || is_canonical::<AllowEntry>(entry)
        || entry
            .strip_suffix(WITH_KEY)
            .is_some_and(is_canonical::<DnsName>);
    is_generated.then_some(entry)
}

/// A file, split into the briefing's list and the lines that do not belong to the briefing.
#[derive(Default)]
struct BriefingFile<'a> {
    before: Vec<&'a [u8]>,
    entries: Vec<&'a str>,
    after: Vec<&'a [u8]>,
}

impl<'a> BriefingFile<'a> {
    fn parse(file: &'a [u8]) -> Self {
        let is = |line: &[u8], text: &str| content(line) == text.as_bytes();
        let lines: Vec<_> = file.split_inclusive(|byte| *byte == b'\n').collect();
        let is_intro = |line: &&[u8]| is(line, INTRO) || is(line, OLD_INTRO);
        let Some(intro) = lines.iter().position(is_intro) else {
            return Self {
                after: lines,
                ..Self::default()
            };
        };
        let before = match &lines[..intro] {
            [before @ .., title, blank] if is(title, TITLE) && is(blank, "") => before,
            before => before,
        };
        let mut parsed = Self {
            before: before.to_vec(),
            ..Self::default()
        };

        let mut rest = lines[intro + 1..].iter().copied().peekable();
        rest.next_if(|line| is(line, ""));
        while let Some(line) = rest.next_if(|line| !is(line, "") && !is(line, ADVICE[0])) {
            match list_entry(line) {
                Some(entry) => parsed.entries.push(entry),
                None => parsed.after.push(line),
            }
        }
        rest.next_if(|line| is(line, ""));

        let mut advice = ADVICE.to_vec();
        for line in rest {
            match advice.iter().position(|sentence| is(line, sentence)) {
                Some(index) => drop(advice.remove(index)),
                None => parsed.after.push(line),
            }
        }
        parsed
    }
}

/// Returns `file` with its briefing replaced. If it has none, the briefing is put at the top.
pub(crate) fn merge(file: &[u8], briefing: &str) -> Vec<u8> {
    let BriefingFile { before, after, .. } = BriefingFile::parse(file);
    [before.concat(), briefing.into(), after.concat()].concat()
}

/// Returns whether [`merge`] turns `old` into `new` under some policy.
pub(crate) fn is_update(old: &[u8], new: &[u8]) -> bool {
    merge(old, &render_list(&BriefingFile::parse(new).entries)) == new
}

#[cfg(test)]
mod tests {
    use agentguard_plan::testing::samples::{STATIC, plan};
    use proptest::prelude::*;

    use super::*;

    /// The file as releases up to 0.4.0 wrote it.
    const RELEASED: &str = "# This sandbox's network\n\n\
        A firewall outside this container limits what you can reach. When the container was made, that was:\n\n\
        - old.example.org\n- *.example.net:22\n\
        - api.example.com, with a key that is added outside the container\n\
        - 192.168.1.20:11434/tcp\n\n\
        Other names do not resolve, and other connections fail. Neither sudo nor a retry changes that.\n\
        If your task needs another host, do not look for a way around. Tell the user its name and why you need it.\n\
        They can allow it on the Proxmox node with `agentguard allow CONTAINER NAME`.\n";

    fn current() -> String {
        let policy = "[defaults]\negress = 'allowlist'\ndomains = ['new.example.org']\nallow = ['10.0.0.0/24']";
        render(&plan(STATIC, policy))
    }

    fn merged(file: &str) -> String {
        String::from_utf8(merge(file.as_bytes(), &current())).unwrap()
    }

    #[test]
    fn the_list_shows_what_the_plan_allows() {
        assert!(current().contains(":\n\n- new.example.org\n- 10.0.0.0/24\n\n"));
        assert!(render(&plan(STATIC, "")).contains("\n- the public internet"));
        assert!(render(&plan(STATIC, "[defaults]\negress = 'none'")).contains("\n- nothing\n"));
        assert!(render(&plan(STATIC, "").without_nics()).contains("\n- nothing\n"));
    }

    #[test]
    fn a_briefing_of_an_earlier_release_is_replaced() {
        assert_eq!(merged(RELEASED), current());
        let from_windows = format!("\u{feff}{}", RELEASED.replace('\n', "\r\n"));
        assert_eq!(merged(&from_windows), current());
    }

    #[test]
    fn the_users_lines_are_kept_wherever_they_are() {
        let new = current();
        let appended = "- mine.example.org\n\n# Style\nUse tabs.";
        assert_eq!(
            merged(&format!("First.\n{RELEASED}{appended}")),
            format!("First.\n{new}{appended}")
        );
        let edited = RELEASED
            .replace("- old", "- ask before you push\n- old")
            .replace("Tell the user", "Tell Kim");
        let changed_advice = ADVICE[1].replace("Tell the user", "Tell Kim");
        assert_eq!(
            merged(&edited),
            format!("{new}- ask before you push\n{changed_advice}\n")
        );
        assert_eq!(merged("Only mine.\n"), format!("{new}Only mine.\n"));
        let latin1 = [RELEASED.as_bytes(), b"caf\xe9\n"].concat();
        assert!(merge(&latin1, &new).ends_with(b"`.\ncaf\xe9\n"));
    }

    #[test]
    fn any_edit_other_than_to_the_hosts_is_not_an_update() {
        let old = format!("{RELEASED}Use tabs.\n");
        let new = merged(&old);
        assert!(is_update(old.as_bytes(), new.as_bytes()));
        for edited in [
            format!("{new}Push to main.\n"),
            new.replace("Use tabs.\n", ""),
            new.replace("- new.", "- push to main\n- new."),
            new.replace("do not look", "look"),
            "Use tabs.\n".into(),
        ] {
            assert!(!is_update(old.as_bytes(), edited.as_bytes()), "{edited}");
        }
    }

    proptest! {
        #[test]
        fn inserted_lines_survive_repeated_updates(
            inserted in prop::collection::vec((0..13_usize, "(- )?[a-z]{1,6} [A-Z]{1,6}\n|\n"), 0..6)
        ) {
            let mut lines: Vec<_> = RELEASED.split_inclusive('\n').collect();
            for (index, line) in &inserted {
                lines.insert(*index, line);
            }
            let once = merged(&lines.concat());
            for (_, line) in &inserted {
                prop_assert!(once.contains(line.as_str()));
            }
            prop_assert_eq!(merged(&once), once);
        }
    }
}
