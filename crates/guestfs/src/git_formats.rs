//! Reads the few parts of git's configuration and index that decide whether a repository is safe to
//! use.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

/// Parses a git config into pairs of a lowercase `section.key` and its value. Subsection names are
/// omitted.
pub fn settings(config: &[u8]) -> Vec<(String, String)> {
    let mut section = String::new();
    let mut found = Vec::new();
    for line in String::from_utf8_lossy(config).lines() {
        let mut line = line.trim();
        if let Some((header, rest)) = line
            .strip_prefix('[')
            .and_then(|line| line.rsplit_once(']'))
        {
            section = header
                .split_whitespace()
                .next()
                .unwrap_or_default()
                .to_lowercase();
            line = rest;
        }
        if let Some((key, value)) = line.split_once('=') {
            let value = value
                .split(['#', ';'])
                .next()
                .unwrap_or_default()
                .trim()
                .trim_matches('"');
            found.push((
                format!("{section}.{}", key.trim().to_lowercase()),
                value.into(),
            ));
        }
    }
    found
}

pub fn has_setting(config: &[u8], key: &str, value: &str) -> bool {
    settings(config)
        .iter()
        .any(|(found_key, found_value)| found_key == key && found_value == value)
}

pub fn is_sha256(config: &[u8]) -> bool {
    has_setting(config, "extensions.objectformat", "sha256")
}

/// Returns the git directory that a `.git` file names.
pub fn pointer_target(content: &[u8]) -> Option<&Path> {
    let mut target = content.strip_prefix(b"gitdir: ")?;
    while let [rest @ .., b'\r' | b'\n'] = target {
        target = rest;
    }
    Some(Path::new(OsStr::from_bytes(target)))
}

/// Decodes the variable-length integer of an index of version 4, and returns it with the remaining
/// bytes.
fn varint(bytes: &[u8]) -> Option<(usize, &[u8])> {
    let mut value = 0;
    for (index, byte) in bytes.iter().enumerate().take(4) {
        value += usize::from(byte & 0x7f);
        if byte & 0x80 == 0 {
            return Some((value, &bytes[index + 1..]));
        }
        value = (value + 1) << 7;
    }
    None
}

/// Reads one entry of an index into `path`, which holds the previous entry's path. Returns the
/// remaining bytes.
fn index_entry<'a>(
    entry: &'a [u8],
    version: u32,
    hash_size: usize,
    path: &mut Vec<u8>,
) -> Option<&'a [u8]> {
    let (flags, rest) = entry.get(40 + hash_size..)?.split_first_chunk::<2>()?;
    let flags = u16::from_be_bytes(*flags);
    let mut rest = if flags & 0x4000 == 0 {
        rest
    } else {
        rest.get(2..)?
    };
    let mut kept = 0;
    if version == 4 {
        let (dropped, after) = varint(rest)?;
        (kept, rest) = (path.len().checked_sub(dropped)?, after);
    }
    let length = rest.iter().position(|byte| *byte == 0)?;
    path.truncate(kept);
    path.extend(&rest[..length]);
    // Git trusts the length in the flags, so it would read another path if the two differed.
    if path.len() >= 0xfff || usize::from(flags & 0xfff) != path.len() {
        return None;
    }
    let size = entry.len() - rest.len() + length + 1;
    entry.get(
        if version == 4 {
            size
        } else {
            size.next_multiple_of(8)
        }..,
    )
}

/// Returns whether all paths in an index stay inside the work tree. Git validates a path only when
/// it is added, so a checkout would write to any path in a forged index.
pub fn is_safe_index(index: &[u8], is_sha256: bool) -> bool {
    let check = || {
        let (version, rest) = index.strip_prefix(b"DIRC")?.split_first_chunk::<4>()?;
        let (count, mut rest) = rest.split_first_chunk::<4>()?;
        let mut path = Vec::new();
        for _ in 0..u32::from_be_bytes(*count) {
            rest = index_entry(
                rest,
                u32::from_be_bytes(*version),
                if is_sha256 { 32 } else { 20 },
                &mut path,
            )?;
            let mut parts = path.split(|byte| *byte == b'/');
            if path.starts_with(b"/")
                || parts.any(|part| part == b".." || part.eq_ignore_ascii_case(b".git"))
            {
                return None;
            }
        }
        Some(())
    };
    // Git itself rejects a file without this signature.
    !index.starts_with(b"DIRC") || check().is_some()
}
