//! Which hosts the proxy finds in a request body, and which bodies it refuses outright.

use std::io::Write;

use hyper::header::{CONTENT_ENCODING, CONTENT_TYPE, HeaderMap};

use super::relay_requests::gzip;
use crate::relay::buffer::MAX_BODY;
use crate::relay::provider::Provider::{self, Anthropic, Gemini, OpenAi};
use crate::relay::{fields, hosts, payload};

/// Returns the hosts separated by spaces, or "refused".
fn outcome(provider: Provider, json: &str) -> String {
    assert!(
        serde_json::from_str::<serde::de::IgnoredAny>(json).is_ok(),
        "{json}"
    );
    fields::named_hosts(provider, json.as_bytes())
        .map_or("refused".into(), |it| it.into_entries().join(" "))
}

fn assert_outcomes(expected: &str, cases: &[(Provider, &str)]) {
    for (provider, json) in cases {
        assert_eq!(
            outcome(*provider, &json.replace("URL", r#""https://a.example/x""#)),
            expected,
            "{json}"
        );
    }
}

#[test]
#[rustfmt::skip]
fn fields_that_the_api_fetches_are_found() {
    assert_outcomes("a.example:443", &[
        (Anthropic, r#"{"mcp_servers":[{"type":"url","url":URL}]}"#),
        (Anthropic, r#"{"messages":[{"content":[{"type":"image","source":{"type":"url","url":URL}}]}]}"#),
        (Anthropic, r#"{"messages":[{"content":[{"type":"tool_result","content":[{"source":{"url":URL}}]}]}]}"#),
        (Anthropic, r#"{"requests":[{"params":{"mcp_servers":[{"url":URL}]}}]}"#),
        (Anthropic, r#"{"mcp_servers":[{"url":URL}],"mcp_servers":[]}"#),
        (Anthropic, r#"{"mcp_servers":[{"url":null,"url":URL,"url":""}]}"#),
        (Anthropic, r#"{"mcp\u005fservers":[{"\u0075rl":"https:\/\/\u0061.example"}]}"#),
        (Anthropic, "{ \"system\" : \"\\\\\" ,\n\"n\" : 1 , \"mcp_servers\" : [ { \"Url\" : URL } ] }"),
        (OpenAi, r#"{"tools":[{"type":"mcp","server_url":URL,"connector_id":null}]}"#),
        (OpenAi, r#"{"input":[{"content":[{"type":"input_file","file_url":URL}]}]}"#),
        (OpenAi, r#"{"input":[{"type":"function_call_output","output":[{"image_url":URL}]}]}"#),
        (OpenAi, r#"{"input":[{"type":"additional_tools","tools":[{"server_url":URL}]}]}"#),
        (OpenAi, r#"{"messages":[{"content":[{"image_url":{"url":URL}}]}]}"#),
        (OpenAi, r#"{"prompt":{"variables":{"parameters":{"image_url":URL}}}}"#),
        (OpenAi, r#"{"images":[{"image_url":URL}]}"#),
        (OpenAi, r#"{"commands":{"open":[{"ref_id":"turn0search0"},{"ref_id":URL}]}}"#),
        (OpenAi, r#"{"input":[{"type":"code_interpreter_call","outputs":[{"type":"image","url":URL}]}]}"#),
        (Gemini, r#"{"contents":[{"parts":[{"fileData":{"fileUri":URL}}]}]}"#),
        (Gemini, r#"{"contents":{"parts":{"function_response":{"parts":[{"file_data":{"file_uri":URL}}]}}}}"#),
        (Gemini, r#"{"tools":[{"mcpServers":[{"streamableHttpTransport":{"url":URL}}]}]}"#),
        (Gemini, r#"{"batch":{"webhookConfig":{"uris":[URL]}}}"#),
    ]);
}

#[test]
#[rustfmt::skip]
fn text_schemas_and_records_are_not_searched() {
    assert_outcomes("", &[
        (Anthropic, r#"{"system":URL,"messages":[{"content":"{\"mcp_servers\":[{\"url\":\"x\"}]} \ud83d"}]}"#),
        (Anthropic, r#"{"messages":[{"content":[{"type":"tool_use","input":{"source":{"url":URL},"é":1}}]}]}"#),
        (Anthropic, r#"{"tools":[{"name":"web_fetch","input_schema":{"url":URL},"input_examples":[{"url":URL}]}]}"#),
        (Anthropic, r#"{"tools":[{"type":"web_search_20250305","allowed_domains":["b.example"]}]}"#),
        (Anthropic, r#"{"messages":[{"content":[{"citations":[{"url":URL}]},{"content":[{"url":URL}]}]}]}"#),
        (Anthropic, r#"{"messages":[{"content":[{"type":"web_fetch_tool_result","content":{"url":URL}}]}]}"#),
        (OpenAi, r#"{"tools":[{"type":"web_search"},{"parameters":{"url":URL}}],"metadata":{"url":URL}}"#),
        (OpenAi, r#"{"input":[{"action":{"url":URL}},{"content":[{"annotations":[{"url":URL}]}]}]}"#),
        (OpenAi, r#"{"input":[{"content":[{"image_url":"data:image/png;base64,AA"}]}]}"#),
        (OpenAi, r#"{"tools":[{"container":{"network_policy":{"type":"disabled"}}}]}"#),
        (Gemini, r#"{"contents":[{"parts":[{"functionCall":{"args":{"urlContext":{},"url":URL}}}]}]}"#),
        (Gemini, r#"{"tools":[{"googleSearch":{}},{"functionDeclarations":[{"parameters":{"url":URL}}]}]}"#),
        (Gemini, r#"{"fileUri":"https://generativelanguage.googleapis.com/v1beta/files/abc-1"}"#),
    ]);
}

#[test]
#[rustfmt::skip]
fn tools_that_fetch_any_url_are_refused() {
    assert_outcomes("refused", &[
        (Anthropic, r#"{"tools":[{"type":"web_fetch_20250910"}]}"#),
        (Anthropic, r#"{"tools":[{"type":"web\u005ffetch_20990101","type":"custom"}]}"#),
        (Anthropic, r#"{"tools":[{"type":"web_fetch_20250910","allowed_domains":[]}]}"#),
        (Anthropic, r#"{"tools":[{"type":"web_fetch_20250910","allowed_domains":["*"]}]}"#),
        (Anthropic, r#"{"tools":[{"type":"web_fetch_20250910","allowedDomains":["a.example"]}]}"#),
        (Anthropic, r#"{"tools":[{"type":"web_fetch_1","allowed_domains":null,"allowed_domains":["a.example"]}]}"#),
        (Anthropic, r#"{"messages":[{"content":[{"tool":{"definition":{"type":"web_fetch_20260318"}}}]}]}"#),
        (Anthropic, r#"{"toolſ":[]}"#),
        (OpenAi, r#"{"tools":[{"type":"mcp","connector_id":"connector_gmail"}]}"#),
        (OpenAi, r#"{"tools":[{"type":"mcp","tunnel_id":"a"}]}"#),
        (OpenAi, r#"{"tools":[{"environment":{"network_policy":{"type":"open"}}}]}"#),
        (OpenAi, r#"{"input_file_id":"file-1"}"#),
        (Gemini, r#"{"tools":[{"url_context":{}}]}"#),
        (Gemini, r#"{"tools":[{"type":"url_context"}]}"#),
        (Gemini, r#"{"batch":{"inputConfig":{"requests":{"requests":[{"request":{"tools":{"urlContext":{}}}}]}}}}"#),
        (Gemini, r#"{"batch":{"input_config":{"file_name":"files/a"}}}"#),
        (Gemini, r#"{"fileUri":"gs://bucket/a"}"#),
    ]);
    assert_outcomes("*.a.example:443 a.example:443", &[
        (Anthropic, r#"{"tools":[{"allowed_domains":["a.example/docs"],"type":"web_fetch_20250910"}]}"#),
        (OpenAi, r#"{"tools":[{"container":{"network_policy":{"allowed_domains":["a.example"]}}}]}"#),
    ]);
}

#[test]
fn ambiguous_urls_are_rejected() {
    assert_eq!(
        hosts::authority("HTTP://A.Example./@b"),
        Some(("a.example".into(), 80))
    );
    assert_eq!(
        hosts::authority("https://a.example:8443?b"),
        Some(("a.example".into(), 8443))
    );
    for url in [
        "https://a.example@b.example/",
        "https://a.example:443@b.example/",
        "https://b.example\\@a.example/",
        "https://b.example\\.a.example/",
        "https://a.example#@b.example/",
        "https://b.example%2f.a.example/",
        "https://a.example\u{3002}b.example/",
        "https://a.exa\tmple/",
        "https://a.example:+443/",
        "https:///a.example/",
        "https:a.example",
        " https://a.example/",
        "//a.example/",
        "ftp://a.example/",
        "https://203.0.113.1/",
        "https://0xcb007101/",
        "https://[2001:db8::1]/",
    ] {
        assert_eq!(hosts::authority(url), None, "{url}");
    }
}

#[test]
fn only_structural_nesting_and_the_number_of_hosts_are_limited() {
    let nested = format!("{}{}", "[".repeat(100_000), "]".repeat(100_000));
    assert_eq!(outcome(OpenAi, &nested), "refused");
    assert_eq!(
        outcome(OpenAi, &format!(r#"{{"parameters":{nested}}}"#)),
        ""
    );
    let urls: Vec<_> = (0..129).map(|n| format!("https://a{n}.example")).collect();
    assert_eq!(
        outcome(Gemini, &serde_json::json!({ "uris": urls }).to_string()),
        "refused"
    );
}

/// Returns the number of hosts, or the status of the refusal.
fn inspect(encoding: &str, content_type: &str, body: &[u8]) -> Result<usize, u16> {
    let headers = [(CONTENT_ENCODING, encoding), (CONTENT_TYPE, content_type)];
    let headers: HeaderMap = headers
        .into_iter()
        .map(|(name, value)| (name, value.parse().unwrap()))
        .collect();
    let hosts =
        payload::named_hosts(OpenAi, &headers, body).map_err(|refusal| refusal.status.as_u16())?;
    Ok(hosts.into_entries().len())
}

const JSON: &[u8] = br#"{"image_url":"https://a.example/?a=b"}"#;

#[test]
fn a_body_is_decoded_completely_or_refused() {
    let mut zlib = flate2::write::ZlibEncoder::new(Vec::new(), flate2::Compression::fast());
    zlib.write_all(JSON).unwrap();
    let zlib = zlib.finish().unwrap();
    let bomb = gzip(&vec![b' '; 1 << 20]).repeat(4 * (MAX_BODY >> 20));
    for (encoding, body, expected) in [
        ("GZIP", gzip(JSON), Ok(1)),
        ("gzip", [gzip(&JSON[..9]), gzip(&JSON[9..])].concat(), Ok(1)),
        ("deflate", zlib.clone(), Ok(1)),
        ("zstd", zstd::encode_all(JSON, 1).unwrap(), Ok(1)),
        ("gzip", [gzip(b"{}"), gzip(JSON)].concat(), Err(403)),
        ("deflate", [&zlib, JSON].concat(), Err(400)),
        ("gzip", JSON.into(), Err(400)),
        ("gzip", bomb, Err(413)),
        ("br", JSON.into(), Err(415)),
        ("gzip, gzip", gzip(&gzip(JSON)), Err(415)),
        ("", gzip(JSON), Err(403)),
        ("", b"{'image_url':NaN}".into(), Err(403)),
        (
            "",
            JSON.iter().flat_map(|byte| [*byte, 0]).collect(),
            Err(403),
        ),
    ] {
        assert_eq!(
            inspect(encoding, "application/json", &body),
            expected,
            "{encoding} {expected:?}"
        );
    }
}

#[test]
fn a_content_type_cannot_hide_a_field() {
    let form = |disposition: &str| {
        format!(
            "--b\r\nContent-Disposition: form-data; {disposition}\r\n\r\nhttps://a.example\r\n--b--\r\n"
        )
    };
    let multipart = "multipart/form-data; boundary=b";
    for (content_type, body, expected) in [
        ("application/json; charset=UTF-8", JSON.into(), Ok(1)),
        ("application/json; charset=utf-7", JSON.into(), Err(415)),
        ("application/x-protobuf", JSON.into(), Err(415)),
        ("application/x-www-form-urlencoded", JSON.into(), Err(415)),
        ("application/x-www-form-urlencoded", b"{}".to_vec(), Ok(0)),
        (multipart, JSON.into(), Err(403)),
        (multipart, form(r#"name="prompt""#).into(), Ok(0)),
        (
            multipart,
            form(r#"name="image[]"; filename="url.png""#).into(),
            Ok(0),
        ),
        (
            multipart,
            form(r#"name="images[][image_url]""#).into(),
            Err(403),
        ),
        (multipart, form(r#"name="tools[0][type]""#).into(), Err(403)),
        (multipart, form(r#"name="connector_id""#).into(), Err(403)),
        (
            multipart,
            form(r#"name="a"; name="image_url""#).into(),
            Err(403),
        ),
        (multipart, form("name*=utf-8''image_ur%6c").into(), Err(403)),
    ] {
        assert_eq!(
            inspect("", content_type, &body),
            expected,
            "{}",
            String::from_utf8_lossy(&body)
        );
    }
}

#[test]
fn geminis_query_cannot_carry_fields() {
    let check =
        |query: &str| Gemini.check_uri(&format!("/v1beta/models/m:x?{query}").parse().unwrap());
    assert!(check("alt=sse&%24alt=json").is_ok());
    assert!(check("alt=sse&contents.parts.fileData.fileUri=a").is_err());
}

#[test]
fn geminis_upload_sessions_are_refused() {
    let uri = "/upload/v1beta/files?upload_id=a".parse().unwrap();
    assert!(!Gemini.is_exempt(&uri, &HeaderMap::new()));
    assert!(
        Gemini
            .check_uri(&uri)
            .unwrap_err()
            .contains("another account")
    );
}
