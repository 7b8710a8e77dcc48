//! `agentguard log`

use std::io::Write;

use anyhow::Result;
use clap::Args;
use time::macros::format_description;
use time::{PrimitiveDateTime, UtcOffset};

use agentguard_admin::log::LogQuery;
use agentguard_plan::model::duration::parse_seconds;
use agentguard_plan::model::event::Event;
use agentguard_plan::model::text::{sanitize, shell_quote};
use agentguard_proxy_protocol::LoggedRequest;
use agentguard_pve::id::Vmid;
use agentguard_sys::clock;

use super::output::{OutputFormat, Passed, Stdout, local_time, serialized_name};

#[derive(Args)]
pub struct LogArgs {
    /// The container's VMID or hostname
    pub vmid: Vmid,
    /// Use only log entries since this time: an age such as 10m, 2h or 7d, or a local time such as
    /// '2026-03-01 14:30'
    #[arg(long, value_name = "TIME", value_parser = parse_since)]
    since: Option<i64>,
    /// Use the log entries of earlier containers that had this VMID instead
    #[arg(long)]
    earlier: bool,
}

/// Parses an age such as `10m`, or a date with an optional time of day, into seconds since the
/// epoch.
fn parse_since(text: &str) -> Result<i64, String> {
    let age = parse_seconds(text.trim_end_matches(" ago"))
        .ok()
        .map(i64::from);
    let format = format_description!("[year]-[month]-[day] [hour]:[minute]:[second]");
    let stamp = ["", ":00", " 00:00:00"]
        .into_iter()
        .find_map(|rest| PrimitiveDateTime::parse(&(text.replace('T', " ") + rest), format).ok());
    let local = |stamp: PrimitiveDateTime| {
        stamp
            .assume_offset(UtcOffset::local_offset_at(stamp.assume_utc()).unwrap_or(UtcOffset::UTC))
            .unix_timestamp()
    };
    let forms = "write an age such as 30s, 10m, 2h or 7d, or a time such as '2026-03-01 14:30'";
    age.map(|age| clock::now() - age)
        .or(stamp.map(local))
        .ok_or(forms.into())
}

fn format_request(request: &LoggedRequest) -> String {
    let LoggedRequest {
        method,
        host,
        path,
        status,
        sent,
        received,
        refused,
        anonymous,
        ..
    } = request;
    let note = if *anonymous {
        ", without credentials"
    } else {
        ""
    };
    let outcome = refused.as_ref().map_or(
        format!("sent {sent} B, received {received} B{note}"),
        |reason| {
            format!(
                "{}: {reason}",
                if request.is_denied() {
                    "refused"
                } else {
                    "failed"
                }
            )
        },
    );
    format!("{method} {host}{path}  {status}  {outcome}")
}

/// Describes an event in one line, without its time, its kind and any suggested command.
pub fn describe(event: &Event) -> String {
    let parts = [
        event.destination.map(|to| to.to_string()),
        event.inbound.map(|entry| entry.to_string()),
        event.request.as_ref().map(format_request),
        event.name.clone(),
        event.count.map(|count| format!("x{count}")),
        event.text.clone(),
    ];
    sanitize(&parts.into_iter().flatten().collect::<Vec<_>>().join("  "))
}

fn format_event(vmid: Vmid, event: &Event) -> String {
    let parts = [
        Some(describe(event)).filter(|text| !text.is_empty()),
        event
            .user
            .as_ref()
            .map(|user| format!("requested by {user}")),
        event
            .allow
            .as_ref()
            .map(|entry| format!("to permit: agentguard allow {vmid} {}", shell_quote(entry))),
        event
            .fix
            .as_ref()
            .map(|command| format!("to permit: {command}")),
    ];
    let details = parts.into_iter().flatten().collect::<Vec<_>>().join("  ");
    format!(
        "{}  {:10}  {}",
        local_time(event.time),
        serialized_name(event.kind),
        sanitize(&details)
    )
}

impl LogArgs {
    pub fn query(&self) -> LogQuery {
        LogQuery {
            vmid: self.vmid,
            since: self.since,
            earlier: self.earlier,
        }
    }
}

pub fn run(history: &LogArgs, follow: bool, out: OutputFormat) -> Result<Passed> {
    let vmid = history.vmid;
    let (log, tail) = history.query().open()?;
    if !follow {
        out.show(
            &log,
            log.events.iter().map(|event| format_event(vmid, event)),
        )?;
        return Ok(Passed(true));
    }
    let mut follower = tail.follow()?;
    let mut events = log.events;
    loop {
        for event in &events {
            let text = if out.json {
                serde_json::to_string(event)?
            } else {
                format_event(vmid, event)
            };
            // Any write error other than a broken pipe is reported after the command returns.
            if Stdout.write_all((text + "\n").as_bytes()).is_err() {
                return Ok(Passed(true));
            }
        }
        events = follower.poll();
    }
}
