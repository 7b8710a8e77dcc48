//! A cursor over a JSON document that serde_json has validated.
//!
//! serde's visitors would copy every string that has an escape, and reject the unpaired surrogates
//! that JavaScript clients leave in truncated text. The cursor steps over free text without
//! decoding it.

use std::borrow::Cow;

use serde::de::IgnoredAny;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum JsonKind {
    Object,
    Array,
    String,
    Null,
    /// A number or a boolean.
    Scalar,
}

/// A string as it is written in the document, including its quotes.
#[derive(Clone, Copy)]
pub struct RawString<'a>(&'a str);

impl<'a> RawString<'a> {
    /// Resolves the escapes. Returns `None` for a string that is longer than `limit` or is not
    /// valid Unicode.
    pub fn decode(self, limit: usize) -> Option<Cow<'a, str>> {
        let content = self.content();
        if content.len() > limit {
            None
        } else if content.contains('\\') {
            serde_json::from_str(self.0).ok().map(Cow::Owned)
        } else {
            Some(content.into())
        }
    }

    /// The text between the quotes, with its escapes unresolved.
    pub fn content(self) -> &'a str {
        self.0
            .get(1..self.0.len().saturating_sub(1))
            .unwrap_or_default()
    }
}

#[derive(Clone)]
pub struct Cursor<'a> {
    rest: &'a str,
}

impl<'a> Cursor<'a> {
    /// Returns `None` unless the bytes are exactly one JSON value in UTF-8.
    pub fn new(bytes: &'a [u8]) -> Option<Self> {
        let text = str::from_utf8(bytes).ok()?;
        serde_json::from_str::<IgnoredAny>(text).ok()?;
        Some(Self { rest: text })
    }

    fn take(&mut self, length: usize) -> &'a str {
        let (taken, rest) = self
            .rest
            .split_at_checked(length)
            .unwrap_or((self.rest, ""));
        self.rest = rest;
        taken
    }

    /// Steps over whitespace and separators, and returns the first byte of the next token.
    fn peek(&mut self) -> Option<u8> {
        self.rest = self
            .rest
            .trim_start_matches([' ', '\t', '\r', '\n', ',', ':']);
        self.rest.bytes().next()
    }

    /// Returns the kind of the next value.
    pub fn kind(&mut self) -> JsonKind {
        match self.peek() {
            Some(b'{') => JsonKind::Object,
            Some(b'[') => JsonKind::Array,
            Some(b'"') => JsonKind::String,
            Some(b'n') => JsonKind::Null,
            _ => JsonKind::Scalar,
        }
    }

    /// Steps into the next value, which must be an object or an array.
    pub fn enter(&mut self) {
        self.peek();
        self.take(1);
    }

    /// Returns whether the current object or array has another entry, and steps out of it if not.
    pub fn has_next(&mut self) -> bool {
        let is_end = matches!(self.peek(), Some(b'}' | b']') | None);
        if is_end {
            self.take(1);
        }
        !is_end
    }

    /// Consumes the next token, which must be a string or a key.
    pub fn string(&mut self) -> RawString<'a> {
        self.peek();
        let bytes = self.rest.as_bytes();
        let is_escaped = |at: usize| {
            bytes[..at]
                .iter()
                .rev()
                .take_while(|b| **b == b'\\')
                .count()
                % 2
                == 1
        };
        let end = memchr::memchr_iter(b'"', bytes)
            .skip(1)
            .find(|at| !is_escaped(*at));
        RawString(self.take(end.map_or(bytes.len(), |end| end + 1)))
    }

    /// Consumes the next value, however deeply it is nested.
    pub fn skip(&mut self) {
        let mut depth = 0_usize;
        while let Some(first) = self.peek() {
            match first {
                b'"' => _ = self.string(),
                b'{' | b'[' => {
                    self.enter();
                    depth += 1;
                }
                b'}' | b']' => {
                    self.take(1);
                    depth = depth.saturating_sub(1);
                }
                _ => _ = self.take(self.rest.find([',', '}', ']']).unwrap_or(self.rest.len())),
            }
            if depth == 0 {
                return;
            }
        }
    }
}
