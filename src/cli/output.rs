//! Text or JSON on standard output. Colour only on a terminal.

use std::fmt::Display;
use std::io::{self, BufWriter, IsTerminal, Write};
use std::sync::OnceLock;

use anyhow::Result;
use comfy_table::{Table, presets};
use time::macros::format_description;
use time::{OffsetDateTime, UtcOffset};

use agentguard_plan::model::text::plain;
use agentguard_sys::stdio::Blocking;

use super::credentials::redact_arguments;

/// Whether a command's checks passed: exit status 0 or 1.
#[must_use]
pub struct Passed(pub bool);

#[derive(Clone, Copy)]
pub struct Output {
    pub json: bool,
}

/// An error that the command has reported in its own output. Only the exit status is left to do.
#[derive(Debug)]
pub struct AlreadyShown;

impl Display for AlreadyShown {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("the command failed")
    }
}

impl std::error::Error for AlreadyShown {}

pub fn error_json(message: &str) -> serde_json::Value {
    serde_json::json!({ "ok": false, "error": redact_arguments(message) })
}

impl Output {
    /// On one line, so that it fits into the stream of `log --follow` too.
    pub fn show_error(self, message: &str) {
        if self.json {
            print([error_json(message)]);
        }
    }

    /// The lines must be safe to show already.
    pub fn show(
        self,
        json: serde_json::Value,
        lines: impl IntoIterator<Item = String>,
    ) -> Result<()> {
        if self.json {
            print([serde_json::to_string_pretty(&json)?])
        } else {
            print(lines)
        }
        Ok(())
    }
}

/// The first failure to write to standard output.
static FAILURE: OnceLock<io::ErrorKind> = OnceLock::new();

/// Standard output, for a caller that needs to know when a write fails.
pub struct Stdout;

impl Write for Stdout {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        Blocking(io::stdout())
            .write(bytes)
            .inspect_err(|error| _ = FAILURE.set(error.kind()))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub fn write_failure() -> Option<io::ErrorKind> {
    FAILURE.get().copied()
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

/// Prints lines without interrupting the command's work. A failure is reported when the command has finished.
pub fn print(lines: impl IntoIterator<Item = impl Display>) {
    let _ = write_lines(Stdout, lines);
}

pub fn print_to_stderr(lines: impl IntoIterator<Item = impl Display>) {
    let _ = write_lines(Blocking(io::stderr()), lines);
}

/// Writes a document without holding its text in memory.
pub fn write_json(document: &impl serde::Serialize, output: impl Write) -> Result<()> {
    let mut output = BufWriter::new(output);
    serde_json::to_writer_pretty(&mut output, document)?;
    writeln!(output)?;
    Ok(output.flush()?)
}

/// One line on standard error.
pub fn complain(error: &anyhow::Error) {
    print_to_stderr([format!(
        "agentguard: {}",
        plain(&redact_arguments(&format!("{error:#}")))
    )]);
}

/// To the second, in the node's time zone.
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

/// Green if good, else red.
pub fn coloured(line: String, good: bool) -> String {
    if std::io::stdout().is_terminal() && std::env::var_os("NO_COLOR").is_none() {
        return format!("\x1b[{}m{line}\x1b[0m", if good { 32 } else { 31 });
    }
    line
}

/// Aligned columns, one line per row after the header's.
pub fn table<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> Vec<String> {
    let mut table = Table::new();
    table
        .load_style(presets::NOTHING)
        .set_header(header)
        .add_rows(rows.into_iter().map(|row| row.map(|cell| plain(&cell))));
    for column in table.column_iter_mut() {
        column.set_padding((0, 2));
    }
    table
        .lines()
        .map(|line| line.trim_end().to_owned())
        .collect()
}

pub fn word(value: impl serde::Serialize) -> String {
    serde_json::to_value(value)
        .ok()
        .and_then(|value| value.as_str().map(String::from))
        .unwrap_or_default()
}
