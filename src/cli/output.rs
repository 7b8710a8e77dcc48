//! Writes text or JSON to standard output. Colour is used only on a terminal.

use std::fmt::Display;
use std::io::{self, BufWriter, IsTerminal, Write};
use std::sync::OnceLock;

use anyhow::Result;
use comfy_table::{Table, presets};
use serde::Serialize;
use time::macros::format_description;
use time::{OffsetDateTime, UtcOffset};

use agentguard_plan::model::text::sanitize;
use agentguard_sys::stdio::Blocking;

use super::credentials::redact_arguments;

/// Whether a command's checks passed: exit status 0 or 1.
#[must_use]
pub struct Passed(pub bool);

/// The output format that the user selected.
#[derive(Clone, Copy)]
pub struct OutputFormat {
    pub json: bool,
}

/// An error that the command has already reported in its output. The caller only sets the exit
/// status.
#[derive(Debug, thiserror::Error)]
#[error("the command failed")]
pub struct AlreadyReported;

/// The JSON document for an error.
#[derive(Serialize)]
pub struct ErrorReport {
    error: String,
    ok: bool,
}

impl ErrorReport {
    /// Builds the document, with any keys from the command line redacted.
    pub fn new(message: &str) -> Self {
        Self {
            error: redact_arguments(message),
            ok: false,
        }
    }
}

impl OutputFormat {
    /// Prints an error as JSON, if JSON was selected. The error is one line, so that it also fits
    /// the `log --follow` stream.
    pub fn show_error(self, message: &str) {
        if self.json {
            print(serde_json::to_string(&ErrorReport::new(message)).ok());
        }
    }

    /// Prints either `json` or `lines`. The caller must already have sanitized the lines for the
    /// terminal.
    pub fn show(
        self,
        json: &impl Serialize,
        lines: impl IntoIterator<Item = String>,
    ) -> Result<()> {
        if self.json {
            // The conversion to a `Value` sorts the keys.
            print([serde_json::to_string_pretty(&serde_json::to_value(json)?)?])
        } else {
            print(lines)
        }
        Ok(())
    }
}

/// The first error from writing to standard output.
static FIRST_WRITE_ERROR: OnceLock<io::ErrorKind> = OnceLock::new();

/// An unbuffered standard output that returns write errors and records the first one for
/// [`write_failure`].
pub struct Stdout;

impl Write for Stdout {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        Blocking(io::stdout())
            .write(bytes)
            .inspect_err(|error| _ = FIRST_WRITE_ERROR.set(error.kind()))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Returns the first error from writing to standard output, if any.
pub fn write_failure() -> Option<io::ErrorKind> {
    FIRST_WRITE_ERROR.get().copied()
}

pub fn is_broken_pipe(error: &anyhow::Error) -> bool {
    let from_json = error
        .downcast_ref()
        .and_then(serde_json::Error::io_error_kind);
    error.downcast_ref().map(io::Error::kind).or(from_json) == Some(io::ErrorKind::BrokenPipe)
}

fn write_lines(
    output: impl Write,
    lines: impl IntoIterator<Item = impl Display>,
) -> io::Result<()> {
    let mut output = BufWriter::new(output);
    lines
        .into_iter()
        .try_for_each(|line| writeln!(output, "{line}"))?;
    output.flush()
}

/// Prints lines to standard output. A write error does not interrupt the command, and is reported
/// after it finishes.
pub fn print(lines: impl IntoIterator<Item = impl Display>) {
    let _ = write_lines(Stdout, lines);
}

pub fn print_to_stderr(lines: impl IntoIterator<Item = impl Display>) {
    let _ = write_lines(Blocking(io::stderr()), lines);
}

/// Serializes a document to `output` without buffering all of its text in memory.
pub fn write_json(document: &impl Serialize, output: impl Write) -> Result<()> {
    let mut output = BufWriter::new(output);
    serde_json::to_writer_pretty(&mut output, document)?;
    writeln!(output)?;
    Ok(output.flush()?)
}

/// Prints an error as one line on standard error, with keys redacted.
pub fn print_error(error: &anyhow::Error) {
    print_to_stderr([format!(
        "agentguard: {}",
        sanitize(&redact_arguments(&format!("{error:#}")))
    )]);
}

/// Formats a Unix timestamp in the node's time zone, to the second.
pub fn local_time(seconds: i64) -> String {
    let time = OffsetDateTime::from_unix_timestamp(seconds).unwrap_or(OffsetDateTime::UNIX_EPOCH);
    let local = UtcOffset::local_offset_at(time)
        .ok()
        .and_then(|offset| time.checked_to_offset(offset));
    local
        .unwrap_or(time)
        .format(format_description!(
            "[year]-[month]-[day] [hour]:[minute]:[second]"
        ))
        .unwrap_or_default()
}

/// Colours a line green if `good` and red otherwise, unless standard output is not a terminal or
/// `NO_COLOR` is set.
pub fn coloured(line: String, good: bool) -> String {
    if std::io::stdout().is_terminal() && std::env::var_os("NO_COLOR").is_none() {
        return format!("\x1b[{}m{line}\x1b[0m", if good { 32 } else { 31 });
    }
    line
}

/// Formats a table with aligned columns. Returns the header line, followed by one line per row.
pub fn table<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> Vec<String> {
    let mut table = Table::new();
    table
        .load_style(presets::NOTHING)
        .set_header(header)
        .add_rows(rows.into_iter().map(|row| row.map(|cell| sanitize(&cell))));
    for column in table.column_iter_mut() {
        column.set_padding((0, 2));
    }
    table
        .lines()
        .map(|line| line.trim_end().to_owned())
        .collect()
}

/// Returns the string that a value serializes to, such as the name of an enum variant.
pub fn serialized_name(value: impl Serialize) -> String {
    serde_json::to_value(value)
        .ok()
        .and_then(|value| value.as_str().map(String::from))
        .unwrap_or_default()
}
