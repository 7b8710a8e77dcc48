//! Checks that the sender and the receiver each enforce the limits of a transfer.

use std::fs::{self, File};
use std::io;
use std::path::Path;

use tar::{Builder, EntryType, Header};

use super::fixture::{LIMITS, RawStream, RoundTrip, cause};
use crate::limits::{MAX_DEPTH, MAX_ENTRIES, TransferLimits, TransferStats};
use crate::originals::Originals;
use crate::pack::{Pack, measure, pack};
use crate::unpack::{Unpack, unpack_on_node};

fn receive_two_files(trip: &RoundTrip, limits: TransferLimits) -> anyhow::Result<TransferStats> {
    let stream = RawStream::with_top()
        .file("top/a", "12345")
        .file("top/b", "12345")
        .finish();
    let job = Unpack {
        limits,
        ..trip.job("out")
    };
    unpack_on_node(&job, "/srv".as_ref(), &Originals::default(), &stream[..])
}

#[test]
fn the_sender_counts_holes_and_writes_nothing_if_the_tree_is_too_large() {
    let trip = RoundTrip::new();
    let job = Pack::new(&trip.path("sparse"), LIMITS);
    let file = File::create(trip.path("sparse")).unwrap();
    file.set_len(LIMITS.max_bytes).unwrap();
    assert_eq!(measure(&job).unwrap().bytes, LIMITS.max_bytes);
    file.set_len(LIMITS.max_bytes + 1).unwrap();
    let mut stream = Vec::new();
    let error = cause(pack(&job, &mut stream));
    assert!(
        error.starts_with("the data is larger than 1024 MiB"),
        "{error}"
    );
    assert!(stream.is_empty());
}

#[test]
fn the_receiver_stops_before_the_file_that_exceeds_the_size_limit() {
    let trip = RoundTrip::new();
    let limits = |max_bytes| TransferLimits {
        max_bytes,
        ..LIMITS
    };
    let error = cause(receive_two_files(&trip, limits(9)));
    assert!(error.starts_with("the data is larger than"), "{error}");
    assert_eq!(trip.list("out", "%P"), ["a"]);
    assert_eq!(receive_two_files(&trip, limits(10)).unwrap().bytes, 10);
    assert_eq!(trip.list("out", "%P"), ["a", "b"]);
}

#[test]
fn each_entry_counts_against_the_free_space() {
    let trip = RoundTrip::new();
    let limits = |bytes| TransferLimits {
        free_space: Some(bytes),
        ..LIMITS
    };
    let needed = 3 * (16 << 10) + 10;
    let error = cause(receive_two_files(&trip, limits(needed - 1)));
    assert!(
        error.starts_with("the copy would leave less than 5%"),
        "{error}"
    );
    assert_eq!(trip.list("out", "%P"), ["a"]);
    assert_eq!(receive_two_files(&trip, limits(needed)).unwrap().entries, 3);
}

#[test]
fn the_number_of_entries_is_limited() {
    let mut stats = TransferStats::default();
    for _ in 0..MAX_ENTRIES {
        stats.add(0, LIMITS).unwrap();
    }
    assert!(cause(stats.add(0, LIMITS)).starts_with("the tree has more than 500000 files"));
}

#[test]
fn too_many_notes_fail_the_transfer_instead_of_being_dropped() {
    let mut stats = TransferStats::default();
    let long = "x".repeat(4 << 20);
    stats.note(Path::new("a"), &long).unwrap();
    assert!(cause(stats.note(Path::new("b"), &long)).contains("exceeds 6 MiB"));
}

#[test]
fn the_sender_refuses_a_tree_that_is_too_deep() {
    let trip = RoundTrip::new();
    let deepest = "d/".repeat(MAX_DEPTH - 1);
    fs::create_dir_all(trip.path("guest").join(&deepest)).unwrap();
    trip.copy_out();
    assert!(trip.path("out").join(&deepest).is_dir());
    fs::create_dir(trip.path("guest").join(deepest).join("d")).unwrap();
    assert_eq!(
        cause(measure(&Pack::new(&trip.path("guest"), LIMITS))),
        "the tree is more than 200 directories deep"
    );
}

#[test]
fn the_receiver_refuses_a_stream_that_is_too_deep() {
    let trip = RoundTrip::new();
    let mut archive = Builder::new(Vec::new());
    for depth in 0..=MAX_DEPTH + 1 {
        let mut header = Header::new_gnu();
        header.set_entry_type(EntryType::Directory);
        header.set_mode(0o755);
        header.set_size(0);
        let path = format!("top{}", "/d".repeat(depth));
        archive.append_data(&mut header, path, io::empty()).unwrap();
    }
    assert_eq!(
        cause(trip.receive(&archive.into_inner().unwrap())),
        "the stream has a bad path"
    );
    assert_eq!(trip.list("out", "%y").len(), MAX_DEPTH);
}

#[test]
fn the_sender_refuses_a_path_that_is_too_long() {
    let trip = RoundTrip::new();
    let name = "n".repeat(250);
    // The tree is built from the inside out, because no system call accepts its full path.
    trip.shell(&format!(
        "mkdir guest; for level in $(seq 17); do mkdir outer; mv guest outer/{name}; mv outer guest; done"
    ));
    assert_eq!(
        cause(measure(&Pack::new(&trip.path("guest"), LIMITS))),
        "the tree has a path of more than 4096 bytes"
    );
}
