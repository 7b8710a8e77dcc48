//! Maintains agentguard's block of lines in a file that the guest also edits.

use std::collections::BTreeSet;

const BEGIN: &str = "# BEGIN agentguard";
const END: &str = "# END agentguard";

fn is(line: &[u8], marker: &str) -> bool {
    line.trim_ascii() == marker.as_bytes()
}

pub fn is_marker(line: &[u8]) -> bool {
    is(line, BEGIN) || is(line, END)
}

/// Returns the indexes of the markers, and of the generated lines that they delimit.
fn marked_lines(lines: &[&[u8]], is_generated: impl Fn(&[u8]) -> bool) -> BTreeSet<usize> {
    let first = lines.iter().position(|line| is_marker(line));
    let last = lines.iter().rposition(|line| is_marker(line));
    let (Some(mut first), Some(mut last)) = (first, last) else {
        return BTreeSet::new();
    };
    // Where a marker is missing, the block extends as far as its generated lines do.
    if is(lines[first], END) {
        first -= lines[..first]
            .iter()
            .rev()
            .take_while(|line| is_generated(line))
            .count();
    }
    if is(lines[last], BEGIN) {
        last += lines[last + 1..]
            .iter()
            .take_while(|line| is_generated(line))
            .count();
    }
    (first..=last)
        .filter(|index| is_marker(lines[*index]) || is_generated(lines[*index]))
        .collect()
}

/// Removes the block from `old`. The markers alone never cause a line to be removed, because the
/// guest may have deleted one of them or written between them. The line must also satisfy
/// `is_generated`.
///
/// `written` is the block as it was last written. If a marker is missing but all of these lines are
/// still in the file, each is removed once, wherever it is.
pub fn without_block(old: &[u8], written: &str, is_generated: impl Fn(&[u8]) -> bool) -> Vec<u8> {
    let lines: Vec<_> = old.split_inclusive(|byte| *byte == b'\n').collect();
    let mut removed = marked_lines(&lines, &is_generated);
    let has = |marker| lines.iter().any(|line| is(line, marker));
    if !has(BEGIN) || !has(END) {
        let strays: Option<Vec<_>> = written
            .lines()
            .filter(|text| is_generated(text.as_bytes()))
            .filter(|text| !removed.iter().any(|index| is(lines[*index], text)))
            .map(|text| lines.iter().rposition(|line| is(line, text)))
            .collect();
        removed.extend(strays.unwrap_or_default());
    }
    let kept = lines
        .iter()
        .enumerate()
        .filter(|(index, _)| !removed.contains(index));
    kept.flat_map(|(_, line)| line.iter().copied()).collect()
}

/// Appends `block` between markers, unless it is empty.
pub fn with_block(mut text: Vec<u8>, block: &str) -> Vec<u8> {
    if !block.is_empty() {
        if !text.is_empty() && !text.ends_with(b"\n") {
            text.push(b'\n');
        }
        text.extend(format!("{BEGIN}\n{block}{END}\n").bytes());
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_guests_lines_survive_any_damage_to_the_block() {
        // `<` and `>` are the markers, and a line that starts with `g` looks generated.
        for (old, expected) in [
            ("a < g g > b", "a b"),
            ("g < g > g", "g g"),
            ("a < g g b g", "a b g"),
            ("g a g g > b", "g a b"),
            ("< g a g b g >", "a b"),
            ("< g a < g > b", "a b"),
            ("g > a < g", "a"),
            ("a g", "a g"),
            ("< a g1 g2 b g", "a b g"),
            ("g1 a g1 g2 b", "g1 a b"),
            ("g1 a", "g1 a"),
            ("g1 < g2 >", "g1"),
        ] {
            for ending in ["\n", " \r\n"] {
                let expand = |text: &str| {
                    let lines = text.replace(' ', ending) + ending;
                    lines.replace('<', BEGIN).replace('>', END).into_bytes()
                };
                let new = without_block(&expand(old), "g1\ng2\n", |line| line.starts_with(b"g"));
                assert_eq!(new, expand(expected), "{old}");
            }
        }
    }

    #[test]
    fn a_last_line_without_a_newline_stays_whole() {
        let text = with_block(b"A=\xe9".into(), "B=1\n");
        assert_eq!(without_block(&text, "", |_| true), b"A=\xe9\n");
    }
}
