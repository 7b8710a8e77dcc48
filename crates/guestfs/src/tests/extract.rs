//! Checks the extraction of tar archives that other programs have written.

use tar::EntryType;

use agentguard_sys::fs::Owner;

use super::fixture::{LIMITS, RawStream, RoundTrip, cause};
use crate::extract::{Extract, extract};
use crate::limits::TransferStats;

fn extract_in_guest(trip: &RoundTrip, archive: &[u8]) -> anyhow::Result<TransferStats> {
    let job = Extract {
        path: trip.path("guest").into(),
        limits: LIMITS,
    };
    extract(&job, Owner::effective(), archive)
}

#[test]
fn hard_links_are_kept_but_devices_and_setuid_bits_are_not() {
    let trip = RoundTrip::new();
    let archive = RawStream::default()
        .entry(EntryType::Regular, "./program", 0o6755, "text")
        .entry(EntryType::Link, "twin", 0o6755, "program")
        .entry(EntryType::Char, "device", 0o666, "")
        .finish();
    let notes = extract_in_guest(&trip, &archive).unwrap().notes;
    let device = trip.path("guest/device");
    assert_eq!(
        notes,
        [format!(
            "{} was left out: it is a pipe or a device",
            device.display()
        )]
    );
    assert_eq!(
        trip.list("guest", "%P %m %n"),
        ["program 755 2", "twin 755 2"]
    );
}

#[test]
fn an_absolute_path_is_extracted_below_the_destination() {
    let trip = RoundTrip::new();
    let outside = trip.path("outside");
    let outside = outside.to_str().unwrap();
    extract_in_guest(&trip, &RawStream::default().file(outside, "text").finish()).unwrap();
    assert_eq!(trip.read(&format!("guest{outside}")), "text");
    assert_eq!(trip.shell("ls"), "guest\n");
}

#[test]
fn a_parent_component_is_refused() {
    let trip = RoundTrip::new();
    let archive = RawStream::default().file("../outside", "").finish();
    assert_eq!(
        cause(extract_in_guest(&trip, &archive)),
        "the archive's entry ../outside has `..` in its path"
    );
    assert_eq!(trip.shell("ls"), "");
}

#[test]
fn input_that_is_not_an_archive_is_refused() {
    for input in [&b""[..], b"short", &[b'x'; 2048]] {
        assert_eq!(
            cause(extract_in_guest(&RoundTrip::new(), input)),
            "the input is not a complete, uncompressed tar archive"
        );
    }
}
