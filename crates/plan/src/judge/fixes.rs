//! Builds the commands that findings suggest as fixes. Each can be pasted unchanged, and they can
//! be run in any order.

use agentguard_pve::container::{ConfigEntry, ConfigSection};
use agentguard_pve::id::Vmid;
use agentguard_pve::property::{Volume, boolean, properties};

use super::facts::Node;
use crate::command;
use crate::model::facts::config_file;
use crate::model::fix::{CommandLine, Fix};
use crate::model::text::shell_quote;

/// Returns the command that changes a container's policy.
pub fn set<T: ToString>(vmid: Vmid, options: impl IntoIterator<Item = T>) -> CommandLine {
    command!["agentguard", "set", vmid].args(options)
}

/// Returns the command that sets one key of a container's config.
pub fn set_config(vmid: Vmid, key: &str, value: impl ToString) -> CommandLine {
    command!["pct", "set", vmid, format!("--{key}"), value]
}

/// Returns the command that deletes one key of a container's config.
pub fn delete_config(vmid: Vmid, key: &str) -> CommandLine {
    command!["pct", "set", vmid, "--delete", key]
}

/// Returns the command that moves a volume to another storage, and deletes the original.
pub fn move_volume(vmid: Vmid, key: &str, storage: &str) -> CommandLine {
    command!["pct", "move-volume", vmid, key, storage, "--delete", 1]
}

/// Returns a `pct set` command that removes the named properties from an entry, or deletes the
/// entry if no property is left.
pub fn without_properties(vmid: Vmid, entry: &ConfigEntry, names: &[&str]) -> CommandLine {
    let key = &entry.key;
    let is_kept = |part: &&str| {
        !part
            .split_once('=')
            .is_some_and(|(name, _)| names.contains(&name))
    };
    let kept: Vec<_> = entry
        .value
        .split(',')
        .filter(|part| !part.is_empty())
        .filter(is_kept)
        .collect();
    if kept.is_empty() {
        return delete_config(vmid, key);
    }
    set_config(vmid, key, kept.join(","))
}

/// Escapes `text` for use as a literal `sed` pattern.
fn literal(text: &str) -> String {
    let mut pattern = String::new();
    for c in text.chars() {
        if r"\/.*[^$".contains(c) {
            pattern.push('\\');
        }
        pattern.push(c);
    }
    pattern
}

/// Returns the `sed` script that deletes a config line. It matches the line by its text, because
/// line numbers change with each deletion.
fn deletion(entry: &ConfigEntry, snapshot: Option<&str>) -> String {
    let place = match snapshot {
        Some(name) => format!(r"/^\[{name}]/,/^\[/"),
        None => r"/^\[[^:]*]/,$!".into(),
    };
    // Delete the whole id map, because a partial one would prevent the container from starting.
    let value = if entry.key == "lxc.idmap" {
        ".*".into()
    } else {
        literal(&entry.value)
    };
    format!(
        r"{place}{{/^{}\s*[:=]\s*{value}\s*$/d}}",
        literal(&entry.key)
    )
}

/// Returns a command that deletes a line from the container's config, or from the named snapshot.
/// `pct` cannot do that.
pub fn delete_line(vmid: Vmid, entry: &ConfigEntry, snapshot: Option<&str>) -> CommandLine {
    command!["sed", "-i", deletion(entry, snapshot), config_file(vmid)]
}

/// Returns a command that moves a line from a snapshot's config to the container's.
pub fn move_line(vmid: Vmid, entry: &ConfigEntry, snapshot: &str) -> CommandLine {
    let insertion = format!("1i {}", entry.text().replace('\\', r"\\"));
    let deletion = deletion(entry, Some(snapshot));
    command![
        "sed",
        "-i",
        "-e",
        insertion,
        "-e",
        deletion,
        config_file(vmid)
    ]
}

/// Returns a command that deletes a rule from a firewall file, regardless of the rule's comment.
pub fn delete_rule(file: &str, rule: &str) -> CommandLine {
    let deletion = format!(r"/^\s*{}\s*\(#.*\)\?$/d", literal(rule.trim()));
    command!["sed", "-i", deletion, file]
}

/// Returns the commands that back up the container and restore it unprivileged. Each step runs only
/// if the previous one succeeded. The result is advice, because the shell must find the backup's
/// name.
pub fn make_unprivileged(vmid: Vmid, section: &ConfigSection, node: &Node) -> Fix {
    let mut steps = Vec::new();
    // The restore deletes every volume, including those that the backup leaves out.
    for entry in section.numbered("mp") {
        let backup = properties(&entry.value, Some("volume"))
            .ok()
            .and_then(|all| all.get("backup").copied());
        let is_managed = matches!(Volume::parse(&entry.value), Ok(Volume::Managed { .. }));
        if is_managed && backup.and_then(boolean) != Some(true) {
            let others = entry
                .value
                .split(',')
                .filter(|part| !part.starts_with("backup="));
            let parts: Vec<_> = others.chain(["backup=1"]).collect();
            steps.push(set_config(vmid, &entry.key, parts.join(",")).to_string());
        }
    }
    let (destination, newest) = match node.storages.usable(&node.name, "backup").next() {
        Some(storage) => {
            let id = shell_quote(&storage.id);
            let list = format!("pvesm list {id} --vmid {vmid} --content backup");
            (
                format!("--storage {id}"),
                format!(r"{list} | grep -Eo '^\S*(-lxc-|/ct/)\S*' | sort | tail -n1"),
            )
        }
        None => (
            "--dumpdir /var/tmp".into(),
            format!("ls /var/tmp/vzdump-lxc-{vmid}-*.tar* | tail -n1"),
        ),
    };
    steps.push(format!(
        "vzdump {vmid} --mode stop --remove 0 {destination}"
    ));
    let mut restore = format!("pct restore {vmid} \"$({newest})\" --unprivileged 1 --force 1");
    if let Some(Ok(Volume::Managed { storage })) = section.get("rootfs").map(Volume::parse) {
        restore += &format!(" --storage {}", shell_quote(storage));
    }
    steps.push(restore);
    Fix::advice("the flag cannot be changed in place; restoring a backup sets it, and deletes the snapshots").and(format!("with the container stopped: {}", steps.join(" && ")))
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use agentguard_pve::container::Config;
    use agentguard_pve::storage::Storages;

    use super::*;
    use crate::testing::facts::node;
    use crate::testing::samples::vmid;

    /// Returns the config that results from running the command on `config`.
    fn after(command: &CommandLine, config: &str) -> String {
        let filter = command
            .to_string()
            .replace("sed -i", "sed")
            .replace(&config_file(vmid()), "");
        let script = format!("printf %s \"$0\" | {filter}");
        let output = Command::new("bash")
            .args(["-c", &script, config])
            .output()
            .unwrap();
        String::from_utf8(output.stdout).unwrap()
    }

    #[test]
    fn only_the_named_line_is_deleted_whatever_it_contains() {
        for line in [
            "lxc.a: /x/[y]* $z \\1 'q' ^ {}&",
            "lxc.a = \x1b[2J é\r",
            "lxc.cap.drop:",
        ] {
            let similar = "lxc.a: /x\nlxc.cap.drop: net_raw\n";
            let config =
                format!("{line}\n{similar}[pve:pending]\n{line}\n[a1]\n{line}\n[a2]\n{line}\n");
            let entry = &Config::parse(config.as_bytes()).current.raw[0];
            assert_eq!(
                after(&delete_line(vmid(), entry, None), &config),
                format!("{similar}[pve:pending]\n[a1]\n{line}\n[a2]\n{line}\n")
            );
            let moved = after(
                &move_line(vmid(), entry, "a1"),
                &format!("a: 1\n[a1]\n{line}\n[a2]\n{line}\n"),
            );
            assert_eq!(
                moved,
                format!("{}\na: 1\n[a1]\n[a2]\n{line}\n", entry.text())
            );
        }
    }

    #[test]
    fn the_backup_goes_where_this_node_can_write_it_and_holds_every_volume() {
        let config =
            Config::parse(b"rootfs: tank:a\nmp0: tank:b,mp=/b\nmp1: tank:c,mp=/c,backup=1\n");
        let recipe = |storages: &str| {
            let node = Node {
                storages: Storages::parse(storages),
                ..node("")
            };
            make_unprivileged(vmid(), &config.current, &node).to_string()
        };
        let unusable =
            "dir: local\n\tdisable\n\tcontent backup\nnfs: far\n\tcontent backup\n\tnodes pve2\n";
        assert!(recipe(unusable).contains("--dumpdir /var/tmp"));
        let usable = recipe(&format!(
            "{unusable}btrfs: pool\n\tcontent rootdir,backup\n"
        ));
        assert!(usable.contains(
            "--mp0 tank:b,mp=/b,backup=1 && vzdump 101 --mode stop --remove 0 --storage pool"
        ));
    }
}
