//! Checks that an API key pasted anywhere into the policy file does not appear in a finding or an
//! effective policy. The exception is a key without a provider's prefix that is also a valid name
//! in that position.

use crate::judge::assess::Assessment;
use crate::judge::facts::{Container, Node};
use crate::model::text::sanitize_for_log;
use crate::policy::Policy;
use crate::testing::facts::{GUARDED, OWN_MARK, container, node};
use crate::testing::keys::made_up_keys;

/// Returns all text that is derived from the policy and may be displayed or logged.
fn output(policy: &str) -> String {
    output_for(&node(policy), &container(GUARDED, OWN_MARK))
}

fn output_for(node: &Node, container: &Container) -> String {
    let assessment = Assessment::of_network(node, container, &container.config.current);
    let profiles: Vec<_> = node.policy.profile_names().collect();
    format!(
        "{:?} {:?} {profiles:?}",
        assessment.findings, assessment.identity.policy
    )
    .to_lowercase()
}

#[test]
fn no_part_of_a_key_is_echoed() {
    let mut lines = [
        "@",
        "X=@",
        "export X=@",
        "X=\"@\"",
        "X: @",
        "@ = 1",
        "'@' = 1",
        "'@' = 1\n'@' = 2",
        "[@]",
        "['@']",
        "[container.'@']",
        "[profile.'@']",
        "[profile.'@']\nalow = 1",
        "[presets]\n'@' = []",
        "[presets]\na = ['@']",
        "[presets]\n'@' = ['a.example']\n[defaults]\ndomains = ['%nonesuch']",
        "domains = ['claude', '@']",
        "domains = ['@.']",
        "domains = ['%@']",
        "domains = ['@:443']",
        "domains = [\n@,\n]",
        "keep = x # @",
        "keep = 0 # @",
        "egress = 'none' @",
        "waive = ['token: @ ']x",
    ]
    .map(String::from)
    .to_vec();
    let keys = "id hostname profile egress blocked domains allow deny public gateway dns inbound waive secrets \
                snapshots snapshot_interval keep chain admins lockout api_key";
    for key in keys.split(' ') {
        lines.extend(
            ["'@'", "['@']", "@", "[@]", "\"@", "{ a = '@' }"]
                .map(|value| format!("{key} = {value}")),
        );
    }
    let (mut node, container) = (node(""), container(GUARDED, OWN_MARK));
    for key in made_up_keys() {
        let secret = if key.contains("://") {
            "hunter2hunter2".into()
        } else {
            key.to_lowercase()
        };
        let has_prefix = ["sk-", "AIza", "AKIA", "ghp_", "github_", "glpat-"]
            .iter()
            .any(|prefix| key.starts_with(prefix));
        for (header, line) in lines
            .iter()
            .flat_map(|line| [("", line), ("[container.101]\n", line)])
        {
            let policy = header.to_owned() + &line.replace('@', &key).replace('%', "@");
            node.policy = Policy::parse(policy.as_bytes());
            let takes_name = ["hostname", "domains", "[profile", "[presets", "secrets"]
                .iter()
                .any(|prefix| line.starts_with(prefix));
            if !has_prefix && takes_name && node.policy.errors(container.vmid).is_empty() {
                continue;
            }
            let output = output_for(&node, &container);
            let part = (0..=secret.len() - 8)
                .map(|at| &secret[at..at + 8])
                .find(|part| output.contains(part));
            assert_eq!(part, None, "{policy}\n{output}");
        }
    }
}

#[test]
fn a_short_password_in_an_unrecognised_line_is_not_echoed() {
    for line in [
        "hunter2",
        "PW=hunter2",
        "export PW=hunter2",
        "pw = 'hunter2'",
        "pw: hunter2",
        "secrets = [hunter2]",
    ] {
        let output = output(&format!("[container.101]\n{line}\n"));
        assert!(
            output.contains("line: some(2)") && !output.contains("hunter2"),
            "{output}"
        );
    }
}

#[test]
fn an_ordinary_mistake_is_still_quoted() {
    for (line, quoted) in [
        ("alow = []", "`alow`"),
        ("allow = ['192.168.1.300']", "192.168.1.300"),
        ("egress = alowlist", "`alowlist`"),
        ("id = '101-5f0c9a7e31b'", "101-5f0c9a7e31b`"),
        (
            "chain = '/var/lib/vz/snippets/my-hook-2026.sh'",
            "my-hook-2026.sh",
        ),
    ] {
        assert!(
            output(&format!("[container.101]\n{line}\n")).contains(quoted),
            "{line}"
        );
    }
}

#[test]
fn a_valid_name_is_not_taken_for_a_key() {
    for name in [
        "ClaudeCodeWithGitHub",
        "PreUpgradeToPve9Node2",
        "beforeK8sUpgradeV1_30",
        "npm_installDependencies",
        "sk-admin-portal-production-server",
    ] {
        let domain = "sk-admin-portal.example.com";
        let text = format!(
            "[presets]\n{name} = ['{domain}']\n[profile.{name}]\ndomains = ['@{name}']\n\
             [container.101]\nprofile = '{name}'\nchain = 'local:snippets/{name}'"
        );
        assert_eq!(
            Policy::parse(text.as_bytes()).errors("101".parse().unwrap()),
            [],
            "{name}"
        );
        let event = format!("rolled back to {name}; allowed {domain}");
        assert_eq!(sanitize_for_log(&event), event);
    }
}
