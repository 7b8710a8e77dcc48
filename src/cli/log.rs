//! `agentguard log` and `agentguard domains`

use std::collections::BTreeSet;
use std::io::Write;
use std::time::Duration;

use anyhow::Result;
use serde_json::json;
use time::macros::format_description;
use time::{PrimitiveDateTime, UtcOffset};

use super::output::{Output, Passed, local_time, word};
use crate::guard::gather::Container;
use crate::guard::log::{catch_up, settle};
use crate::model::event::Event;
use crate::model::facts::POLICY_FILE;
use crate::model::name::Name;
use crate::model::tally::Heard;
use crate::model::text::{plain, shell_word};
use crate::node::journal::{self, Reader, Stream};
use crate::node::netlink::nftables::Nftables;
use crate::node::{pmxcfs, service};
use crate::pve::id::Vmid;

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
    age.map(|age| journal::now() - age).or(stamp.map(local)).ok_or(forms.into())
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
fn history(vmid: Vmid, reader: &mut Reader, since: Option<i64>) -> Result<Vec<Event>> {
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

pub fn domains(vmid: Vmid, since: Option<i64>, out: Output) -> Result<Passed> {
    let events = history(vmid, &mut Reader::new(vmid, &[Stream::Learned]), since)?;
    let policy = pmxcfs::policy().effective(vmid);
    let (listed, used) = (
        policy.all_domains(),
        events
            .iter()
            .filter(|event| event.text.is_none())
            .filter_map(|event| event.name.as_ref()?.parse().ok()),
    );
    let mut new = Vec::from_iter(BTreeSet::<Name>::from_iter(used));
    new.retain(|name| !listed.iter().any(|domain| domain.matches(name)));
    // Names of one site stand together.
    new.sort_by_cached_key(|name| Vec::from_iter(name.as_str().rsplit('.').map(String::from)));
    let entries = Vec::from_iter(policy.domains.iter().map(|(entry, _)| entry.to_string()));
    let advice = match events.is_empty() {
        true => format!(
            "# No name is recorded for CT {vmid}. To record them, set egress = \"learn\" in {POLICY_FILE}."
        ),
        false => format!(
            "# Each name is a way out, and the container chose these. Review them, then put both keys into\n# its section of {POLICY_FILE}, beside the others that it has."
        ),
    };
    let mut lines =
        vec![advice, format!("[container.{vmid}]"), "egress = \"allowlist\"".into(), "domains = [".into()];
    lines.extend(entries.iter().map(|entry| format!("    \"{entry}\",")));
    lines.extend(new.iter().map(|name| format!("    \"{name}\", # learned")));
    lines.push("]".into());
    out.show(json!({ "vmid": vmid, "domains": entries, "learned": new }), lines)?;
    Ok(Passed(true))
}
