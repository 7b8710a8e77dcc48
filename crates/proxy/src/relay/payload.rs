//! Decodes a request body according to its Content-Encoding and Content-Type.

use std::borrow::Cow;
use std::io::{self, Read};

use flate2::bufread::{MultiGzDecoder, ZlibDecoder};
use hyper::StatusCode;
use hyper::header::{CONTENT_ENCODING, CONTENT_TYPE, HeaderMap, HeaderName, TRANSFER_ENCODING};

use super::buffer::{MAX_BODY, too_large};
use super::hosts::Hosts;
use super::provider::Provider;
use super::{fields, multipart};
use crate::refusal::ErrorResponse;

/// 8 MiB, the largest window that RFC 9659 permits for zstd in HTTP.
const MAX_ZSTD_WINDOW_LOG: u32 = 23;

fn unsupported(what: &str) -> ErrorResponse {
    let why = format!("under an allowlist, a request must {what}, so that it can be checked");
    ErrorResponse::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, why)
}

/// Returns the header's only value, or an empty string if it is absent.
fn single(headers: &HeaderMap, name: HeaderName) -> Result<&str, ErrorResponse> {
    let mut values = headers.get_all(&name).into_iter();
    let first = values.next().map_or(Some(""), |value| value.to_str().ok());
    first
        .filter(|_| values.next().is_none())
        .ok_or_else(|| unsupported(&format!("have one {name} header")))
}

fn read_limited(decoder: impl Read) -> io::Result<Vec<u8>> {
    let mut decoded = Vec::new();
    decoder
        .take(MAX_BODY as u64 + 1)
        .read_to_end(&mut decoded)?;
    Ok(decoded)
}

fn decompress<'a>(encoding: &str, body: &'a [u8]) -> Result<Cow<'a, [u8]>, ErrorResponse> {
    let mut rest = body;
    let decoded = match encoding.to_ascii_lowercase().as_str() {
        "" | "identity" => return Ok(body.into()),
        "gzip" | "x-gzip" => read_limited(MultiGzDecoder::new(&mut rest)),
        "deflate" => read_limited(ZlibDecoder::new(&mut rest)),
        "zstd" => zstd::Decoder::with_buffer(&mut rest).and_then(|mut decoder| {
            decoder.window_log_max(MAX_ZSTD_WINDOW_LOG)?;
            read_limited(decoder)
        }),
        _ => return Err(unsupported("be uncompressed, or use gzip, deflate or zstd")),
    };
    match decoded {
        Ok(decoded) if decoded.len() > MAX_BODY => Err(too_large()),
        Ok(decoded) if rest.is_empty() => Ok(decoded.into()),
        _ => Err(ErrorResponse::new(
            StatusCode::BAD_REQUEST,
            "the request body cannot be decompressed",
        )),
    }
}

/// Returns the hosts that a request body names. A body that cannot be inspected is refused.
pub fn named_hosts(
    provider: Provider,
    headers: &HeaderMap,
    body: &[u8],
) -> Result<Hosts, ErrorResponse> {
    if body.is_empty() {
        return Ok(Hosts::default());
    }
    if !matches!(
        single(headers, TRANSFER_ENCODING)?
            .to_ascii_lowercase()
            .as_str(),
        "" | "chunked"
    ) {
        return Err(unsupported("use no transfer encoding other than chunked"));
    }
    let body = decompress(single(headers, CONTENT_ENCODING)?, body)?;
    let content_type = single(headers, CONTENT_TYPE)?;
    let (media_type, parameters) = content_type.split_once(';').unwrap_or((content_type, ""));
    let is_json = match media_type.trim().to_ascii_lowercase().as_str() {
        "multipart/form-data" => {
            multipart::check(provider, parameters, &body).map_err(ErrorResponse::forbidden)?;
            return Ok(Hosts::default());
        }
        "" | "application/json" | "text/plain" => true,
        // curl sends this content type by default. Without an equals sign, the JSON cannot also be
        // parsed as a form with values.
        "application/x-www-form-urlencoded" => !body.contains(&b'='),
        _ => false,
    };
    let charset = parameters
        .trim()
        .to_ascii_lowercase()
        .replace(['"', '-'], "");
    if !is_json || !matches!(charset.as_str(), "" | "charset=utf8") {
        return Err(unsupported(
            "have the content type application/json, in UTF-8",
        ));
    }
    fields::named_hosts(provider, &body).map_err(ErrorResponse::forbidden)
}
