//! The effects of `pct` on the node in memory.

use anyhow::{Context, Result, ensure};

use agentguard_pve::container::ConfigSection;
use agentguard_pve::id::Vmid;

use super::FakeNode;
use crate::platform::Pct;

fn apply_options(section: &mut ConfigSection, options: &[&str]) {
    for option in options {
        match option.strip_prefix("--").unwrap().split_once('=').unwrap() {
            ("delete", "description") => section.notes.clear(),
            ("delete", keys) => keys.split(',').for_each(|key| section.set(key, None)),
            ("description", notes) => section.notes = notes.into(),
            (key, value) => section.set(key, Some(value)),
        }
    }
}

impl Pct for FakeNode {
    fn pct(&self, command: &str, vmid: Vmid, arguments: &[&str]) -> Result<String> {
        assert!(
            !self.state().locked.contains(&vmid),
            "calling pct under the container's lock can deadlock"
        );
        // Descriptions span several lines, so tests check them in the config instead.
        let shown = arguments.iter().map(|argument| {
            if argument.starts_with("--description=") {
                " --description".into()
            } else {
                format!(" {argument}")
            }
        });
        self.call(format!("pct {command} {vmid}{}", shown.collect::<String>()))?;

        let state = &mut *self.state();
        let config = state.configs.get_mut(&vmid).context("no such container")?;
        ensure!(
            command == "unlock" || config.current.get("lock").is_none(),
            "the container is locked"
        );
        match (command, arguments) {
            ("set", options) => apply_options(&mut config.current, options),
            ("unlock", []) => config.current.set("lock", None),
            ("template", []) => config.current.set("template", Some("1")),
            ("start", []) => ensure!(state.running.insert(vmid), "already running"),
            ("snapshot", [name, options @ ..]) => {
                ensure!(!config.snapshots.contains_key(*name), "the name is in use");
                let mut snapshot = config.current.clone();
                apply_options(&mut snapshot, options);
                config.snapshots.insert((*name).into(), snapshot);
            }
            ("delsnapshot", [name, _]) => {
                config.snapshots.remove(*name).context("no such snapshot")?;
            }
            ("rollback", [name]) => {
                let snapshot = config.snapshots.get(*name).context("no such snapshot")?;
                config.current.keys = snapshot.keys.clone();
                state.running.remove(&vmid);
            }
            ("destroy", _) => {
                state.configs.remove(&vmid);
                state.firewalls.remove(&vmid);
                state.running.remove(&vmid);
            }
            _ => panic!("the fake node does not support `pct {command}`"),
        }
        Ok(String::new())
    }
}
