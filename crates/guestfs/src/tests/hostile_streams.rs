//! Checks that a damaged or forged stream cannot write outside the destination.

use tar::EntryType;

use agentguard_sys::fs::Owner;

use super::fixture::{BLOCK, RawStream, RoundTrip, cause};
use crate::unpack::FileOwnership;

/// Creates both destinations, and the file `outside/file` that no stream may touch.
fn with_outside_file() -> RoundTrip {
    let trip = RoundTrip::new();
    trip.shell("mkdir out guest outside; printf original >outside/file");
    trip
}

fn assert_outside_is_untouched(trip: &RoundTrip) {
    assert_eq!(trip.shell("ls"), "guest\nout\noutside\n");
    assert_eq!(trip.list("outside", "%P"), ["file"]);
    assert_eq!(trip.read("outside/file"), "original");
}

/// Asserts that both kinds of receiver fail with `error`, and leave these names and types behind.
fn assert_refused(trip: &RoundTrip, stream: &[u8], error: &str, remaining: &[&str]) {
    assert_eq!(trip.errors(stream), [error; 2]);
    for destination in ["out", "guest"] {
        assert_eq!(trip.list(destination, "%P %y"), remaining, "{destination}");
    }
    assert_outside_is_untouched(trip);
}

#[test]
fn a_parent_component_is_refused() {
    for path in ["top/..", "top/../outside/file", "top/a/../../outside/file"] {
        let stream = RawStream::with_top()
            .directory("top/a")
            .file(path, "forged")
            .finish();
        assert_refused(
            &with_outside_file(),
            &stream,
            "the stream has a bad path",
            &["a d"],
        );
    }
}

#[test]
fn a_path_that_is_not_below_the_top_is_refused() {
    let trip = with_outside_file();
    let absolute = trip.path("outside/file");
    for path in [
        absolute.to_str().unwrap(),
        "../outside/file",
        "outside/file",
        "topmost",
    ] {
        let stream = RawStream::with_top().file(path, "forged").finish();
        assert_refused(&trip, &stream, "prefix not found", &[]);
    }
}

#[test]
fn a_stream_must_start_with_its_only_top_entry() {
    for stream in [
        RawStream::default().file("top/a", ""),
        RawStream::with_top().directory("top"),
    ] {
        assert_refused(
            &with_outside_file(),
            &stream.finish(),
            "the stream has a bad path",
            &[],
        );
    }
}

#[test]
fn an_entry_without_its_directory_is_refused() {
    let stream = RawStream::with_top().file("top/missing/file", "").finish();
    assert_refused(
        &with_outside_file(),
        &stream,
        "the stream is out of order",
        &[],
    );
}

#[test]
fn hard_links_devices_and_pipes_are_refused() {
    for (kind, target) in [
        (EntryType::Link, "../outside/file"),
        (EntryType::Char, ""),
        (EntryType::Block, ""),
        (EntryType::Fifo, ""),
    ] {
        let stream = RawStream::with_top()
            .entry(kind, "top/entry", 0o666, target)
            .finish();
        let error = "it is neither a file, a directory nor a link";
        assert_refused(&with_outside_file(), &stream, error, &[]);
    }
}

#[test]
fn a_link_in_the_stream_is_not_followed() {
    let trip = with_outside_file();
    let stream = RawStream::with_top()
        .symlink("top/link", "../outside")
        .file("top/link/file", "forged")
        .finish();
    assert_eq!(trip.errors(&stream), ["the stream is out of order"; 2]);
    assert!(trip.list("out", "%P").is_empty());
    assert_eq!(trip.list("guest", "%P %l"), ["link ../outside"]);
    assert_outside_is_untouched(&trip);
}

#[test]
fn a_link_to_a_directory_in_the_destination_is_not_followed() {
    let trip = with_outside_file();
    trip.shell("ln -s ../outside out/link; ln -s ../outside guest/link");
    let stream = RawStream::with_top()
        .directory("top/link")
        .file("top/link/file", "forged")
        .finish();
    assert_refused(
        &trip,
        &stream,
        "it exists, and is not a directory",
        &["link l"],
    );
}

#[test]
fn links_to_a_file_in_the_destination_are_replaced() {
    let trip = with_outside_file();
    trip.shell(
        "for to in out guest; do ln -s ../outside/file $to/soft; ln outside/file $to/hard; done",
    );
    let stream = RawStream::with_top()
        .file("top/hard", "new")
        .file("top/soft", "new")
        .finish();
    trip.receive(&stream).unwrap();
    trip.send(FileOwnership::Guest(Owner::effective()), &stream)
        .unwrap();
    for destination in ["out", "guest"] {
        assert_eq!(trip.list(destination, "%P %y %s"), ["hard f 3", "soft f 3"]);
    }
    assert_outside_is_untouched(&trip);
}

#[test]
fn a_file_does_not_replace_a_directory() {
    let trip = with_outside_file();
    trip.shell("mkdir out/a guest/a");
    let stream = RawStream::with_top().file("top/a", "").finish();
    assert_refused(&trip, &stream, "it exists, and is a directory", &["a d"]);
}

#[test]
fn a_truncated_stream_keeps_the_old_file_and_leaves_no_partial_one() {
    let stream = RawStream::with_top().file("top/a", "new content").finish();
    for (length, error) in [
        (BLOCK + 100, "failed to read entire block"),
        (2 * BLOCK, "the stream is truncated"),
        (2 * BLOCK + 3, "the stream is truncated"),
    ] {
        let trip = with_outside_file();
        trip.shell("printf old | tee out/a guest/a");
        assert_refused(&trip, &stream[..length], error, &["a f"]);
        assert_eq!([trip.read("out/a"), trip.read("guest/a")], ["old"; 2]);
    }
}

#[test]
fn a_truncated_stream_leaves_no_repository_that_git_would_use() {
    let trip = RoundTrip::new();
    let stream = RawStream::with_top()
        .directory("top/.git")
        .file("top/.git/HEAD", "ref: refs/heads/main\n")
        .file("top/.git/config", "[core]\n")
        .file("top/last", "content")
        .finish();
    assert_eq!(
        cause(trip.receive(&stream[..7 * BLOCK])),
        "the stream is truncated"
    );
    assert_eq!(trip.list("out/.git", "%.18P"), ["agentguard-partial"; 2]);
}

#[test]
fn a_damaged_header_is_refused() {
    let mut stream = RawStream::with_top().file("top/a", "").finish();
    stream[BLOCK] ^= 1;
    assert_refused(
        &with_outside_file(),
        &stream,
        "archive header checksum mismatch",
        &[],
    );
}
