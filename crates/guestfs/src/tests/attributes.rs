//! Checks the modes, owners and times of unpacked entries.

use tar::{Archive, EntryType};

use agentguard_sys::fs::Owner;

use super::fixture::{LIMITS, RawStream, RoundTrip, stream};
use crate::pack::{Pack, pack};
use crate::unpack::{FileOwnership, Unpack, unpack};

const PRIVILEGED: &str =
    "mkdir -p in/shared; touch in/program; chmod 3777 in/shared; chmod 6777 in/program";

/// Returns an owner that this process may assign. Only root can assign one other than itself.
fn assignable_owner() -> Owner {
    match Owner::effective() {
        Owner { uid: 0, .. } => Owner {
            uid: 1234,
            gid: 5678,
        },
        current => current,
    }
}

fn ids(owner: Owner) -> String {
    format!("{}:{}", owner.uid, owner.gid)
}

#[test]
fn setuid_bits_survive_only_between_guests() {
    let trip = RoundTrip::new();
    trip.shell(PRIVILEGED);
    let stream = stream(&trip.path("in"));
    trip.receive(&stream).unwrap();
    assert_eq!(trip.list("out", "%P %m"), ["program 755", "shared 755"]);
    trip.send(FileOwnership::Guest(assignable_owner()), &stream)
        .unwrap();
    assert_eq!(trip.list("guest", "%P %m"), ["program 777", "shared 777"]);
    trip.send(FileOwnership::Preserve, &stream).unwrap();
    assert_eq!(trip.list("guest", "%P %m"), ["program 6777", "shared 3777"]);
}

#[test]
fn an_exported_archive_has_no_setuid_or_setgid_bits() {
    let trip = RoundTrip::new();
    trip.shell(PRIVILEGED);
    let job = Pack {
        export_as: Some("app".into()),
        ..Pack::new(&trip.path("in"), LIMITS)
    };
    let mut stream = Vec::new();
    pack(&job, &mut stream).unwrap();
    let mut archive = Archive::new(&stream[..]);
    let entries = archive.entries().unwrap().skip(1).map(|entry| {
        let entry = entry.unwrap();
        format!(
            "{} {:o}",
            entry.path().unwrap().display(),
            entry.header().mode().unwrap()
        )
    });
    assert_eq!(
        entries.collect::<Vec<_>>(),
        ["app/program 777", "app/shared 1777"]
    );
}

#[test]
fn a_private_file_on_the_node_stays_private_when_it_is_replaced() {
    let trip = RoundTrip::new();
    trip.shell("mkdir out; touch out/key; chmod 600 out/key");
    let stream = RawStream::with_top()
        .entry(EntryType::Regular, "top/key", 0o666, "new")
        .finish();
    trip.receive(&stream).unwrap();
    assert_eq!(trip.list("out", "%P %m %s"), ["key 600 3"]);
}

#[test]
fn the_owners_in_the_stream_are_used_only_between_guests() {
    let trip = RoundTrip::new();
    let [current, other] = [Owner::effective(), assignable_owner()].map(ids);
    trip.shell(&format!(
        "mkdir -p in/directory; touch in/file; ln -s file in/link; chown -hR {other} in"
    ));
    let stream = stream(&trip.path("in"));
    trip.receive(&stream).unwrap();
    assert_eq!(trip.list("out", "%U:%G"), [&*current; 3]);
    trip.send(FileOwnership::Guest(Owner::effective()), &stream)
        .unwrap();
    assert_eq!(trip.list("guest", "%U:%G"), [&*current; 3]);
    trip.send(FileOwnership::Preserve, &stream).unwrap();
    assert_eq!(trip.list("guest", "%U:%G"), [&*other; 3]);
}

#[test]
fn existing_entries_keep_their_owner_unless_ownership_is_taken() {
    let trip = RoundTrip::new();
    let [current, other] = [Owner::effective(), assignable_owner()].map(ids);
    trip.shell("mkdir -p guest/a; touch guest/b");
    let stream = RawStream::with_top()
        .directory("top/a")
        .file("top/b", "")
        .file("top/c", "")
        .finish();
    let owner = FileOwnership::Guest(assignable_owner());
    trip.send(owner, &stream).unwrap();
    assert_eq!(
        trip.list("guest", "%P %U:%G"),
        [
            format!("a {current}"),
            format!("b {current}"),
            format!("c {other}")
        ]
    );
    let job = Unpack {
        take_ownership: true,
        ..trip.job("guest")
    };
    unpack(&job, owner, &stream[..]).unwrap();
    assert_eq!(trip.list("guest", "%U:%G"), [&*other; 3]);
}

#[test]
fn the_target_of_a_link_keeps_its_owner() {
    let trip = RoundTrip::new();
    trip.shell("touch outside");
    let stream = RawStream::with_top()
        .symlink("top/link", "../outside")
        .finish();
    trip.send(FileOwnership::Guest(assignable_owner()), &stream)
        .unwrap();
    assert_eq!(trip.list("guest", "%U:%G"), [ids(assignable_owner())]);
    assert_eq!(
        trip.shell("stat -c %u:%g outside").trim(),
        ids(Owner::effective())
    );
}

#[test]
fn modification_times_are_kept_and_clamped_to_the_epoch() {
    let trip = RoundTrip::new();
    trip.shell("mkdir guest; touch -d @1000000000 guest/a; touch -d @-5 guest/b");
    trip.copy_out();
    assert_eq!(trip.shell("stat -c %Y out/a out/b"), "1000000000\n0\n");
}
