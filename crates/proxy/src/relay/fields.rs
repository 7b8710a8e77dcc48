//! Finds the hosts that the structured fields of a JSON request name.
//!
//! Every field whose name ends in `url` or `uri` counts, at any depth, unless the provider is known
//! to treat it as data. That covers batches, and fields that an API gains later. A duplicated key
//! is checked at each occurrence, so it does not matter which one the server uses.

use super::cursor::{Cursor, JsonKind, RawString};
use super::hosts::Hosts;
use super::provider::{Provider, normalize};

/// The maximum nesting depth. Nesting inside schemas and tool arguments does not count.
const MAX_DEPTH: usize = 64;
const MAX_NAME: usize = 1024;
const MAX_URL: usize = 64 << 10;

/// Returns the hosts, or why the request is refused regardless of the allowlist.
pub fn named_hosts(provider: Provider, body: &[u8]) -> Result<Hosts, String> {
    let cursor =
        Cursor::new(body).ok_or("under an allowlist, the request must be valid JSON in UTF-8")?;
    let mut scanner = FieldScanner {
        provider,
        cursor,
        hosts: Hosts::default(),
    };
    scanner.value("", 0)?;
    Ok(scanner.hosts)
}

/// Returns whether a field with this normalized name holds URLs.
pub fn is_url_field(field: &str) -> bool {
    let field = field.strip_suffix('s').unwrap_or(field);
    field.ends_with("url") || field.ends_with("uri")
}

/// What an object says about a hosted tool's own network access.
#[derive(Default)]
struct NetworkAccess<'a> {
    is_enabled: bool,
    /// How many keys could be read as `allowed_domains`.
    list_count: usize,
    /// The value of the key that has exactly that spelling.
    list: Option<Cursor<'a>>,
}

struct FieldScanner<'a> {
    provider: Provider,
    cursor: Cursor<'a>,
    hosts: Hosts,
}

impl<'a> FieldScanner<'a> {
    /// Scans the value of `field`, or one element of it.
    fn value(&mut self, field: &str, depth: usize) -> Result<(), String> {
        if depth > MAX_DEPTH {
            return Err(format!(
                "the request is nested more than {MAX_DEPTH} levels deep"
            ));
        }
        match self.cursor.kind() {
            JsonKind::Object => self.object(field, depth)?,
            JsonKind::Array => {
                self.cursor.enter();
                while self.cursor.has_next() {
                    self.value(field, depth + 1)?;
                }
            }
            JsonKind::String if is_url_field(field) => {
                let url = self.cursor.string();
                self.url(url)?;
            }
            // Codex's search opens either an earlier result, by its id, or any URL.
            JsonKind::String if field == "refid" => {
                let reference = self.cursor.string();
                if !reference
                    .content()
                    .bytes()
                    .all(|b| b.is_ascii_alphanumeric() || b"_-".contains(&b))
                {
                    self.url(reference)?;
                }
            }
            _ => self.cursor.skip(),
        }
        Ok(())
    }

    fn url(&mut self, url: RawString) -> Result<(), String> {
        if url.content().is_empty() || url.content().starts_with("data:") {
            return Ok(());
        }
        let url = url
            .decode(MAX_URL)
            .ok_or("the request has a URL that is too long or is not valid text")?;
        if url.starts_with("data:") || self.provider.is_own_file(&url) {
            return Ok(());
        }
        self.hosts.add_url(&url)
    }

    fn object(&mut self, parent: &str, depth: usize) -> Result<(), String> {
        let mut access = NetworkAccess::default();
        self.cursor.enter();
        while self.cursor.has_next() {
            let key = self.cursor.string();
            // The client chooses the names of a prompt's variables, and each value is a content
            // part.
            if parent == "variables" {
                self.value("content", depth + 1)?;
                continue;
            }
            // Some parsers fold non-ASCII letters into ASCII ones, or end a name at a NUL.
            let key = key
                .decode(MAX_NAME)
                .filter(|key| key.bytes().all(|b| (b' '..=b'~').contains(&b)));
            let key = key.ok_or("the request has a field name that is too long or is not ASCII")?;
            let field = normalize(&key);
            if field == "type" {
                access.is_enabled |= self.enables_network(parent);
            } else if field == "alloweddomains" {
                access.list_count += 1;
                access.list = (key == "allowed_domains").then(|| self.cursor.clone());
                access.is_enabled |= parent == "networkpolicy";
            }
            if self.cursor.kind() == JsonKind::Null || self.provider.is_data(parent, &field) {
                self.cursor.skip();
            } else if let Some(why) = self.provider.forbids(parent, &field) {
                return Err(why.into());
            } else {
                self.value(&field, depth + 1)?;
            }
        }
        if access.is_enabled {
            self.allowed_domains(access)
        } else {
            Ok(())
        }
    }

    /// Returns whether the `type` at the cursor gives a hosted tool access to the network.
    fn enables_network(&self, parent: &str) -> bool {
        let mut cursor = self.cursor.clone();
        if !matches!(parent, "tools" | "definition" | "networkpolicy")
            || cursor.kind() != JsonKind::String
        {
            return false;
        }
        let Some(kind) = cursor.string().decode(MAX_NAME) else {
            return true;
        };
        if parent == "networkpolicy" {
            return kind != "disabled";
        }
        let kind = normalize(&kind);
        kind.contains("webfetch") || kind.contains("urlcontext")
    }

    /// Adds the domains to which a tool is restricted, and refuses a tool that has no restriction.
    fn allowed_domains(&mut self, access: NetworkAccess<'a>) -> Result<(), String> {
        const UNRESTRICTED: &str = "the request enables a tool that can fetch any URL; \
                                    remove it, or limit its `allowed_domains` to names from `domains`";
        let mut list = access
            .list
            .filter(|_| access.list_count == 1)
            .ok_or(UNRESTRICTED)?;
        if list.kind() != JsonKind::Array {
            return Err(UNRESTRICTED.into());
        }
        list.enter();
        let mut is_empty = true;
        while list.has_next() {
            if list.kind() != JsonKind::String {
                return Err(UNRESTRICTED.into());
            }
            self.hosts
                .add_domain(&list.string().decode(MAX_NAME).ok_or(UNRESTRICTED)?)?;
            is_empty = false;
        }
        if is_empty {
            Err(UNRESTRICTED.into())
        } else {
            Ok(())
        }
    }
}
