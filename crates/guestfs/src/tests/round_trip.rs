//! Checks that names, contents and links survive being packed and unpacked.

use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, PermissionsExt, symlink};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};

use proptest::prelude::*;

use agentguard_plan::testing::samples::seeded;
use agentguard_sys::dir::Dir;

use super::fixture::{LIMITS, RoundTrip, cause};
use super::strategies::any_tree;
use crate::pack::{Pack, measure, pack};

const GIT_NAMES: &[&[u8]] = &[
    b"a",
    b"b \n\xe9",
    b".git",
    b"HEAD",
    b"config",
    b"Config",
    b"hooks",
    b"commondir",
    b"config.from-guest",
    b"rebase-merge",
    b"head",
    b"index",
    &[b'n'; 120],
];

/// Returns the path of a control file that git would use, or of a symlink that points outside the
/// tree.
fn find_danger(path: &Path, root: &Path) -> Option<PathBuf> {
    let name = path.file_name().unwrap();
    let is_directory = path.symlink_metadata().unwrap().is_dir();
    let has_head = path
        .with_file_name("HEAD")
        .symlink_metadata()
        .is_ok_and(|head| !head.is_dir());
    let leads_out = path
        .canonicalize()
        .is_ok_and(|real| !real.starts_with(root));
    if leads_out
        || (name == ".git" && !is_directory)
        || (crate::git::is_control_file(name) && has_head)
    {
        return Some(path.into());
    }
    let entries = is_directory
        .then(|| path.read_dir().unwrap())
        .into_iter()
        .flatten();
    entries
        .into_iter()
        .find_map(|entry| find_danger(&entry.unwrap().path(), root))
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn an_untouched_tree_comes_back_identical(tree in any_tree(GIT_NAMES, &[0o775, 0o644, 0o664, 0o600, 0o777])) {
        let mut trip = RoundTrip::new();
        tree.write(&Dir::open(trip.path("")).unwrap(), "in".as_ref()).unwrap();
        if let Err(error) = trip.copy_in() {
            prop_assert!(error.to_string().contains("is a worktree"), "{error:#}");
            return Err(TestCaseError::reject("a .git link leads out of the tree"));
        }
        prop_assert_eq!(trip.copy_out(), Vec::<String>::new());
        prop_assert_eq!(trip.tree("out"), tree);
    }

    #[test]
    fn no_tree_from_a_guest_is_dangerous(tree in any_tree(GIT_NAMES, &[0o755, 0o644])) {
        let trip = RoundTrip::new();
        tree.write(&Dir::open(trip.path("")).unwrap(), "guest".as_ref()).unwrap();
        let notes = trip.copy_out();
        let out = trip.path("out").canonicalize().unwrap();
        prop_assert_eq!(find_danger(&out, &out), None);
        prop_assert_eq!(notes.is_empty(), trip.tree("out") == tree, "{:?}", notes);
    }
}

#[test]
fn an_original_link_or_mode_does_not_cover_a_changed_one() {
    let mut trip = RoundTrip::new();
    fs::create_dir(trip.path("in")).unwrap();
    symlink("/etc", trip.path("in/link")).unwrap();
    fs::write(trip.path("in/file"), "").unwrap();
    fs::set_permissions(trip.path("in/file"), Permissions::from_mode(0o664)).unwrap();
    trip.copy_in().unwrap();
    trip.shell("cd guest; chmod 777 file; ln -s link/passwd through; cp -P link twin");
    let notes = trip.copy_out();
    assert!(
        notes.len() == 2 && notes.iter().all(|note| note.contains("was left out")),
        "{notes:?}"
    );
    assert_eq!(
        trip.shell("cd out; ls; stat -c %a file"),
        "file\nlink\n755\n"
    );
    assert_eq!(
        fs::read_link(trip.path("out/link")).unwrap(),
        Path::new(OsStr::from_bytes(b"/etc"))
    );
}

#[test]
fn odd_names_and_long_link_targets_arrive_unchanged() {
    let trip = RoundTrip::new();
    let names: [&[u8]; 7] = [
        b"-rf",
        b"...",
        b" ",
        b"a\nb\x1b[2J",
        b"\xff\xfe",
        b"a\\b",
        &[b'n'; 255],
    ];
    let names = names.map(OsStr::from_bytes);
    let target = format!(".//{}/", "t".repeat(200));
    fs::create_dir(trip.path("guest")).unwrap();
    symlink(&target, trip.path("guest/link")).unwrap();
    for name in names {
        fs::write(trip.path("guest").join(name), name.as_bytes()).unwrap();
    }
    assert_eq!(trip.copy_out(), Vec::<String>::new());
    for name in names {
        assert_eq!(
            fs::read(trip.path("out").join(name)).unwrap(),
            name.as_bytes()
        );
    }
    assert_eq!(
        fs::read_link(trip.path("out/link")).unwrap().as_os_str(),
        &*target
    );
    assert_eq!(
        trip.path("out").read_dir().unwrap().count(),
        names.len() + 1
    );
}

#[test]
fn hard_links_arrive_as_separate_files_and_each_counts() {
    let trip = RoundTrip::new();
    trip.shell("mkdir guest; printf text >guest/a; ln guest/a guest/b");
    trip.copy_out();
    assert_eq!(
        trip.list("out", "%P links=%n size=%s"),
        ["a links=1 size=4", "b links=1 size=4"]
    );
    assert_eq!(
        measure(&Pack::new(&trip.path("guest"), LIMITS))
            .unwrap()
            .bytes,
        8
    );
}

#[test]
fn the_holes_of_a_sparse_file_arrive_as_zeros() {
    let trip = RoundTrip::new();
    let file = File::create(trip.path("guest")).unwrap();
    file.set_len(2 << 20).unwrap();
    file.write_all_at(b"data", 1 << 20).unwrap();
    trip.copy_out();
    let mut expected = vec![0; 2 << 20];
    expected[1 << 20..][..4].copy_from_slice(b"data");
    assert!(fs::read(trip.path("out")).unwrap() == expected);
}

#[test]
fn pipes_and_sockets_are_left_out_with_a_note() {
    let trip = RoundTrip::new();
    trip.shell("mkdir guest; touch guest/file; mkfifo guest/pipe");
    UnixListener::bind(trip.path("guest/socket")).unwrap();
    let mut stream = Vec::new();
    let stats = pack(&Pack::new(&trip.path("guest"), LIMITS), &mut stream).unwrap();
    let expected = ["guest/pipe", "guest/socket"].map(|name| {
        format!(
            "{} was left out: it is a pipe, a socket or a device",
            trip.path(name).display()
        )
    });
    assert_eq!(stats.notes, expected);
    trip.receive(&stream).unwrap();
    assert_eq!(trip.list("out", "%P"), ["file"]);
}

#[test]
fn a_pipe_is_refused_as_the_source() {
    let trip = RoundTrip::new();
    trip.shell("mkfifo guest");
    let error = cause(measure(&Pack::new(&trip.path("guest"), LIMITS)));
    assert!(
        error.ends_with("it is neither a file nor a directory"),
        "{error}"
    );
}
