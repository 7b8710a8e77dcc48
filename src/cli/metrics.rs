//! `agentguard status --prometheus`: metrics in the Prometheus text format, for node_exporter's
//! textfile collector.

use agentguard_admin::status::{ContainerState, RulesStatus, Status};
use agentguard_plan::model::text::sanitize;
use agentguard_plan::render::nft::Dropped;

use super::output::serialized_name;

/// Escapes a label value.
fn escape_label(text: &str) -> String {
    sanitize(text).replace('\\', r"\\").replace('"', "\\\"")
}

/// Formats a metric family: its `HELP` and `TYPE` lines, followed by its samples.
fn family(name: &str, help: &str, samples: impl IntoIterator<Item = (String, i64)>) -> Vec<String> {
    let kind = if name.ends_with("_total") {
        "counter"
    } else {
        "gauge"
    };
    let header = [
        format!("# HELP agentguard_{name} {help}"),
        format!("# TYPE agentguard_{name} {kind}"),
    ];
    header
        .into_iter()
        .chain(
            samples
                .into_iter()
                .map(|(labels, value)| format!("agentguard_{name}{labels} {value}")),
        )
        .collect()
}

/// Formats all metrics. Only this node's containers are included, because each node reports its
/// own.
pub fn lines(all: &[Status], service_is_up: bool) -> Vec<String> {
    let local = || {
        all.iter()
            .filter(|status| status.state != ContainerState::Unknown)
    };
    let each = |value: fn(&Status) -> Option<i64>| {
        local().filter_map(move |status| {
            Some((format!("{{vmid=\"{}\"}}", status.vmid), value(status)?))
        })
    };
    let info = local().map(|s| {
        (
            format!(
                "{{vmid=\"{}\",name=\"{}\",egress=\"{}\"}}",
                s.vmid,
                escape_label(&s.name),
                s.egress
            ),
            1,
        )
    });
    let mut blocked = Vec::new();
    for status in local() {
        let Some(drops) = &status.blocked else {
            continue;
        };
        for reason in Dropped::ALL
            .into_iter()
            .filter(|reason| *reason != Dropped::Proof)
        {
            let labels = format!(
                "{{vmid=\"{}\",reason=\"{}\"}}",
                status.vmid,
                serialized_name(reason)
            );
            let packets = drops.get(&reason).copied().unwrap_or(0);
            blocked.push((labels, i64::try_from(packets).unwrap_or(i64::MAX)));
        }
    }
    [
        family(
            "service_up",
            "Whether agentguard watch is running.",
            [(String::new(), service_is_up.into())],
        ),
        family("container_info", "A guarded container on this node.", info),
        family(
            "container_running",
            "Whether the container is running.",
            each(|s| Some((s.state == ContainerState::Running).into())),
        ),
        family(
            "container_unconfined",
            "Whether the container runs without its kernel rules.",
            each(|s| Some((s.kernel == RulesStatus::Unconfined).into())),
        ),
        family(
            "container_outdated",
            "Whether the container's rules are older than its policy.",
            each(|s| Some((s.kernel == RulesStatus::Outdated).into())),
        ),
        family(
            "container_quarantined",
            "Whether the container is quarantined.",
            each(|s| Some(s.quarantined.into())),
        ),
        family(
            "blocked_packets_total",
            "Packets dropped since the container started.",
            blocked,
        ),
        family(
            "proxy_up",
            "Whether the container's proxy is running, if it needs one.",
            each(|s| {
                (s.proxy.is_some() || s.proxy_down.is_some()).then(|| s.proxy_down.is_none().into())
            }),
        ),
        family(
            "proxy_requests_total",
            "Requests to hosts that have a secret.",
            each(|s| s.proxy?.requests.try_into().ok()),
        ),
        family(
            "proxy_refused_total",
            "Connections and requests that the proxy did not forward.",
            each(|s| s.proxy?.refused.try_into().ok()),
        ),
        family(
            "proxy_sent_bytes_total",
            "Bytes sent over the proxy's closed connections.",
            each(|s| s.proxy?.sent.try_into().ok()),
        ),
        family(
            "proxy_received_bytes_total",
            "Bytes received over the proxy's closed connections.",
            each(|s| s.proxy?.received.try_into().ok()),
        ),
        family(
            "last_snapshot_timestamp_seconds",
            "When agentguard last took a snapshot of the container.",
            each(|s| s.last_snapshot_time),
        ),
        family(
            "snapshot_bytes",
            "Space used only by the container's snapshots, if the storage reports it.",
            each(|s| s.snapshot_bytes?.try_into().ok()),
        ),
        family(
            "last_refusal_timestamp_seconds",
            "When a start of the container was last refused.",
            each(|s| Some(s.last_refusal.as_ref()?.time)),
        ),
    ]
    .concat()
}
