//! `agentguard log`

use std::io::Write;
use std::time::Duration;

use anyhow::Result;
use serde_json::json;
use time::macros::format_description;
use time::{PrimitiveDateTime, UtcOffset};

use super::output::{Output, Passed, local_time, word};
use crate::guard::gather::Container;
use crate::model::event::Event;
use crate::model::tally::Heard;
use crate::model::text::{plain, shell_word};
use crate::node::filter::denial_log::{catch_up, settle};
use crate::node::host::service;
use crate::node::log::journal::{Reader, Stream};
use crate::node::netlink::nftables::Nftables;
use crate::pve::id::Vmid;
use crate::sys::clock;

/// Seconds since the epoch, from an age such as `10m`, or from a date with or without a time of day.
pub fn parse_since(text: &str) -> Result<i64, String> {
    let units = [("s", 1), ("m", 60), ("min", 60), ("h", 3600), ("d", 86400), ("w", 604_800)];
    let age = units.into_iter().find_map(|(unit, seconds)| {
        Some(
            i64::from(text.trim_end_matches(" ago").strip_suffix(unit)?.trim().parse::<u32>().ok()?)
                * seconds,
        )
    });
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
    age.map(|age| clock::now() - age).or(stamp.map(local)).ok_or(forms.into())
}

fn line(vmid: Vmid, event: &Event) -> String {
    let parts = [
        event.destination.map(|to| to.to_string()),
        event.name.clone(),
        event.count.map(|count| format!("x{count}")),
        event.text.clone(),
        event.allow.as_ref().map(|entry| format!("to permit: agentguard allow {vmid} {}", shell_word(entry))),
    ];
    let what = Vec::from_iter(parts.into_iter().flatten()).join("  ");
    format!("{}  {:10}  {}", local_time(event.time), word(event.kind), plain(&what))
}

/// A log outlives its container, so only one that is empty needs the VMID to be a guarded container here.
pub(super) fn history(vmid: Vmid, reader: &mut Reader, since: Option<i64>) -> Result<Vec<Event>> {
    let mut events = reader.read();
    if events.is_empty() {
        Container::guarded(vmid)?;
    }
    events.retain(|event| since.is_none_or(|since| event.time >= since));
    Ok(events)
}

pub fn run(vmid: Vmid, since: Option<i64>, follow: bool, out: Output) -> Result<Passed> {
    // What is on disk can be shown even if the rest cannot be written.
    let _ = settle(vmid);
    let mut reader = Reader::new(vmid, &Stream::ALL);
    let mut events = history(vmid, &mut reader, since)?;
    if !follow {
        out.show(json!({ "vmid": vmid, "events": events }), events.iter().map(|event| line(vmid, event)))?;
        return Ok(Passed(true));
    }
    let mut nftables = Nftables::open()?;
    loop {
        for event in &events {
            let text = if out.json { serde_json::to_string(event)? } else { line(vmid, event) };
            if writeln!(std::io::stdout(), "{text}").is_err() {
                return Ok(Passed(true));
            }
        }
        std::thread::sleep(Duration::from_millis(500));
        if !service::is_up() {
            let _ = catch_up(&mut nftables, vmid, Heard::default(), false);
        }
        events = reader.read();
    }
}
