//! Removes agents' rotating logins from a new copy. This runs inside the copy's tree.
//!
//! A refresh token is replaced whenever it is used. If a copy and its source had the same one, the
//! first to use it would sign the other out.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde_json::Value;

use agentguard_plan::model::text::display_path;
use agentguard_sys::dir::{Dir, read_up_to};

const MAX_FILE: u64 = 16 << 20;

fn has_refresh_token(value: &Value) -> bool {
    let is_token = |(key, value): (&String, &Value)| {
        key.replace('_', "").eq_ignore_ascii_case("refreshtoken")
            && value.as_str().is_some_and(|token| !token.is_empty())
    };
    value
        .as_object()
        .is_some_and(|object| object.iter().any(is_token) || object.values().any(has_refresh_token))
}

/// Removes each of `files` that holds a refresh token, from every user's home directory. Returns
/// the removed paths.
pub fn remove(root: &Dir, files: &[String]) -> Result<Vec<String>> {
    let read = |path: &Path| {
        root.file_beneath(path)
            .and_then(|it| read_up_to(it, MAX_FILE))
    };
    let passwd = read("/etc/passwd".as_ref()).unwrap_or_default();
    let homes: BTreeSet<PathBuf> = String::from_utf8_lossy(&passwd)
        .lines()
        .filter_map(|line| Some(line.split(':').nth(5)?.into()))
        .collect();
    let mut removed = Vec::new();
    for home in homes {
        for file in files {
            // If the file is a link, the token is in its target.
            let Ok(path) = home.join(file).canonicalize() else {
                continue;
            };
            let content = serde_json::from_slice(&read(&path).unwrap_or_default());
            if content.is_ok_and(|content| has_refresh_token(&content)) {
                let shown = display_path(&path);
                fs::remove_file(&path).with_context(|| format!("cannot remove {shown}"))?;
                removed.push(shown);
            }
        }
    }
    Ok(removed)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_a_refresh_token_makes_a_login_rotate() {
        for login in [
            json!({"claudeAiOauth": {"accessToken": "a", "refreshToken": "r"}}),
            json!({"OPENAI_API_KEY": null, "tokens": {"refresh_token": "r"}}),
            json!({"refresh_token": "r"}),
        ] {
            assert!(has_refresh_token(&login), "{login}");
        }
        for other in [
            json!({"OPENAI_API_KEY": "k", "tokens": null}),
            json!({"claudeAiOauth": {"accessToken": "a", "refreshToken": null}}),
        ] {
            assert!(!has_refresh_token(&other), "{other}");
        }
    }
}
