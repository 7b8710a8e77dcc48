//! Reads the token counts from a model API's response as it streams past.
//!
//! A quote inside a JSON string is escaped, so the text of a message cannot imitate the `"usage"`
//! key.

use memchr::memmem;
use serde::Deserialize;

use agentguard_proxy_protocol::Tokens;

const KEY: &[u8] = b"\"usage";
/// The longest `usage` object that is read.
const MAX_OBJECT: usize = 8 << 10;

#[derive(Clone, Copy, Default, Deserialize)]
struct InputDetails {
    cached_tokens: Option<u64>,
}

/// The fields of Anthropic's, OpenAI's and Gemini's usage objects.
#[derive(Clone, Copy, Default, Deserialize)]
struct Counts {
    #[serde(alias = "prompt_tokens", alias = "promptTokenCount")]
    input_tokens: Option<u64>,
    #[serde(alias = "completion_tokens", alias = "candidatesTokenCount")]
    output_tokens: Option<u64>,
    /// Anthropic counts these two in addition to `input_tokens`.
    cache_creation_input_tokens: Option<u64>,
    cache_read_input_tokens: Option<u64>,
    /// OpenAI and Gemini include their cached tokens in the input.
    #[serde(alias = "prompt_tokens_details")]
    input_tokens_details: Option<InputDetails>,
    #[serde(rename = "cachedContentTokenCount")]
    cached_content_tokens: Option<u64>,
    #[serde(rename = "thoughtsTokenCount")]
    thoughts_tokens: Option<u64>,
}

impl Counts {
    /// The counts in an event stream are cumulative, and an event may omit some of them.
    fn updated_by(self, new: Self) -> Self {
        Self {
            input_tokens: new.input_tokens.or(self.input_tokens),
            output_tokens: new.output_tokens.or(self.output_tokens),
            cache_creation_input_tokens: new
                .cache_creation_input_tokens
                .or(self.cache_creation_input_tokens),
            cache_read_input_tokens: new.cache_read_input_tokens.or(self.cache_read_input_tokens),
            input_tokens_details: new.input_tokens_details.or(self.input_tokens_details),
            cached_content_tokens: new.cached_content_tokens.or(self.cached_content_tokens),
            thoughts_tokens: new.thoughts_tokens.or(self.thoughts_tokens),
        }
    }

    fn tokens(self) -> Tokens {
        let sum = |parts: &[Option<u64>]| {
            parts
                .iter()
                .flatten()
                .fold(0, |sum: u64, part| sum.saturating_add(*part))
        };
        let in_details = self
            .input_tokens_details
            .and_then(|details| details.cached_tokens);
        Tokens {
            input: sum(&[
                self.input_tokens,
                self.cache_creation_input_tokens,
                self.cache_read_input_tokens,
            ]),
            cached_input: sum(&[
                self.cache_read_input_tokens,
                in_details,
                self.cached_content_tokens,
            ]),
            output: sum(&[self.output_tokens, self.thoughts_tokens]),
        }
    }
}

enum Parsed {
    Counts(Counts),
    Incomplete,
    Other,
}

/// Parses what follows [`KEY`].
fn parse(text: &[u8]) -> Parsed {
    let endings = [&b"\":"[..], b"Metadata\":"];
    let Some(value) = endings.iter().find_map(|ending| text.strip_prefix(*ending)) else {
        let may_continue = endings.iter().any(|ending| ending.starts_with(text));
        return if may_continue {
            Parsed::Incomplete
        } else {
            Parsed::Other
        };
    };
    let may_continue = value.len() < MAX_OBJECT;
    match serde_json::Deserializer::from_slice(&value[..value.len().min(MAX_OBJECT)])
        .into_iter()
        .next()
    {
        Some(Ok(counts)) => Parsed::Counts(counts),
        Some(Err(error)) if !error.is_eof() => Parsed::Other,
        _ if may_continue => Parsed::Incomplete,
        _ => Parsed::Other,
    }
}

/// Extracts token counts from a streamed response.
pub struct UsageScanner {
    /// A WebSocket carries many responses, each with one usage object.
    is_websocket: bool,
    /// The end of the data so far, which may hold the beginning of a usage object.
    pending: Vec<u8>,
    counts: Counts,
    pub total: Option<Tokens>,
}

impl UsageScanner {
    pub fn new(is_websocket: bool) -> Self {
        Self {
            is_websocket,
            pending: Vec::new(),
            counts: Counts::default(),
            total: None,
        }
    }

    pub fn feed(&mut self, data: &[u8]) {
        let data = [&self.pending, data].concat();
        let mut keep_from = data.len().saturating_sub(KEY.len() - 1);
        for start in memmem::find_iter(&data, KEY) {
            match parse(&data[start + KEY.len()..]) {
                Parsed::Counts(counts) if self.is_websocket => {
                    self.total = Some(self.total.unwrap_or_default().plus(counts.tokens()));
                }
                Parsed::Counts(counts) => {
                    self.counts = self.counts.updated_by(counts);
                    self.total = Some(self.counts.tokens());
                }
                Parsed::Incomplete => {
                    keep_from = start;
                    break;
                }
                Parsed::Other => {}
            }
        }
        self.pending = data[keep_from..].to_vec();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ANTHROPIC: &str = r#"data: {"message":{"usage":{"input_tokens":10,"cache_read_input_tokens":5,"output_tokens":1}}}
        data: {"delta":{"text":"\"usage\":{\"input_tokens\":999}"}}
        data: {"usage": {"output_tokens":7}}"#;
    const OPENAI: &str = r#"{"response":{"usage":null}}
        {"response":{"usage":{"input_tokens":15,"input_tokens_details":{"cached_tokens":5},"output_tokens":7}}}"#;
    const GEMINI: &str = r#"{"usageMetadata": {"promptTokenCount":15,"candidatesTokenCount":1}}
        {"usageMetadata": {"promptTokenCount":15,"cachedContentTokenCount":5,"candidatesTokenCount":4,"thoughtsTokenCount":3}}"#;

    fn scan(response: &str, chunk_size: usize, is_websocket: bool) -> Option<Tokens> {
        let mut scanner = UsageScanner::new(is_websocket);
        response
            .as_bytes()
            .chunks(chunk_size)
            .for_each(|chunk| scanner.feed(chunk));
        scanner.total
    }

    #[test]
    fn each_providers_counts_are_found_however_the_response_is_split() {
        let expected = Tokens {
            input: 15,
            cached_input: 5,
            output: 7,
        };
        for chunk_size in 1..200 {
            for response in [ANTHROPIC, OPENAI, GEMINI] {
                assert_eq!(
                    scan(response, chunk_size, false),
                    Some(expected),
                    "{response} {chunk_size}"
                );
            }
            assert_eq!(
                scan(&OPENAI.repeat(2), chunk_size, true),
                Some(expected.plus(expected))
            );
        }
        assert_eq!(scan(r#"{"usage":null,"usages":{}}"#, 3, false), None);
    }

    #[test]
    fn an_endless_object_is_not_buffered() {
        let mut scanner = UsageScanner::new(false);
        scanner.feed(br#""usage":{"a":""#);
        (0..100).for_each(|_| scanner.feed(&[b'x'; 1000]));
        assert!(scanner.pending.len() < KEY.len());
    }
}
