//! Adds agentguard's rules to a `VMID.fw` and removes them again, preserving the admin's content
//! byte for byte.
//!
//! agentguard's drop rules precede the admin's rules and its accept rules follow them, so the
//! admin's rules can block more but never allow more.

mod rules;

use std::collections::BTreeSet;

use crate::model::mark::{FileAddition, Mark, managed_rule_comment};
use crate::model::plan::NetworkPlan;

type RawLine = Vec<u8>;

const OPTIONS: &[u8] = b"[OPTIONS]";
const RULES: &[u8] = b"[RULES]";

/// Trims a line as Proxmox does. A carriage return is kept, and prevents a header from matching.
fn content(line: &[u8]) -> &[u8] {
    let blank = |b: &u8| matches!(b, b' ' | b'\t' | b'\n');
    let start = line.iter().position(|b| !blank(b)).unwrap_or(line.len());
    let end = line
        .iter()
        .rposition(|b| !blank(b))
        .map_or(start, |last| last + 1);
    line.get(start..end).unwrap_or_default()
}

fn is_blank(line: &[u8]) -> bool {
    line.trim_ascii().is_empty()
}

fn is_header(line: &[u8], header: &[u8]) -> bool {
    content(line).eq_ignore_ascii_case(header)
}

fn opens_section(line: &[u8]) -> bool {
    let named_set = || {
        let text = String::from_utf8_lossy(line).to_ascii_lowercase();
        let header = text.split('#').next().unwrap_or_default().trim();
        let name = header
            .strip_prefix("[ipset")
            .and_then(|rest| rest.strip_suffix(']'));
        name.is_some_and(|name| {
            name.starts_with([' ', '\t'])
                && name.split_whitespace().count() == 1
                && !name.ends_with([' ', '\t'])
        })
    };
    [OPTIONS, RULES, b"[ALIASES]"]
        .iter()
        .any(|header| is_header(line, header))
        || named_set()
}

/// Returns the range of line indexes of each section with this header. Each range starts at the
/// header.
fn sections(lines: &[RawLine], header: &[u8]) -> Vec<std::ops::Range<usize>> {
    let starts: Vec<_> = (0..lines.len())
        .filter(|&at| opens_section(&lines[at]))
        .chain([lines.len()])
        .collect();
    starts
        .windows(2)
        .map(|pair| pair[0]..pair[1])
        .filter(|section| is_header(&lines[section.start], header))
        .collect()
}

/// Returns the line and column of the digit in the effective `enable` option, which is the last
/// valid one.
fn enable_digit(lines: &[RawLine]) -> Option<(usize, usize)> {
    let is_enable = |line: &RawLine| {
        let lower = content(line).to_ascii_lowercase();
        lower
            .strip_prefix(b"enable:")
            .is_some_and(|value| matches!(value.trim_ascii(), b"0" | b"1"))
    };
    let at = sections(lines, OPTIONS)
        .into_iter()
        .flatten()
        .rfind(|&at| is_enable(&lines[at]))?;
    Some((at, lines[at].iter().position(u8::is_ascii_digit)?))
}

fn split(file: &[u8]) -> Vec<RawLine> {
    file.split_inclusive(|&b| b == b'\n')
        .map(Vec::from)
        .collect()
}

/// Returns the file without agentguard's changes, or `None` if agentguard created the file and
/// nothing else is in it.
pub fn without_guard(file: &[u8]) -> Option<Vec<u8>> {
    let added = Mark::find(file)
        .ok()
        .flatten()
        .map(|mark| mark.added)
        .unwrap_or_default();
    let mut lines = split(file);
    lines.retain(|line| managed_rule_comment(line).is_none());
    match enable_digit(&lines) {
        Some((at, _)) if added.contains(&FileAddition::Enable) => drop(lines.remove(at)),
        Some((at, column)) if added.contains(&FileAddition::One) => lines[at][column] = b'0',
        _ => {}
    }
    for (what, header) in [
        (FileAddition::Rules, RULES),
        (FileAddition::Options, OPTIONS),
    ] {
        let unused = |section: &std::ops::Range<usize>| {
            section.clone().skip(1).all(|at| is_blank(&lines[at]))
        };
        if let Some(section) = sections(&lines, header)
            .pop()
            .filter(|section| added.contains(&what) && unused(section))
        {
            lines.drain(section);
        }
    }
    let mut file = lines.concat();
    if added.contains(&FileAddition::Newline) {
        file.pop_if(|last| *last == b'\n');
    }
    (!added.contains(&FileAddition::File) || !is_blank(&file)).then_some(file)
}

/// Returns the file with the firewall enabled, the mark added, and the plan's rules replacing any
/// earlier ones.
pub fn with_guard(file: Option<&[u8]>, plan: &NetworkPlan, mark: &Mark) -> Vec<u8> {
    let original = file.and_then(without_guard);
    let mut added = BTreeSet::new();
    if original.is_none() {
        added.insert(FileAddition::File);
    }
    let mut lines = split(&original.unwrap_or_default());
    if let Some(last) = lines.last_mut().filter(|last| !last.ends_with(b"\n")) {
        last.push(b'\n');
        added.insert(FileAddition::Newline);
    }
    for (what, header) in [
        (FileAddition::Options, OPTIONS),
        (FileAddition::Rules, RULES),
    ] {
        if sections(&lines, header).is_empty() {
            lines.push([header, b"\n"].concat());
            added.insert(what);
        }
    }
    match (enable_digit(&lines), sections(&lines, OPTIONS).first()) {
        (Some((at, column)), _) if lines[at][column] == b'0' => {
            lines[at][column] = b'1';
            added.insert(FileAddition::One);
        }
        (None, Some(options)) => {
            lines.insert(options.start + 1, b"enable: 1\n".into());
            added.insert(FileAddition::Enable);
        }
        _ => {}
    }
    let (drops, accepts) = rules::of(
        plan,
        &Mark {
            added,
            ..mark.clone()
        },
    );
    let as_lines = |rules: Vec<String>| rules.into_iter().map(|rule| (rule + "\n").into_bytes());
    let all = sections(&lines, RULES);
    if let (Some(first), Some(last)) = (all.first(), all.last()) {
        // Insert the rules inside the blank lines that the web UI puts around the section's rules,
        // so that agentguard's lines are unchanged when the UI rewrites the file.
        let end = last
            .clone()
            .rfind(|&at| !is_blank(&lines[at]))
            .unwrap_or(last.start)
            + 1;
        let start = (first.start + 1..first.end.min(end))
            .find(|&at| !is_blank(&lines[at]))
            .unwrap_or(first.start + 1);
        lines.splice(end..end, as_lines(accepts));
        lines.splice(start..start, as_lines(drops));
    }
    lines.concat()
}

#[cfg(test)]
mod tests;
