//! Checks that secrets stored by version 0.2.0 load without loss, and get the current restrictions.
//! The files are in `tests/fixtures/0.2.0`.

use serde_json::Value;

use agentguard_plan::model::secret::{Secret, SecretName};
use agentguard_plan::policy::secrets::SecretOptions;
use agentguard_proxy_protocol::{HostAccess, SupervisorAnswer, SupervisorMessage};
use agentguard_sys::channel::MAX_MESSAGE;

use crate::node::proxmox::secrets::SecretStore;

const USUAL: &[u8] = include_bytes!("../../../../tests/fixtures/0.2.0/secrets-usual.json");
const WIDENED: &[u8] = include_bytes!("../../../../tests/fixtures/0.2.0/secrets-widened.json");

fn name(text: &str) -> SecretName {
    text.parse().unwrap()
}

fn list(text: &str) -> Vec<String> {
    text.split(',').map(Into::into).collect()
}

fn stored(file: &[u8], secret: &str) -> Secret {
    SecretStore::parse(Some(file))
        .unwrap()
        .without_values()
        .remove(&name(secret))
        .unwrap()
}

fn github(repositories: &str) -> SecretOptions {
    SecretOptions {
        repositories: list(repositories),
        branches: list("agent/*"),
        ..SecretOptions::default()
    }
}

#[test]
fn built_in_secrets_get_the_rules_that_the_same_command_gives_today() {
    let post = || SecretOptions {
        methods: list("POST"),
        ..SecretOptions::default()
    };
    let issues = SecretOptions {
        paths: list("/repos/me/app/issues"),
        methods: list("POST"),
        ..github("me/app,team/*")
    };
    for (file, secret, description) in [
        (USUAL, "anthropic", SecretOptions::default()),
        (USUAL, "openai", SecretOptions::default()),
        (USUAL, "gemini", SecretOptions::default()),
        (USUAL, "github", issues),
        (WIDENED, "anthropic", post()),
        (
            WIDENED,
            "openai",
            SecretOptions {
                paths: list("/v1/files*"),
                ..SecretOptions::default()
            },
        ),
        // The stored `--path` values /graphql and /repos/* are dropped.
        (WIDENED, "github", github("me/app")),
    ] {
        let today = description.secret(&name(secret)).unwrap();
        assert_eq!(stored(file, secret), today, "{secret}");
        let mut store = SecretStore::parse(None).unwrap();
        store.insert(name(secret), today.clone(), "made-up");
        assert_eq!(
            stored(&store.to_file().unwrap().unwrap(), secret),
            today,
            "{secret}"
        );
    }
}

#[test]
fn other_secrets_change_only_where_a_path_removed_their_git_limits() {
    let file: Value = serde_json::from_slice(USUAL).unwrap();
    for secret in ["search", "gitea", "plain"] {
        let routes = serde_json::to_value(stored(USUAL, secret).routes).unwrap();
        assert_eq!(routes, file["secrets"][secret]["routes"]);
    }
    assert_eq!(stored(WIDENED, "lab").routes[0].rules, []);
}

#[test]
fn the_proxy_gets_the_stored_value_with_the_narrowed_rules() {
    let store = SecretStore::parse(Some(USUAL)).unwrap();
    let grants = store.grants(&name("openai"), &"api.openai.com".parse().unwrap(), 443);
    assert_eq!(grants[0].value, "Bearer made-up-openai");
    assert!(
        grants[0]
            .rules
            .iter()
            .all(|rule| rule.methods == ["GET"] || rule.methods == ["POST"])
    );
}

#[test]
fn the_migrated_file_keeps_every_value_and_is_not_migrated_again() {
    let rewrite = |file: &[u8]| {
        SecretStore::parse(Some(file))
            .unwrap()
            .to_file()
            .unwrap()
            .unwrap()
    };
    for file in [USUAL, WIDENED] {
        let written = rewrite(file);
        assert_eq!(rewrite(&written), written);
        let old: Value = serde_json::from_slice(file).unwrap();
        let new: Value = serde_json::from_slice(&written).unwrap();
        assert_eq!((&new["version"], &new["revision"]), (&1.into(), &1.into()));
        for (secret, before) in old["secrets"].as_object().unwrap() {
            assert_eq!(new["secrets"][secret]["value"], before["value"]);
            assert_eq!(stored(&written, secret), stored(file, secret));
        }
    }

    // A file of the current revision is taken as it is, even where it resembles old defaults.
    let mut current: Value = serde_json::from_slice(USUAL).unwrap();
    current["revision"] = 1.into();
    let secret = stored(current.to_string().as_bytes(), "openai");
    let routes = serde_json::to_value(secret.routes).unwrap();
    assert_eq!(routes, current["secrets"]["openai"]["routes"]);
}

#[test]
fn the_rules_for_the_most_repositories_fit_into_one_message() {
    let repositories: Vec<_> = (0..63)
        .map(|n| format!("{}/{}{n}", "o".repeat(20), "r".repeat(40)))
        .collect();
    let mut store = SecretStore::parse(None).unwrap();
    store.insert(
        name("github"),
        github(&repositories.join(","))
            .secret(&name("github"))
            .unwrap(),
        "made-up",
    );
    let grants = store.grants(&name("github"), &"api.github.com".parse().unwrap(), 443);
    assert!(
        serde_json::to_vec(&SupervisorMessage::Answer(
            0,
            SupervisorAnswer::Grants(HostAccess {
                grants,
                allows_anonymous: false
            })
        ))
        .unwrap()
        .len()
            <= MAX_MESSAGE
    );
}
