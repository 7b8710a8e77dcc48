//! Checks whether the HA manager can currently stop and start a container.

use agentguard_pve::ha::{HaResource, service_id};
use agentguard_pve::id::Vmid;

use crate::command;
use crate::model::finding::{Finding, Id};
use crate::model::fix::Fix;

/// The age in seconds after which the HA manager is considered down. It writes its status every 10
/// seconds.
const MANAGER_TIMEOUT: i64 = 60;

/// Returns the commands that recover a container from the HA state `error`. The manager needs one
/// 10 s round to see the first request, and rejects the second until then.
pub fn recovery_command(vmid: Vmid) -> Fix {
    let disable = command!["ha-manager", "set", service_id(vmid), "--state", "disabled"];
    Fix::run_all(
        "",
        [
            disable,
            command!["sleep", 20],
            command!["pct", "start", vmid],
        ],
    )
}

/// Returns a warning if the container is in the HA state `error`.
pub fn failed(vmid: Vmid, resource: &HaResource) -> Option<Finding> {
    resource.has_failed().then(|| {
        Finding::warn(
            Id::HaError,
            "HA has given up on the container, and keeps it in the state `error`",
        )
        .because(format!(
            "a start or a stop failed; `agentguard check {vmid}` shows whether a start would be refused"
        ))
        .fix(recovery_command(vmid))
    })
}

/// Returns whether HA would restart the container if it stopped, in which case it must be stopped
/// through HA.
pub fn keeps_running(resource: &HaResource) -> bool {
    resource.should_run && !resource.has_failed()
}

/// Refuses a rollback while HA is changing the container's state, or while the HA manager is down.
pub fn rollback_blocker(
    resource: &HaResource,
    node: &str,
    runs: bool,
    now: i64,
) -> Option<Finding> {
    let is_idle = matches!(resource.state(), "stopped" | "queued") && !resource.should_run && !runs;
    if is_idle || resource.has_failed() {
        return None;
    }
    if now.saturating_sub(resource.manager_timestamp) > MANAGER_TIMEOUT {
        let finding = Finding::refuse(
            Id::HaBusy,
            "the container is managed by HA, but the HA manager is not running",
        );
        let start = command!["systemctl", "start", "pve-ha-crm", "pve-ha-lrm"];
        let status = Fix::run("then see", command!["ha-manager", "status"]);
        return Some(finding.fix(Fix::from(start).and(status)));
    }
    if resource.should_run && resource.runs_on() == Some(node) && runs {
        return None;
    }
    let goal = if resource.should_run {
        "starting or moving"
    } else {
        "stopping or moving"
    };
    let finding = Finding::refuse(
        Id::HaBusy,
        format!("HA is {goal} the container (state `{}`)", resource.state()),
    );
    Some(finding.fix(Fix::run(
        "try again when HA has finished; to see its progress",
        command!["ha-manager", "status"],
    )))
}

#[cfg(test)]
mod tests {
    use agentguard_pve::ha::HaServiceStatus;

    use super::*;

    fn is_refused(should_run: bool, state: &str, runs: bool, age: i64) -> bool {
        let service = HaServiceStatus {
            state: state.into(),
            node: "pve1".into(),
            running: runs.into(),
        };
        rollback_blocker(
            &HaResource {
                should_run,
                service: Some(service),
                manager_timestamp: 0,
            },
            "pve1",
            runs,
            age,
        )
        .is_some()
    }

    #[test]
    fn a_rollback_waits_until_ha_is_idle() {
        assert!(!is_refused(true, "started", true, 10));
        assert!(!is_refused(false, "stopped", false, 10));
        assert!(is_refused(true, "started", false, 10));
        assert!(is_refused(true, "stopped", false, 10));
        assert!(is_refused(false, "started", true, 10));
        for state in ["migrate", "relocate", "request_stop", "freeze", "fence"] {
            assert!(is_refused(true, state, true, 10), "{state}");
        }
    }

    #[test]
    fn a_silent_manager_matters_only_if_it_has_something_to_do() {
        assert!(is_refused(true, "started", true, 600));
        assert!(!is_refused(false, "stopped", false, 600));
        assert!(!is_refused(true, "error", false, 600));
    }
}
