//! Validates the value of a secret, as a user has typed or pasted it.

use agentguard_proxy_protocol::subscription;

use crate::model::secret::{PLACEHOLDER, Secret};

const MAX_NAME: usize = 64;
const NAME_ENDINGS: [&str; 4] = ["key", "token", "secret", "password"];

/// Returns whether the text is a line such as `NAME=key`. A key may itself contain `=`, as padding
/// or after a long random part.
fn is_assignment(text: &str) -> bool {
    let text = text.trim_start_matches("$env:");
    let Some((name, rest)) = text.split_once('=') else {
        return false;
    };
    let is_identifier = name.len() <= MAX_NAME
        && !name.starts_with(|c: char| c.is_ascii_digit())
        && super::is_word(name, b"_-.");
    let lower_case = name.to_ascii_lowercase();
    let is_upper_case = name == name.to_ascii_uppercase();
    let has_ending = NAME_ENDINGS.iter().any(|end| lower_case.ends_with(end));
    let is_padding = rest.bytes().all(|b| b == b'=');
    is_identifier
        && if is_padding {
            rest.is_empty()
                && ((is_upper_case && name.contains('_'))
                    || (has_ending && (is_upper_case || name == lower_case)))
        } else {
            is_upper_case || name == lower_case || has_ending || name.len() < 24
        }
}

/// Validates a value for `secret`, and strips surrounding whitespace and any byte order mark. Errors
/// never quote the value.
pub fn value<'a>(secret: &Secret, text: &'a str) -> Result<&'a str, String> {
    let text = text.trim_start_matches('\u{feff}').trim();
    let mut hosts = secret.routes.iter().map(|route| route.host.name.as_str());
    if let Some(token) = hosts.find_map(|host| subscription::sign_in_token(host, text)) {
        return Err(subscription::not_a_key(token));
    }
    let problem = if text.is_empty() {
        "the value is empty"
    } else if text.contains(['\n', '\r']) {
        "the value has several lines; give only the key"
    } else if is_assignment(text) {
        "give only the key itself, without a variable's name; if the server expects NAME= before \
         the key, write that in --header"
    } else if text.contains([' ', '\t'])
        || text.starts_with(['"', '\'', '`'])
        || text.ends_with(['"', '\''])
    {
        "give only the key itself, without quotes, blanks, `Bearer` or a variable's name"
    } else if !text.bytes().all(|b| b.is_ascii_graphic()) {
        "the value has characters that no HTTP header can carry; a file must be in UTF-8"
    } else if text == PLACEHOLDER {
        "the value is the placeholder that containers see; give the real key"
    } else {
        return Ok(text);
    };
    Err(problem.into())
}

#[cfg(test)]
mod tests {
    use super::super::SecretOptions;
    use super::*;

    fn check<'a>(name: &str, text: &'a str) -> Result<&'a str, String> {
        let secret = SecretOptions::default().secret(&name.parse().unwrap());
        value(&secret.unwrap(), text)
    }

    #[test]
    fn a_value_is_trimmed_and_validated() {
        for text in ["made-up==", "made-up==\r\n", "\u{feff} made-up==\n\n"] {
            assert_eq!(check("openai", text), Ok("made-up=="));
        }
        for text in [
            "",
            "a\nb",
            "export A=b",
            "Bearer abc",
            "\"abc\"",
            "abc\"",
            "a\0b\0",
            "ab\u{200b}",
            PLACEHOLDER,
        ] {
            assert!(check("openai", text).is_err(), "{text:?}");
        }
    }

    #[test]
    fn an_assignment_is_refused_but_a_key_may_contain_an_equals_sign() {
        for text in [
            "MY_KEY=abc",
            "OPENAI_API_KEY_2=abc",
            "TOKEN=abc==",
            "OPENAI_API_KEY=",
            "TOKEN=",
            "api_key=abc",
            "apiKey=abc",
            "$env:KEY=abc",
        ] {
            assert!(
                check("openai", text)
                    .unwrap_err()
                    .contains("variable's name"),
                "{text}"
            );
        }
        for text in [
            "bWFkZS11cC1rZXk=",
            "NVQWIZJNOVYC223=",
            "agent@pve!id=made-up",
            "ATATT3xMadeUp-MadeUp_MadeUp0MadeUp=0A1B2C3D",
        ] {
            assert_eq!(check("openai", text), Ok(text));
        }
    }

    #[test]
    fn a_subscription_token_is_refused_with_the_alternative() {
        for (name, text) in [
            ("anthropic", "sk-ant-oat01-made-up"),
            (
                "anthropic",
                "export CLAUDE_CODE_OAUTH_TOKEN=sk-ant-oat01-made-up",
            ),
            ("openai", "eyJhbGci.made-up.made-up"),
        ] {
            let problem = check(name, text).unwrap_err();
            assert!(problem.contains("sign in inside") && !problem.contains("made-up"));
        }
    }
}
