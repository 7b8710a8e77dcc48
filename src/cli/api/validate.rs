//! Validates the plugin's parameters with the command line's own parsers, so that an error can be
//! shown at its field before a task starts.

use std::collections::BTreeMap;
use std::error::Error;

use clap::Parser;
use clap::error::ErrorKind;

use agentguard_guard::node::proxmox::policy_store;
use agentguard_plan::model::credentials::{self, NOT_SHOWN};
use agentguard_plan::model::text::{join, sanitize};
use agentguard_plan::policy::{DomainEntry, arguments};

use crate::cli::args::{Cli, Command};
use crate::cli::credentials::redact_arguments;

fn check_profile(name: &str) -> Result<(), String> {
    let policy = policy_store::policy();
    let offered: Vec<_> = policy
        .unprivileged_profiles()
        .map(ToString::to_string)
        .collect();
    if offered.iter().any(|offered| offered == name) {
        return Ok(());
    }
    Err(format!(
        "choose one of {}; a profile with secrets, waivers or a chained script can only be assigned on the node",
        join(offered)
    ))
}

/// Fails if a comma-separated list names a preset that the policy does not have.
fn check_presets(list: &str) -> Result<(), String> {
    for entry in list.split(',').filter_map(|text| text.parse().ok()) {
        if matches!(entry, DomainEntry::Preset(_))
            && policy_store::policy().expand(&entry).is_empty()
        {
            return Err(format!(
                "the policy has no preset `{entry}`, or it is empty"
            ));
        }
    }
    Ok(())
}

/// Parses `agentguard COMMAND VMID ARGUMENT...`, and reports only an invalid value.
fn check_arguments(command: &str, arguments: &[&str]) -> Result<(), String> {
    let words = ["agentguard", command, "100"];
    match Cli::try_parse_from(words.iter().chain(arguments)) {
        Ok(Cli {
            command: Command::Set(args),
            ..
        }) => args.check_keys().map_err(|error| format!("{error:#}")),
        Ok(_) => Ok(()),
        Err(error) => match (error.kind(), error.source()) {
            (ErrorKind::ValueValidation, Some(cause)) => Err(cause.to_string()),
            // The other parameters are checked separately.
            (ErrorKind::MissingRequiredArgument, _) => Ok(()),
            _ => {
                let text = error.to_string();
                let paragraph = text.trim_start_matches("error: ").split("\n\n").next();
                let words: Vec<_> = paragraph.unwrap_or_default().split_whitespace().collect();
                Err(words.join(" "))
            }
        },
    }
}

fn check(route: &str, name: &str, value: &str) -> Result<(), String> {
    if credentials::has_key(value) {
        return Err(NOT_SHOWN.into());
    }
    if route != "revoke" && matches!(name, "target" | "domains") {
        check_presets(value)?;
    }
    let option = format!("--{name}={value}");
    match (route, name) {
        (_, "profile") => check_profile(value),
        ("entry", "target") => arguments::target(value).map(drop),
        ("entry", _) => arguments::inbound(value).map(drop),
        ("policy", _) => check_arguments("set", &[&option]),
        (_, "target") => check_arguments(route, &["--", value]),
        _ => check_arguments(route, &[&option]),
    }
}

/// Returns the error for each invalid `NAME=VALUE`, by name.
pub fn errors(route: &str, parameters: &[String]) -> BTreeMap<String, String> {
    let pairs = parameters.iter().filter_map(|pair| pair.split_once('='));
    let error = |(name, value): (&str, &str)| {
        let message = check(route, name, value).err()?;
        Some((name.into(), sanitize(&redact_arguments(&message))))
    };
    pairs.filter_map(error).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_parameter_gets_its_own_error() {
        let pairs = [
            "egress=open",
            "domains=example.org",
            "allow=10.0.0.1/24",
            "inbound=",
        ];
        let errors = errors("policy", &pairs.map(String::from));
        assert_eq!(errors.keys().collect::<Vec<_>>(), ["allow", "egress"]);
        assert!(errors["egress"].contains("strict"), "{errors:?}");
    }

    #[test]
    fn a_value_is_never_an_option() {
        assert_eq!(check("allow", "target", "example.org,10.0.0.1:80"), Ok(()));
        assert_eq!(check("allow", "inbound", "3000"), Ok(()));
        for value in ["--help", "--inbound=22", "-y", "", "a b"] {
            assert!(check("allow", "target", value).is_err(), "{value}");
            assert!(
                check("revoke", "inbound", &format!("x{value}")).is_err(),
                "{value}"
            );
        }
    }
}
