//! `agentguard runs`

use std::io::{self, IsTerminal, Write};

use anyhow::Result;
use clap::Subcommand;
use serde::Serialize;

use agentguard_plan::model::text::{escape_line, join, sanitize};
use agentguard_pve::id::Vmid;
use agentguard_sandbox::run::history;
use agentguard_sandbox::run::output::{Chunk, OutputStream};
use agentguard_sandbox::run::overview::{RunDetails, RunList};
use agentguard_sandbox::run::record::RunRecord;
use agentguard_sys::clock;
use agentguard_sys::stdio::Blocking;

use super::change::{self, ChangeMode};
use super::output::{OutputFormat, Passed, Stdout, local_time, print_to_stderr, table};
use super::run_report;

const MAX_LISTED_COMMAND: usize = 50;

#[derive(Subcommand)]
pub enum RunsCommand {
    /// List the runs on this node, and the copies that were kept
    List {
        /// List only the runs of this container
        vmid: Option<Vmid>,
    },
    /// Show a run's command, times, status and report
    Show {
        /// The run's number or name; a name selects the latest run with that name
        run: String,
    },
    /// Print what a run's command wrote to standard output and standard error
    Logs {
        /// The run's number or name; a name selects the latest run with that name
        run: String,
        /// Print new output until the run ends
        #[arg(long, short)]
        follow: bool,
    },
    /// Terminate a run's command, and wait until its output files have been copied out
    Stop {
        /// The run's number or name; a name selects the latest run with that name
        run: String,
        #[command(flatten)]
        mode: ChangeMode,
    },
}

/// Returns the run's duration so far, or `None` if its command has not started.
fn seconds(record: &RunRecord) -> Option<i64> {
    Some(record.ended.unwrap_or_else(clock::now) - record.started?)
}

fn row(record: &RunRecord) -> [String; 9] {
    let copy = match record.vmid() {
        Some(vmid) if record.kept.is_some() => format!("{vmid} kept"),
        Some(vmid) if record.is_active() => vmid.to_string(),
        _ => "-".into(),
    };
    let mut command = record.command_line();
    if let Some((cut, _)) = command.char_indices().nth(MAX_LISTED_COMMAND) {
        command.replace_range(cut.., "...");
    }
    [
        record.number.to_string(),
        record.name.to_string(),
        record.source.vmid.to_string(),
        record.state().into(),
        record
            .status
            .map_or("-".into(), |status| status.to_string()),
        local_time(record.started.unwrap_or(record.created)),
        seconds(record).map_or("-".into(), |seconds| format!("{seconds} s")),
        copy,
        command,
    ]
}

fn list(source: Option<Vmid>, out: OutputFormat) -> Result<()> {
    let list = RunList::read(source);
    let header = [
        "RUN", "NAME", "SOURCE", "STATE", "STATUS", "STARTED", "TIME", "COPY", "COMMAND",
    ];
    let lines = if list.runs.is_empty() {
        vec!["no run is recorded".into()]
    } else {
        table(header, list.runs.iter().map(|run| row(&run.record)))
    };
    print_to_stderr(
        list.unreadable
            .iter()
            .map(|error| sanitize(&format!("agentguard: {error:#}"))),
    );
    out.show(&list, lines)
}

fn show(details: &RunDetails, out: OutputFormat) -> Result<()> {
    let record = &details.overview.record;
    let mut lines = vec![format!(
        "{record} of CT {}: {}",
        record.source.vmid,
        record.state()
    )];
    let mut field = |name: &str, value: Option<String>| {
        lines.extend(value.map(|text| format!("  {name}: {text}")))
    };
    field("Command", Some(escape_line(&record.command_line())));
    field("Copy", record.vmid().map(|vmid| format!("CT {vmid}")));
    field(
        "Also allowed",
        (!record.allow.is_empty()).then(|| sanitize(&join(&record.allow))),
    );
    field(
        "Started",
        Some(local_time(record.started.unwrap_or(record.created))),
    );
    field(
        "Deadline",
        record.deadline.map(|deadline| local_time(deadline.time)),
    );
    field(
        "Ended",
        record.ended.map(|time| {
            format!(
                "{}; the command {}",
                local_time(time),
                record.describe_outcome()
            )
        }),
    );
    lines.extend(
        details
            .report
            .iter()
            .flat_map(|report| run_report::details(record, report)),
    );
    out.show(details, lines)
}

/// One line of `runs logs --json`.
#[derive(Serialize)]
struct OutputLine {
    stream: &'static str,
    text: String,
}

/// Prints recorded output. A frame may end in the middle of a UTF-8 sequence.
struct Printer {
    out: OutputFormat,
    /// The incomplete UTF-8 sequence at the end of the previous frame, for stdout and for stderr.
    incomplete: [Vec<u8>; 2],
}

impl Printer {
    fn decode(&mut self, stream: OutputStream, data: &[u8]) -> String {
        let incomplete = &mut self.incomplete[usize::from(stream == OutputStream::Stderr)];
        let mut bytes = [incomplete.as_slice(), data].concat();
        let tail = bytes
            .utf8_chunks()
            .last()
            .map_or(0, |chunk| chunk.invalid().len());
        *incomplete = bytes.split_off(bytes.len() - tail);
        String::from_utf8_lossy(&bytes).into_owned()
    }

    fn print(&mut self, chunk: Chunk) -> io::Result<()> {
        let (stream, data) = match chunk {
            Chunk::Data(stream, data) => (stream, data),
            Chunk::Gap => (
                OutputStream::Stderr,
                &b"\nagentguard: output was dropped here because of its size\n"[..],
            ),
        };
        let is_stdout = stream == OutputStream::Stdout;
        if self.out.json {
            let name = if is_stdout { "stdout" } else { "stderr" };
            let line = serde_json::to_string(&OutputLine {
                stream: name,
                text: self.decode(stream, data),
            })?;
            // JSON escapes only the C0 control characters, so escape DEL and the C1 range here.
            let escape = |c: char| {
                if c.is_control() {
                    format!("\\u{:04x}", u32::from(c))
                } else {
                    c.into()
                }
            };
            return Stdout
                .write_all((line.chars().map(escape).collect::<String>() + "\n").as_bytes());
        }
        let (output, is_terminal): (&mut dyn Write, _) = match is_stdout {
            true => (&mut Stdout, io::stdout().is_terminal()),
            false => (&mut Blocking(io::stderr()), io::stderr().is_terminal()),
        };
        if !is_terminal {
            return output.write_all(data);
        }
        let text = self.decode(stream, data).replace("\r\n", "\n");
        output.write_all(
            text.split('\n')
                .map(escape_line)
                .collect::<Vec<_>>()
                .join("\n")
                .as_bytes(),
        )
    }
}

fn logs(number: u64, follow: bool, out: OutputFormat) -> Result<()> {
    let mut printer = Printer {
        out,
        incomplete: Default::default(),
    };
    history::replay_output(number, follow, |chunk| printer.print(chunk))
}

pub fn run(command: RunsCommand, out: OutputFormat) -> Result<Passed> {
    match command {
        RunsCommand::List { vmid } => list(vmid, out)?,
        RunsCommand::Show { run } => show(&RunDetails::read(&run)?, out)?,
        RunsCommand::Logs { run, follow } => logs(history::find(&run)?.number, follow, out)?,
        RunsCommand::Stop { run, mode } => {
            return change::run(mode, out, |steps| history::stop(steps, &run));
        }
    }
    Ok(Passed(true))
}
