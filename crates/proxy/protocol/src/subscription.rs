//! Recognizes the tokens that an agent receives when a user signs in to an account.

const ADVICE: &str = "see \"Subscriptions\" in docs/sandboxes.md";

/// Returns a description of the sign-in token in `text`, if it has one. Claude's tokens are
/// recognized for any host. The other formats are generic, so they count only at their provider.
pub fn sign_in_token(host: &str, text: &str) -> Option<&'static str> {
    let has_word = |prefixes: &[&str]| {
        text.split(|c: char| !c.is_ascii_alphanumeric() && !"-_./+".contains(c))
            .any(|word| prefixes.iter().any(|prefix| word.starts_with(prefix)))
    };
    if has_word(&["sk-ant-oat", "sk-ant-ort", "sk-ant-sid"]) {
        Some("a Claude subscription token")
    } else if host == "api.openai.com" && has_word(&["eyJ", "rt_", "rt."]) {
        Some("a ChatGPT subscription token")
    } else if host == "generativelanguage.googleapis.com" && has_word(&["ya29.", "1//"]) {
        Some("a Google sign-in token")
    } else {
        None
    }
}

/// Explains why a container that has a secret cannot use its own sign-in token.
pub fn conflict(token: &str, secret: &str) -> String {
    format!(
        "{token} cannot be used while the container has the secret {secret}, whose key would be \
         billed instead; remove the secret from the container with `agentguard set CT --secrets ''`, \
         listing any others that it keeps, or sign out; {ADVICE}"
    )
}

/// Explains why a sign-in token is not stored as a secret.
pub fn not_a_key(token: &str) -> String {
    format!(
        "the value is {token}, not an API key, and agentguard does not store those. To use a \
         subscription, grant no secret, and either sign in inside the sandbox or, for Claude, pass \
         the token with `agentguard run CT --env CLAUDE_CODE_OAUTH_TOKEN`; {ADVICE}"
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sign_in_tokens_are_told_from_api_keys() {
        for (host, text, expected) in [
            ("api.anthropic.com", "Bearer sk-ant-oat01-made-up", true),
            ("llm.example.org", "TOKEN=\"sk-ant-ort01-made-up\"", true),
            ("api.anthropic.com", "sk-ant-api03-made-up", false),
            ("api.openai.com", "Bearer eyJhbGci.made.up", true),
            ("api.openai.com", "sk-proj-made-eyJ-rt_up", false),
            ("api.example.org", "eyJhbGci.made.up", false),
            ("generativelanguage.googleapis.com", "ya29.made-up", true),
            ("generativelanguage.googleapis.com", "AIza-made-up", false),
        ] {
            assert_eq!(sign_in_token(host, text).is_some(), expected, "{text}");
        }
    }
}
