//! Parses the requested and current state of a container in Proxmox's HA manager.

use std::collections::BTreeMap;

use serde::Deserialize;

use crate::id::Vmid;
use crate::sections;

/// A container that HA manages.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct HaResource {
    /// False if the requested state is `stopped` or `disabled`.
    pub should_run: bool,
    /// The current status, or `None` until the HA manager has seen the resource.
    pub service: Option<HaServiceStatus>,
    /// The Unix time at which the HA manager last wrote its status.
    pub manager_timestamp: i64,
}

/// A resource's entry in the HA manager's status.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default)]
pub struct HaServiceStatus {
    /// `started`, `stopped`, `error`, or a transitional state.
    pub state: String,
    pub node: String,
    /// 1 once the node has reported that the start succeeded.
    pub running: u8,
}

impl HaResource {
    pub fn state(&self) -> &str {
        self.service
            .as_ref()
            .map_or("queued", |service| &service.state)
    }

    /// Returns whether the resource is in the `error` state, in which HA ignores it until it is
    /// disabled.
    pub fn has_failed(&self) -> bool {
        self.state() == "error"
    }

    /// Returns the node on which HA has started the container.
    pub fn runs_on(&self) -> Option<&str> {
        let service = self.service.as_ref()?;
        (service.state == "started" && service.running == 1).then_some(&service.node)
    }
}

pub fn service_id(vmid: Vmid) -> String {
    format!("ct:{vmid}")
}

/// Parses the container's HA resource from `resources.cfg` and `manager_status`. Returns `None` if
/// `pct` would start and stop the container without HA.
pub fn resource(
    vmid: Vmid,
    resources: &str,
    status: &str,
) -> serde_json::Result<Option<HaResource>> {
    #[derive(Default, Deserialize)]
    #[serde(default)]
    struct Status {
        timestamp: i64,
        service_status: BTreeMap<String, HaServiceStatus>,
        disarm: Option<Disarm>,
    }
    #[derive(Deserialize)]
    struct Disarm {
        mode: String,
    }
    let is_this_container = |section: &sections::TypedSection| {
        section.kind.eq_ignore_ascii_case("ct") && section.id == vmid.to_string()
    };
    let Some(section) = sections::parse(resources)
        .into_iter()
        .find(is_this_container)
    else {
        return Ok(None);
    };
    let requested = section
        .options
        .get("state")
        .map_or("started", String::as_str);
    let mut status: Status = if status.trim().is_empty() {
        Status::default()
    } else {
        serde_json::from_str(status)?
    };
    if requested == "ignored" || status.disarm.is_some_and(|disarm| disarm.mode == "ignore") {
        return Ok(None);
    }
    Ok(Some(HaResource {
        should_run: matches!(requested, "started" | "enabled"),
        service: status.service_status.remove(&service_id(vmid)),
        manager_timestamp: status.timestamp,
    }))
}

#[cfg(test)]
mod tests {

    fn vmid() -> Vmid {
        "101".parse().unwrap()
    }

    use super::*;

    #[test]
    fn only_what_pct_leaves_to_ha_is_managed() {
        let should_run =
            |resources, status| Some(resource(vmid(), resources, status).unwrap()?.should_run);
        assert_eq!(should_run("ct: 101\n", ""), Some(true));
        assert_eq!(should_run("ct: 101\n\tstate disabled\n", "{}"), Some(false));
        assert_eq!(should_run("ct: 101\n\tstate ignored\n", ""), None);
        assert_eq!(
            should_run(
                "ct: 101\n",
                r#"{"disarm":{"mode":"ignore","state":"disarmed"}}"#
            ),
            None
        );
        assert_eq!(should_run("ct: 1010\nvm: 101\n", "damaged"), None);
    }
}
