//! Reads the administrator's setup script.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};

const MAX_SCRIPT: u64 = 1 << 20;

/// Shell code that saves standard input to a file and executes it, so that the script's shebang
/// selects the interpreter.
pub const RUN_INPUT: &str = r#"file=$(mktemp /root/setup.XXXXXX) && cat >"$file" && chmod +x "$file" || exit
"$file" </dev/null; status=$?; rm -f "$file"; exit $status"#;

/// Reads the setup script. Removes a byte order mark and CRLF line endings, and adds a shebang if
/// there is none.
pub fn read_script(path: &Path) -> Result<String> {
    let mut text = String::new();
    File::open(path)
        .and_then(|file| file.take(MAX_SCRIPT + 1).read_to_string(&mut text))
        .with_context(|| format!("cannot read {} as a script in UTF-8", path.display()))?;
    ensure!(
        text.len() as u64 <= MAX_SCRIPT,
        "{} is larger than 1 MiB",
        path.display()
    );
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
    ensure!(!text.trim().is_empty(), "{} is empty", path.display());
    Ok(if text.starts_with("#!") {
        text
    } else {
        format!("#!/bin/sh -e\n{text}")
    })
}
