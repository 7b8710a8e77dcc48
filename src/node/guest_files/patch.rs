//! The differences between two trees, as text.

use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use similar::TextDiff;

use super::walk::{Difference, Side, walk};
use crate::model::changes::{FileKind, Verb};
use crate::model::text::{join, plain_line, plain_path};
use crate::sys::dir::{Dir, read_up_to};

const MAX_FILE: u64 = 4 << 20;
/// After this the patch is still right, but no longer the shortest.
const PATIENCE: Duration = Duration::from_secs(2);

/// Anything but a file has none.
fn text(side: Option<Side>) -> Result<String, String> {
    let Some(side) = side.filter(|side| side.kind() == FileKind::File) else { return Ok(String::new()) };
    match side.parent.file(side.name).and_then(|file| read_up_to(file, MAX_FILE)) {
        Ok(bytes) if bytes.contains(&0) => Err("it is binary".into()),
        Ok(bytes) => Ok(String::from_utf8_lossy(&bytes).into_owned()),
        Err(error) if error.kind() == io::ErrorKind::FileTooLarge => Err("it is larger than 4 MiB".into()),
        Err(error) => Err(error.to_string()),
    }
}

fn write_one(difference: &Difference, output: &mut impl Write) -> io::Result<()> {
    let path = plain_path(difference.path.as_os_str().as_bytes());
    let name = |side: Option<Side>, prefix| side.map_or("/dev/null".into(), |_| format!("{prefix}{path}"));
    let mut remarks = difference.details.clone();
    let mut patch = String::new();
    match (text(difference.old), text(difference.new)) {
        _ if difference.verb == Verb::Unread => {}
        (Ok(old), Ok(new)) => {
            let lines = TextDiff::configure().timeout(PATIENCE).diff_lines(&old, &new);
            patch = lines
                .unified_diff()
                .header(&name(difference.old, "a"), &name(difference.new, "b"))
                .to_string();
        }
        (Err(why), _) | (_, Err(why)) => remarks.push(format!("not shown: {why}")),
    }
    if patch.is_empty() || !remarks.is_empty() {
        let verb = match difference.verb {
            Verb::Added => "added",
            Verb::Removed => "removed",
            Verb::Changed => "changed",
            Verb::Unread => "could not read",
        };
        let remarks = if remarks.is_empty() { String::new() } else { format!(" ({})", join(remarks)) };
        writeln!(output, "# {verb} {path}{remarks}")?;
    }
    patch.split_terminator('\n').try_for_each(|line| writeln!(output, "{}", plain_line(line)))
}

pub fn write(roots: [&Dir; 2], path: &Path, mut output: impl Write) -> Result<()> {
    walk(roots, path, None, &mut |difference| Ok(write_one(&difference, &mut output)?))?;
    Ok(output.flush()?)
}
