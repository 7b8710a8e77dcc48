//! Writes the differences between two trees as a patch for `git apply`.
//!
//! The patch reproduces every byte, but contains nothing that a terminal would interpret. A file
//! with such bytes is displayed as escaped comment lines, and encoded in git's binary format.

use std::io::{self, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use flate2::Compression;
use flate2::write::ZlibEncoder;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use similar::TextDiff;

use agentguard_plan::model::text::{display_path, escape_line, join};
use agentguard_sys::dir::{Dir, read_up_to};

use crate::changes::{ChangeKind, FileKind};
use crate::git;
use crate::walk::{Difference, TreeEntry, walk};

/// The size above which a file is encoded in the binary format instead of being compared line by
/// line.
const MAX_TEXT: usize = 4 << 20;
const MAX_FILE: u64 = 128 << 20;
/// The time limit for diffing one file. After it, the patch is still correct but may not be
/// minimal.
const DIFF_TIMEOUT: Duration = Duration::from_secs(2);
const LINK_MODE: u32 = 0o120_000;
const BASE85: &[u8; 85] =
    b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz!#$%&()*+-;<=>?@^_`{|}~";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Patch {
    pub path: std::ffi::OsString,
    /// Whether to include binary patch data, which is useless to a human reader.
    pub has_binary_data: bool,
}

/// A file or a link, as git sees it.
struct Blob {
    mode: u32,
    content: Vec<u8>,
}

impl Blob {
    /// Returns `None` for a directory or a special file, which git does not track.
    fn read(entry: Option<TreeEntry>) -> io::Result<Option<Self>> {
        let Some(entry) = entry else { return Ok(None) };
        Ok(match entry.kind() {
            FileKind::File => Some(Self {
                mode: if entry.stat.mode.permissions() & 0o100 == 0 {
                    0o100_644
                } else {
                    0o100_755
                },
                content: read_up_to(entry.parent.file(entry.name)?, MAX_FILE)?,
            }),
            FileKind::Link => Some(Self {
                mode: LINK_MODE,
                content: entry.parent.link_target(entry.name)?.into_vec(),
            }),
            FileKind::Directory | FileKind::Special => None,
        })
    }

    fn object_id(blob: Option<&Self>, is_sha256: bool) -> String {
        let Some(Self { content, .. }) = blob else {
            return "0".repeat(if is_sha256 { 64 } else { 40 });
        };
        let header = format!("blob {}\0", content.len());
        if is_sha256 {
            return format!(
                "{:x}",
                Sha256::new()
                    .chain_update(header)
                    .chain_update(content)
                    .finalize()
            );
        }
        let mut hash = sha1_smol::Sha1::from(header);
        hash.update(content);
        hash.digest().to_string()
    }
}

/// Quotes a path as git does, if it has any unusual byte.
fn quoted(prefix: &str, path: &Path) -> String {
    let bytes = path.as_os_str().as_bytes();
    let is_plain = |byte: &u8| byte.is_ascii_graphic() && !b"\"\\".contains(byte);
    if bytes.iter().all(is_plain) {
        return format!("{prefix}{}", path.display());
    }
    let escape = |byte: &u8| match is_plain(byte) || *byte == b' ' {
        true => char::from(*byte).to_string(),
        false => format!("\\{byte:03o}"),
    };
    format!(
        "\"{prefix}{}\"",
        bytes.iter().map(escape).collect::<String>()
    )
}

fn write_binary(content: &[u8], output: &mut impl Write) -> io::Result<()> {
    let mut encoder = ZlibEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(content)?;
    writeln!(output, "GIT binary patch\nliteral {}", content.len())?;
    for chunk in encoder.finish()?.chunks(52) {
        // The first letter gives the length: A to Z for 1 to 26 bytes, and a to z for 27 to 52.
        let mut line = vec![BASE85[9 + chunk.len()]];
        for group in chunk.chunks(4) {
            let mut padded = [0; 4];
            padded[..group.len()].copy_from_slice(group);
            let number = u32::from_be_bytes(padded);
            line.extend(
                (0..5)
                    .rev()
                    .map(|place| BASE85[(number / 85_u32.pow(place) % 85) as usize]),
            );
        }
        line.push(b'\n');
        output.write_all(&line)?;
    }
    writeln!(output)
}

/// Writes the change of one file. Git cannot apply a change of type, so the blobs have the same
/// type.
fn write_change(
    root: &Dir,
    path: &Path,
    [old, new]: [Option<&Blob>; 2],
    has_binary_data: bool,
    output: &mut impl Write,
) -> io::Result<()> {
    let contents = [old, new].map(|blob| blob.map_or(&[][..], |blob| &blob.content));
    let is_text = contents
        .iter()
        .all(|content| content.len() <= MAX_TEXT && !content.contains(&0));
    let mut hunks = String::new();
    if is_text {
        let [before, after] = contents.map(String::from_utf8_lossy);
        let name =
            |blob: Option<&Blob>, prefix| blob.map_or("/dev/null".into(), |_| quoted(prefix, path));
        let lines = TextDiff::configure()
            .timeout(DIFF_TIMEOUT)
            .diff_lines(&*before, &*after);
        hunks = lines
            .unified_diff()
            .header(&name(old, "a"), &name(new, "b"))
            .to_string();
    }
    let has_bare_return = |text: &str| text.replace("\r\n", "").contains('\r');
    let is_literal = is_text
        && contents
            .iter()
            .all(|content| str::from_utf8(content).is_ok_and(|text| !has_bare_return(text)))
        && hunks.lines().all(|line| escape_line(line) == line);
    // `git apply` rejects a whole patch that has a path in a git directory.
    let is_applicable = !path.iter().any(git::is_dot_git);
    if !is_literal || !is_applicable {
        let remark = match (is_text, is_applicable) {
            (_, false) => "in a git directory, so it is not applied",
            (true, true) => "shown with escapes",
            (false, true) => "binary, or larger than 4 MiB",
        };
        writeln!(output, "# {} ({remark})", display_path(path))?;
        hunks
            .split_terminator('\n')
            .try_for_each(|line| writeln!(output, "# {}", escape_line(line)))?;
    }
    let is_same = contents[0] == contents[1];
    if !is_applicable || (is_same && old.map(|blob| blob.mode) == new.map(|blob| blob.mode)) {
        return Ok(());
    }
    writeln!(
        output,
        "diff --git {} {}",
        quoted("a", path),
        quoted("b", path)
    )?;
    match (old, new) {
        (None, Some(new)) => writeln!(output, "new file mode {:o}", new.mode)?,
        (Some(old), None) => writeln!(output, "deleted file mode {:o}", old.mode)?,
        (Some(old), Some(new)) if old.mode != new.mode => {
            writeln!(output, "old mode {:o}\nnew mode {:o}", old.mode, new.mode)?;
        }
        _ => {}
    }
    let same_mode = old.zip(new).filter(|(old, new)| old.mode == new.mode);
    let mode = same_mode
        .map(|(old, _)| format!(" {:o}", old.mode))
        .unwrap_or_default();
    // Git checks the ids only in the binary format.
    let is_sha256 = !is_literal && git::uses_sha256(root, path);
    writeln!(
        output,
        "index {}..{}{mode}",
        Blob::object_id(old, is_sha256),
        Blob::object_id(new, is_sha256)
    )?;
    if is_literal {
        output.write_all(hunks.as_bytes())?;
    } else if has_binary_data && !is_same {
        write_binary(contents[1], output)?;
    }
    Ok(())
}

/// Returns false if the difference could not be read, so that the patch is incomplete.
fn write_difference(
    root: &Dir,
    difference: &Difference,
    job: &Patch,
    output: &mut impl Write,
) -> io::Result<bool> {
    let mut remarks = difference.details.clone();
    let blobs = match (Blob::read(difference.old), Blob::read(difference.new)) {
        _ if difference.change == ChangeKind::Unread => None,
        (Ok(old), Ok(new)) => Some([old, new]),
        (Err(error), _) | (_, Err(error)) => {
            remarks.push(format!("not shown: {error}"));
            None
        }
    };
    if !remarks.is_empty() || matches!(blobs, None | Some([None, None])) {
        let verb = match difference.change {
            ChangeKind::Added => "added",
            ChangeKind::Removed => "removed",
            ChangeKind::Changed => "changed",
            ChangeKind::Unread => "could not read",
        };
        let remarks = if remarks.is_empty() {
            String::new()
        } else {
            format!(" ({})", join(remarks))
        };
        writeln!(
            output,
            "# {verb} {}{remarks}",
            display_path(difference.path)
        )?;
    }
    let mut write = |blobs| write_change(root, difference.path, blobs, job.has_binary_data, output);
    match &blobs {
        None => return Ok(false),
        Some([None, None]) => {}
        Some([Some(old), Some(new)]) if (old.mode == LINK_MODE) != (new.mode == LINK_MODE) => {
            write([Some(old), None])?;
            write([None, Some(new)])?;
        }
        Some([old, new]) => write([old.as_ref(), new.as_ref()])?,
    }
    Ok(true)
}

/// Writes the patch. Returns the first path omitted because it is unreadable or larger than 128
/// MiB, if any.
pub fn write(roots: [&Dir; 2], job: &Patch, mut output: impl Write) -> Result<Option<String>> {
    let mut missing = None;
    walk(roots, job.path.as_ref(), None, &mut |difference| {
        if !write_difference(roots[1], &difference, job, &mut output)? {
            missing.get_or_insert_with(|| display_path(difference.path));
        }
        Ok(())
    })?;
    output.flush()?;
    Ok(missing)
}
