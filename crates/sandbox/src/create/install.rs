//! The steps that install agents in a new container, and check that they work.

use anyhow::{Context, Result};

use agentguard_admin::change::steps::Steps;
use agentguard_guestfs::job::AGENT;
use agentguard_plan::model::text::shell_quote;

use super::provisioner::Provisioner;
use crate::agents::Agent;

const INSTALL_PACKAGES: &str = include_str!("scripts/install-packages.sh");
const ADD_USER: &str = include_str!("scripts/add-user.sh");
const INSTALL_AGENT: &str = include_str!("scripts/install-agent.sh");
const CHECK_PACKAGE_MANAGERS: &str = include_str!("scripts/check-package-managers.sh");
const WRITE_FILE: &str =
    r#"umask 022 && mkdir -p "$(dirname "$1")" && cat >"$1" && chmod "$2" "$1""#;
/// Runs as root, because the setup script may have replaced the file with one that root owns.
const APPEND_LINE: &str =
    r#"cd ~agent && mkdir -p "$(dirname "$1")" && printf '\n%s\n' "$2" >>"$1""#;

/// This directory precedes npm's in `PATH`, so a launcher survives an update of its agent.
const LAUNCHER_DIRECTORY: &str = "/usr/local/sbin";

/// Returns a script that runs `code`, and then the program that npm installed.
fn launcher(command: &str, code: &str) -> String {
    let command = shell_quote(command);
    format!(
        "#!/bin/sh\n# Written by agentguard.\n{code}\n\
         for program in /usr/local/bin/{command} /usr/bin/{command}; do\n    \
         [ ! -x \"$program\" ] || exec \"$program\" \"$@\"\n\
         done\n\
         echo {command} is not installed >&2\n\
         exit 127\n"
    )
}

fn write_file(guest: &mut Provisioner, path: &str, content: &str) -> Result<()> {
    // Commands start in their user's home directory.
    let (user, target) = match path.strip_prefix("~/") {
        Some(relative) => (AGENT, format!("./{relative}")),
        None => ("root", path.into()),
    };
    let mode = if content.starts_with("#!") {
        "755"
    } else {
        "644"
    };
    guest
        .run_as(
            user,
            &["sh", "-c", WRITE_FILE, "sh", &target, mode],
            content,
        )
        .with_context(|| format!("cannot write {path}"))
}

/// Installs and configures the agents, without running any of them.
pub fn install_agents(
    steps: &mut Steps,
    guest: &mut Provisioner,
    agents: &[Agent],
    hostname: &str,
) -> Result<()> {
    let Some(most_demanding) = agents.iter().max_by_key(|agent| agent.node) else {
        return Ok(());
    };
    guest.step(steps, "install git, Node.js and Python", |guest| {
        let version = most_demanding.node.to_string();
        guest.run_script("root", INSTALL_PACKAGES, &[&version, &most_demanding.title])
    })?;
    guest.step(steps, format!("add the user {AGENT}"), |guest| {
        guest.run_script("root", ADD_USER, &[hostname])
    })?;
    for agent in agents {
        let what = format!("install {} ({})", agent.title, agent.package);
        guest.step(steps, what, |guest| {
            guest.run_script("root", INSTALL_AGENT, &[&agent.package])?;
            // An empty file lets the setup script append instructions that the user owns.
            if let Some(path) = &agent.instructions {
                write_file(guest, &format!("~/{path}"), "")?;
            }
            if let Some(code) = &agent.launcher {
                let path = format!("{LAUNCHER_DIRECTORY}/{}", agent.command);
                write_file(guest, &path, &launcher(&agent.command, code))?;
            }
            let mut files = agent.files.iter();
            files.try_for_each(|(path, content)| write_file(guest, path, content))
        })?;
    }
    Ok(())
}

/// Adds a reference to the briefing to each agent's instructions, after any that the setup script
/// wrote.
pub fn refer_to_briefing(guest: &mut Provisioner, agents: &[Agent]) -> Result<()> {
    for agent in agents {
        if let (Some(path), Some(line)) = (&agent.instructions, &agent.briefing) {
            guest.run_script("root", APPEND_LINE, &[&format!("./{path}"), line])?;
        }
    }
    Ok(())
}

/// Fails unless apt, npm and pip work. Does nothing in a container without agents, whose package
/// managers are unknown.
pub fn check_package_managers(
    steps: &mut Steps,
    guest: &mut Provisioner,
    agents: &[Agent],
    what: &str,
) -> Result<()> {
    let Some(agent) = agents.first() else {
        return Ok(());
    };
    guest.step(steps, what, |guest| {
        guest.run_script("root", CHECK_PACKAGE_MANAGERS, &[&agent.package])
    })
}

/// Fails unless each agent starts. npm succeeds even if it could not download a native program.
pub fn check_agents(steps: &mut Steps, guest: &mut Provisioner, agents: &[Agent]) -> Result<()> {
    agents.iter().try_for_each(|agent| {
        guest.step(steps, format!("start {}", agent.title), |guest| {
            guest.run_as(AGENT, &[&agent.command, "--version"], "")
        })
    })
}
