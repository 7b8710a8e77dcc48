//! Checks the field names of a `multipart/form-data` body.
//!
//! OpenAI's image endpoints accept their JSON fields as form fields too, such as
//! `images[][image_url]`. Form parsers differ widely, so only the plain form that the SDKs write is
//! accepted, without URL fields.

use memchr::memmem;

use super::fields::is_url_field;
use super::provider::{Provider, normalize};

const MALFORMED: &str = "the form cannot be checked against `domains`; send the request as JSON";
const MAX_PART_HEADERS: usize = 4096;

fn is_token(text: &str, punctuation: &[u8]) -> bool {
    !text.is_empty()
        && text
            .bytes()
            .all(|b| b.is_ascii_alphanumeric() || punctuation.contains(&b))
}

/// Returns the field name in the headers of a part, which starts right after its boundary.
fn field_name(part: &[u8]) -> Option<&str> {
    let part = part
        .get(..MAX_PART_HEADERS)
        .unwrap_or(part)
        .strip_prefix(b"\r\n")?;
    let headers = str::from_utf8(&part[..memmem::find(part, b"\r\n\r\n")?]).ok()?;
    let mut name = None;
    for line in headers.split("\r\n") {
        let (header, value) = line
            .split_once(": ")
            .filter(|_| !line.contains(char::is_control))?;
        match header.to_ascii_lowercase().as_str() {
            "content-type" | "content-length"
                if !value.to_ascii_lowercase().contains("multipart") => {}
            "content-disposition" if name.is_none() => {
                let (field, rest) = value.strip_prefix("form-data; name=\"")?.split_once('"')?;
                if !rest.is_empty() {
                    let file = rest.strip_prefix("; filename=\"")?.strip_suffix('"')?;
                    if file.contains(['"', ';', '\\']) {
                        return None;
                    }
                }
                name = Some(field);
            }
            _ => return None,
        }
    }
    name.filter(|name| is_token(name, b"_-.[]"))
}

/// Checks the field names of a form. `parameters` is the text after the first `;` of the
/// Content-Type header.
pub fn check(provider: Provider, parameters: &str, body: &[u8]) -> Result<(), &'static str> {
    let boundary = parameters
        .trim()
        .strip_prefix("boundary=")
        .ok_or(MALFORMED)?;
    let boundary = boundary
        .strip_prefix('"')
        .and_then(|rest| rest.strip_suffix('"'))
        .unwrap_or(boundary);
    let delimiter = format!("--{boundary}");
    if !is_token(boundary, b"_-.+") || !body.starts_with(delimiter.as_bytes()) {
        return Err(MALFORMED);
    }
    // Every occurrence counts as a delimiter, even in the middle of a line.
    for start in memmem::find_iter(body, &delimiter) {
        let part = &body[start + delimiter.len()..];
        if matches!(part, b"--" | b"--\r\n") {
            return Ok(());
        }
        let name = field_name(part).ok_or(MALFORMED)?;
        let needs_inspection = |field: String| {
            is_url_field(&field) || field == "tools" || provider.forbids("", &field).is_some()
        };
        if name
            .split(['[', ']', '.'])
            .map(normalize)
            .any(needs_inspection)
        {
            return Err(
                "a URL or tool in a form cannot be checked against `domains`; send the request as JSON",
            );
        }
    }
    Err(MALFORMED)
}
