//! `agentguard log`

use std::io::Write;
use std::time::Duration;

use anyhow::Result;
use clap::Args;
use serde_json::json;
use time::macros::format_description;
use time::{PrimitiveDateTime, UtcOffset};

use agentguard_guard::node::filter::denial_log::{flush, log_new_denials};
use agentguard_guard::node::host::service;
use agentguard_guard::node::log::journal::{self, LogReader, LogStream};
use agentguard_guard::node::netlink::nftables::Nftables;
use agentguard_guard::node::proxmox::policy_store;
use agentguard_guard::{admins, gather};
use agentguard_plan::judge::denials;
use agentguard_plan::judge::identity::Identity;
use agentguard_plan::model::denial_counts::DnsDenials;
use agentguard_plan::model::event::Event;
use agentguard_plan::model::text::{sanitize, shell_quote};
use agentguard_proxy_protocol::LoggedRequest;
use agentguard_pve::id::Vmid;
use agentguard_sys::clock;

use super::output::{OutputFormat, Passed, Stdout, local_time, serialized_name};
use super::values;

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
    let age = values::seconds(text.trim_end_matches(" ago")).map(i64::from);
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
        ..
    } = request;
    let outcome =
        refused
            .as_ref()
            .map_or(format!("sent {sent} B, received {received} B"), |reason| {
                format!(
                    "{}: {reason}",
                    if request.is_denied() {
                        "refused"
                    } else {
                        "failed"
                    }
                )
            });
    format!("{method} {host}{path}  {status}  {outcome}")
}

fn format_event(vmid: Vmid, event: &Event) -> String {
    let parts = [
        event.destination.map(|to| to.to_string()),
        event.inbound.map(|entry| entry.to_string()),
        event.request.as_ref().map(format_request),
        event.name.clone(),
        event.count.map(|count| format!("x{count}")),
        event.text.clone(),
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
    /// Filters the events by container and time, and withdraws `allow` suggestions that would
    /// expose a protected address.
    ///
    /// A log outlives its container. If the container no longer exists, the last one with this VMID
    /// is selected.
    fn select(&self, mut events: Vec<Event>) -> Vec<Event> {
        if events.is_empty() {
            return events;
        }
        let owner = match gather::container(self.vmid) {
            Ok(container) => Some(journal::owner(&Identity::of(
                &container,
                &policy_store::policy(),
            ))),
            Err(_) => journal::last_owner(self.vmid),
        };
        events.retain(|event| owner.is_none_or(|owner| owner.owns(event)) != self.earlier);
        events.retain(|event| self.since.is_none_or(|since| event.time >= since));
        let suggests_an_address =
            |event: &Event| event.destination.is_some() && event.allow.is_some();
        if !events.iter().any(suggests_an_address) {
            return events;
        }
        // If the admins' addresses cannot be determined, any address could be one of them, so
        // suggest none.
        let protected = gather::node().and_then(|node| admins::protected(&node));
        let reconsider = |event: Event| match &protected {
            Ok(protected) => denials::withdraw_unsafe_suggestion(event, protected),
            Err(_) => Event {
                allow: None,
                ..event
            },
        };
        events.into_iter().map(reconsider).collect()
    }

    /// Reads the selected events. If the log is empty, fails unless the VMID is a guarded container
    /// on this node.
    pub fn read(&self, reader: &mut LogReader) -> Result<Vec<Event>> {
        let events = reader.read();
        if events.is_empty() {
            gather::guarded_container(self.vmid)?;
        }
        Ok(self.select(events))
    }
}

pub fn run(history: &LogArgs, follow: bool, out: OutputFormat) -> Result<Passed> {
    let vmid = history.vmid;
    // Ignore errors: the existing log can be shown even if the pending entries cannot be written.
    let _ = flush(vmid);
    let mut reader = LogReader::new(vmid, &LogStream::ALL);
    let mut events = history.read(&mut reader)?;
    if !follow {
        out.show(
            json!({ "vmid": vmid, "events": events }),
            events.iter().map(|event| format_event(vmid, event)),
        )?;
        return Ok(Passed(true));
    }
    let mut nftables = Nftables::open()?;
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
        std::thread::sleep(Duration::from_millis(500));
        if !service::is_running() {
            let _ = log_new_denials(&mut nftables, vmid, DnsDenials::default(), false);
        }
        events = history.select(reader.read());
    }
}
