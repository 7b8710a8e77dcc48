//! Keeps an API key that was pasted onto the command line out of all messages, logs and files.
//!
//! An argument in a known provider's key format is rejected before any work is done, unless that
//! argument may legitimately contain a key. Text that only looks random may be a valid name, so it
//! is accepted, but is redacted from error messages.

use anyhow::{Error, Result, anyhow};
use clap::error::{ContextKind, ContextValue};
use clap::{ArgMatches, Command};

use agentguard_plan::model::credentials::{self, Confidence, NOT_SHOWN};
use agentguard_plan::policy::Waiver;
use agentguard_sandbox::run::detach::command_line;

/// Arguments that are not checked for keys: paths, the guest's environment variables, and the
/// arguments that `secret set` and `internal api validate` reject themselves.
const UNCHECKED_ARGUMENTS: &[&str] = &[
    "source",
    "destination",
    "copy",
    "out",
    "report",
    "workdir",
    "setup",
    "ssh_key",
    "patch",
    "env",
    "order",
    "stray",
    "parameters",
];

fn refusal(argument: &str) -> Error {
    anyhow!(
        "invalid value for {argument}: {NOT_SHOWN}; nothing was done. Give a key to a container with \
         `agentguard secret set` or with --env NAME. If you typed a key, it is now in your shell's history"
    )
}

/// Returns whether `value`, at `position` among the values of the argument `id`, contains a key
/// that must be rejected.
fn is_misplaced(id: &str, position: usize, value: &str) -> bool {
    match id {
        // Check only the program name, which the guest's shell would echo in a "not found" error.
        // The program's arguments may contain anything.
        "command" => {
            let is_assignment =
                value.contains('=') && credentials::contains(value, Confidence::Certain);
            position == 0
                && !value.starts_with(['/', '.'])
                && (is_assignment || credentials::has_key(value))
        }
        "waive" if Waiver::may_hold_credential(value) => false,
        "path" if value.starts_with('/') => false,
        _ if UNCHECKED_ARGUMENTS.contains(&id) => false,
        _ => credentials::has_key(value),
    }
}

/// Fails if an argument of the command or of its subcommands contains a key.
pub fn refuse_misplaced(command: &Command, matches: &ArgMatches) -> Result<()> {
    for argument in command.get_arguments() {
        let id = argument.get_id().as_str();
        let mut values = matches
            .try_get_raw(id)
            .ok()
            .flatten()
            .into_iter()
            .flatten()
            .enumerate();
        if values.any(|(position, value)| is_misplaced(id, position, &value.to_string_lossy())) {
            return Err(refusal(
                &argument
                    .get_long()
                    .map_or(id.to_uppercase(), |long| format!("--{long}")),
            ));
        }
    }
    let Some((name, matches)) = matches.subcommand() else {
        return Ok(());
    };
    command
        .find_subcommand(name)
        .map_or(Ok(()), |command| refuse_misplaced(command, matches))
}

/// Returns a replacement for clap's error if the invalid value may contain a key, because a value
/// parser may quote any part of the value.
pub fn refuse_invalid_value(error: &clap::Error) -> Option<Error> {
    let ContextValue::String(value) = error.get(ContextKind::InvalidValue)? else {
        return None;
    };
    let argument = error.get(ContextKind::InvalidArg)?;
    credentials::contains(value, Confidence::Possible).then(|| refusal(&argument.to_string()))
}

/// Redacts from `message` all keys that appear on this process's command line, ignoring case.
pub fn redact_arguments(message: &str) -> String {
    let lower = message.to_ascii_lowercase();
    let mut ranges = Vec::new();
    for argument in command_line().into_iter().skip(1) {
        let argument = argument.to_string_lossy();
        for range in credentials::find(&argument, Confidence::Possible) {
            let key = argument[range].to_ascii_lowercase();
            // A very short value, as in `--env KEY=1`, would match unrelated text.
            if key.len() >= 6 {
                ranges.extend(lower.match_indices(&key).map(|(at, _)| at..at + key.len()));
            }
        }
    }
    ranges.sort_by_key(|range| range.start);
    credentials::replace(message, &ranges)
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;
    use crate::cli::Cli;

    fn is_refused(line: &str) -> bool {
        let mut command = Cli::command();
        match command.try_get_matches_from_mut(format!("agentguard {line}").split(' ')) {
            Ok(matches) => refuse_misplaced(&command, &matches).is_err(),
            Err(error) => refuse_invalid_value(&error).map(|_| true).expect(line),
        }
    }

    #[test]
    fn a_valid_name_is_refused_only_in_a_providers_key_format() {
        for (line, name) in [
            ("set profile.@ --keep 1", "ClaudeCodeWithGitHub"),
            ("rollback 101 @", "PreUpgradeToPve9Node2"),
            ("diff 101 @", "beforeK8sUpgradeV1_30"),
            ("secret set github --repo MyOrg/@", "MyWebApp2024Api"),
            ("exec 101 -- bin/@", "runE2eTestsOnK8s"),
            ("allow 101 @", "sk-admin-portal.example.com"),
        ] {
            assert!(!is_refused(&line.replace('@', name)), "{name}");
            assert!(
                is_refused(&line.replace('@', &format!("sk-ant-{}", "madeup".repeat(4)))),
                "{line}"
            );
        }
    }
}
