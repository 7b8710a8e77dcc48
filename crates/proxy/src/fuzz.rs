//! The fuzz targets for the proxy. Each panics if an invariant is broken, and returns whether the
//! input got past the parser.
#![allow(
    clippy::unwrap_used,
    reason = "a panic is how a fuzz target reports a fault"
)]

use std::pin::pin;
use std::task::{Context, Poll, Waker};

use hyper::header::{CONTENT_ENCODING, CONTENT_TYPE, HeaderMap, HeaderValue};
use hyper::{Method, Uri};
use percent_encoding::percent_decode_str;
use serde_json::Value;
use tokio::io::{AsyncReadExt, BufReader};

use crate::git::PushReader;
use crate::relay::buffer::MemoryBudget;
use crate::relay::provider::{Provider, normalize};
use crate::relay::{fields, frames, payload, websocket};
use crate::{hello, rules};
use agentguard_proxy_protocol::{GitAccess, Grant, RequestRule};

/// Runs a future that only reads from memory, and therefore never waits.
fn complete<T>(future: impl Future<Output = T>) -> T {
    match pin!(future).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(value) => value,
        Poll::Pending => unreachable!("it has no I/O to wait for"),
    }
}

/// Reads the input as `METHOD TARGET`. A request that receives a secret must still match the
/// secret's rules after percent-decoding.
pub fn request_path(input: &[u8]) -> bool {
    let Some((method, uri)) = str::from_utf8(input)
        .ok()
        .and_then(|text| text.split_once(' '))
    else {
        return false;
    };
    let (Ok(method), Ok(uri)) = (method.parse::<Method>(), uri.parse::<Uri>()) else {
        return false;
    };
    let rules = ["/v1/*/items", "/open/*"].map(|path| RequestRule {
        methods: vec!["GET".into()],
        path: path.into(),
    });
    let git = GitAccess {
        repositories: vec!["me/*".into()],
        branches: Some(vec!["agent/*".into()]),
    };
    let grants = [Grant {
        secret: "s".into(),
        header: "h".into(),
        value: "v".into(),
        rules: rules.into(),
        git: Some(git),
    }];
    let Ok(matches) = rules::match_secrets(&grants, "git.example.org", &method, &uri) else {
        return false;
    };
    let path = percent_decode_str(uri.path()).decode_utf8_lossy();
    let segments: Vec<_> = path.split('/').collect();
    let twice = percent_decode_str(&path).decode_utf8_lossy();
    assert!(!twice.split(['/', '\\', '?', '#']).any(|part| part == ".."));
    match (method.as_str(), &segments[..]) {
        ("POST", ["", "me", _, "git-receive-pack"]) => assert!(matches[0].branches.is_some()),
        ("POST", ["", "me", _, "git-upload-pack"])
        | ("GET", ["", "me", _, "info", "refs"] | ["", "v1", _, "items"] | ["", "open", _, ..]) => {
        }
        other => unreachable!("{other:?} got the secret"),
    }
    true
}

/// Collects the URLs from a fully parsed document. This is the reference implementation for the
/// scanner.
fn collect_urls<'a>(provider: Provider, field: &str, value: &'a Value, urls: &mut Vec<&'a str>) {
    match value {
        Value::String(url) if fields::is_url_field(field) => urls.push(url),
        Value::Array(values) => values
            .iter()
            .for_each(|value| collect_urls(provider, field, value, urls)),
        Value::Object(entries) => {
            for (key, value) in entries {
                if field == "variables" {
                    collect_urls(provider, "content", value, urls);
                } else if !provider.is_data(field, &normalize(key)) {
                    collect_urls(provider, &normalize(key), value, urls);
                }
            }
        }
        _ => {}
    }
}

/// Reads the input as a JSON body. If it passes, every host that serde_json and the WHATWG URL
/// parser find in it must have been reported.
pub fn relay_json(input: &[u8]) -> bool {
    let mut has_passed = false;
    for provider in [Provider::Anthropic, Provider::OpenAi, Provider::Gemini] {
        let Ok(hosts) = fields::named_hosts(provider, input) else {
            continue;
        };
        let hosts = hosts.into_entries();
        // Unlike the scanner, serde_json rejects unpaired surrogates, huge numbers and deep
        // nesting.
        let Ok(document) = serde_json::from_slice(input) else {
            continue;
        };
        let mut urls = Vec::new();
        collect_urls(provider, "", &document, &mut urls);
        for text in urls.into_iter().filter(|text| !provider.is_own_file(text)) {
            let Some(url) = url::Url::parse(text)
                .ok()
                .filter(|url| url.scheme() != "data")
            else {
                continue;
            };
            let name = url.domain().unwrap().trim_end_matches('.');
            let entry = format!("{name}:{}", url.port_or_known_default().unwrap());
            assert!(hosts.contains(&entry), "{entry} is missing from {hosts:?}");
        }
        has_passed = true;
    }
    has_passed
}

/// Reads the input as a line with a Content-Encoding, a line with a Content-Type, and a body.
pub fn relay_body(input: &[u8]) -> bool {
    let [encoding, content_type, body] =
        input.splitn(3, |byte| *byte == b'\n').collect::<Vec<_>>()[..]
    else {
        return false;
    };
    let mut headers = HeaderMap::new();
    for (name, value) in [(CONTENT_ENCODING, encoding), (CONTENT_TYPE, content_type)] {
        let Ok(value) = HeaderValue::from_bytes(value) else {
            return false;
        };
        headers.insert(name, value);
    }
    let Ok(hosts) = payload::named_hosts(Provider::OpenAi, &headers, body) else {
        return false;
    };
    // No header may hide a body that a server could also read as plain JSON.
    if serde_json::from_slice::<Value>(body).is_ok() {
        assert_eq!(
            hosts.into_entries(),
            fields::named_hosts(Provider::OpenAi, body)
                .unwrap()
                .into_entries()
        );
    }
    true
}

/// Decodes a client's frames without the proxy's code. Returns the payload of the data frames, and
/// the total size of the control frames.
fn decode_frames(mut bytes: &[u8]) -> (Vec<u8>, usize) {
    let mut data = Vec::new();
    let mut control_size = 0;
    while !bytes.is_empty() {
        assert!(
            bytes[0] & 0x70 == 0 && bytes[1] >= 0x80,
            "a frame is compressed or not masked"
        );
        let (length, start) = match bytes[1] - 0x80 {
            126 => (u16::from_be_bytes([bytes[2], bytes[3]]).into(), 8),
            127 => (
                u64::from_be_bytes(bytes[2..10].try_into().unwrap()) as usize,
                14,
            ),
            length => (length.into(), 6),
        };
        if bytes[0] & 8 == 0 {
            data.extend((0..length).map(|at| bytes[start + at] ^ bytes[start - 4 + at % 4]));
        } else {
            control_size += start + length;
        }
        bytes = &bytes[start + length..];
    }
    (data, control_size)
}

/// Reads the input as a client's WebSocket frames. The proxy must inspect what the server would
/// decode, and forward only control frames unchecked.
pub fn websocket_frames(input: &[u8]) -> bool {
    let mut guest = BufReader::with_capacity(7, input);
    let mut consumed = 0;
    let mut has_message = false;
    loop {
        let mut unchecked = Vec::new();
        let received = complete(websocket::receive_message(
            &mut guest,
            &mut unchecked,
            &MemoryBudget::default(),
        ));
        assert_eq!(decode_frames(&unchecked), (Vec::new(), unchecked.len()));
        let Ok(message) = received else {
            return has_message;
        };
        has_message |= message.is_some();
        let message = message.unwrap_or_default();
        let original = &input[consumed..][..message.len() + unchecked.len()];
        assert_eq!(
            decode_frames(original),
            (frames::unmask(&message).unwrap(), unchecked.len())
        );
        consumed += original.len();
    }
}

/// Reads the input as a push. If it passes, a plain pkt-line reader must find only allowed refs in
/// it.
pub fn git_commands(input: &[u8]) -> bool {
    let mut reader = PushReader::default();
    let whole = reader.read(input);
    let mut piecewise = PushReader::default();
    let mut ends = (0..input.len()).step_by(7).chain([input.len()]);
    assert_eq!(
        ends.find_map(|end| piecewise.read(&input[..end]).transpose())
            .transpose(),
        whole
    );
    let Ok(Some(push)) = whole else { return false };
    assert!(push.rejection("why").ends_with(b"0000"));
    if push
        .check(&["agent/*".into()], &input[reader.commands_length()..])
        .is_err()
    {
        return true;
    }
    let mut rest = input;
    while !rest.starts_with(b"0000") {
        let length = usize::from_str_radix(str::from_utf8(&rest[..4]).unwrap(), 16).unwrap();
        let line = str::from_utf8(&rest[4..length]).unwrap();
        let (command, capabilities) = line.split_once('\0').unwrap_or((line, ""));
        let name = command.splitn(3, ' ').nth(2);
        assert!(name.map_or(command.starts_with("shallow "), |name| {
            name.starts_with("refs/heads/agent/")
        }));
        assert!(
            !capabilities
                .split_whitespace()
                .any(|word| word == "push-options")
        );
        rest = &rest[length..];
    }
    assert!(rest.len() == 4 || rest[4..].starts_with(b"PACK"));
    true
}

/// Reads the input as the start of a TLS connection. No byte may be lost, and the name must not
/// depend on how the input is split into packets.
pub fn client_hello(input: &[u8]) -> bool {
    let read = |split: usize| {
        let (first, second) = input.split_at(split.min(input.len()));
        let (hello, seen) = complete(hello::read(&mut first.chain(second))).unwrap();
        assert!(input.starts_with(&seen));
        hello.name
    };
    let splits = [0, 1, 5, input.len() / 2];
    let names: Vec<_> = splits.into_iter().map(read).collect();
    // Invalid data after the ClientHello is an error only if both arrive in the same read. The
    // connection then has no server name.
    let Some(name) = names.iter().flatten().next() else {
        return false;
    };
    assert!(names.iter().flatten().all(|other| other == name));
    assert!(
        name.bytes()
            .all(|b| b.is_ascii_lowercase() || b.is_ascii_digit() || b"-_.".contains(&b))
    );
    true
}

#[test]
fn seeded_request_path() {
    agentguard_plan::testing::fuzz::run("request_path", request_path);
}

#[test]
fn seeded_relay_json() {
    agentguard_plan::testing::fuzz::run("relay_json", relay_json);
}

#[test]
fn seeded_relay_body() {
    agentguard_plan::testing::fuzz::run("relay_body", relay_body);
}

#[test]
fn seeded_websocket_frames() {
    agentguard_plan::testing::fuzz::run("websocket_frames", websocket_frames);
}

#[test]
fn seeded_git_commands() {
    agentguard_plan::testing::fuzz::run("git_commands", git_commands);
}

#[test]
fn seeded_client_hello() {
    agentguard_plan::testing::fuzz::run("client_hello", client_hello);
}
