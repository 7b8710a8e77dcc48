//! Round-trip tests for copying trees in and out of a guest, using temporary directories and the
//! real git.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fs::{self, Permissions};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;

use proptest::prelude::*;
use tempfile::TempDir;

use agentguard_plan::model::text::escape_line;
use agentguard_plan::testing::samples::seeded;
use agentguard_sys::dir::Dir;
use agentguard_sys::fs::Owner;

use crate::limits::TransferLimits;
use crate::originals::Originals;
use crate::pack::{Pack, pack};
use crate::patch::{self, Patch};
use crate::saved::SavedEntry;
use crate::unpack::{FileOwnership, Unpack, unpack, unpack_on_node};

const LIMITS: TransferLimits = TransferLimits {
    max_bytes: 1 << 30,
    room: None,
};
/// The tree's path in the simulated guest.
const IN_GUEST: &str = "/srv/app";

/// A temporary directory with the trees `in`, `guest` and `out`.
struct RoundTrip {
    directory: TempDir,
    originals: Originals,
}

fn stream(path: &Path) -> Vec<u8> {
    let mut stream = Vec::new();
    pack(&Pack::new(path, LIMITS), &mut stream).unwrap();
    stream
}

impl RoundTrip {
    fn new() -> Self {
        Self {
            directory: tempfile::tempdir().unwrap(),
            originals: Originals::default(),
        }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    fn job(&self, name: &str) -> Unpack {
        Unpack {
            path: self.path(name).into(),
            name: None,
            limits: LIMITS,
            take_ownership: false,
        }
    }

    fn shell(&self, script: &str) -> String {
        let mut shell = Command::new("sh");
        shell
            .args(["-ec", script])
            .current_dir(self.path(""))
            .env_clear()
            .env("PATH", "/usr/bin:/bin");
        let config =
            "[user]\nname = a\nemail = a@example.org\n[protocol \"file\"]\nallow = always\n";
        fs::write(self.path(".gitconfig"), config).unwrap();
        let output = shell.env("HOME", self.path("")).output().unwrap();
        assert!(
            output.status.success(),
            "{script}: {}",
            String::from_utf8_lossy(&output.stderr)
        );
        String::from_utf8_lossy(&output.stdout).into_owned()
    }

    fn copy_in(&mut self) -> anyhow::Result<()> {
        self.originals.add(&self.path("in"), IN_GUEST.as_ref())?;
        let owner = FileOwnership::Guest(Owner::effective());
        unpack(&self.job("guest"), owner, &stream(&self.path("in"))[..]).map(drop)
    }

    /// Unpacks `stream` on the node, and returns the transfer's notes.
    fn receive(&self, stream: &[u8]) -> anyhow::Result<Vec<String>> {
        Ok(unpack_on_node(&self.job("out"), IN_GUEST.as_ref(), &self.originals, stream)?.notes)
    }

    fn copy_out(&self) -> Vec<String> {
        self.receive(&stream(&self.path("guest"))).unwrap()
    }

    fn tree(&self, name: &str) -> SavedEntry {
        SavedEntry::read(&Dir::open(self.path("")).unwrap(), name.as_ref(), &mut {
            u64::MAX
        })
        .unwrap()
        .unwrap()
    }
}

fn any_tree(
    names: &'static [&'static [u8]],
    modes: &'static [u32],
) -> impl Strategy<Value = SavedEntry> {
    let name = move || prop::sample::select(names).prop_map(|name| OsString::from_vec(name.into()));
    let target_parts: &[&[u8]] = &[
        b"..",
        b"../",
        b"./",
        b"/",
        b"//",
        b"a",
        b"/srv/app/",
        b"\xff",
        &[b'x'; 60],
    ];
    let content_parts: &[&[u8]] = &[
        b"a\n", b"b\n", b"c", b"\r\n", b"\r", b"\0", b"\xff", b"\x1b[2J", b"-- \n",
    ];
    let joined = |parts: &[&'static [u8]], count| {
        prop::collection::vec(prop::sample::select(parts.to_vec()), count)
            .prop_map(|parts| parts.concat())
    };
    let leaf = prop_oneof![
        3 => (prop::sample::select(modes), joined(content_parts, 0..5))
            .prop_map(|(mode, content)| SavedEntry::File { mode, content }),
        1 => joined(target_parts, 1..6).prop_map(|target| SavedEntry::Link(OsString::from_vec(target))),
    ];
    let directory = move |entries: BTreeMap<_, _>| SavedEntry::Directory {
        mode: modes[0],
        entries,
    };
    let entry = leaf.prop_recursive(3, 40, 6, move |inner| {
        prop::collection::btree_map(name(), inner, 0..6).prop_map(directory)
    });
    prop::collection::btree_map(name(), entry, 0..7).prop_map(directory)
}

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
const PLAIN_NAMES: &[&[u8]] = &[b"a", b"b", b"c d", b"\"q\\", b"\n\xe9\x1b"];

/// Removes empty directories, which a patch cannot represent.
fn without_empty_directories(tree: SavedEntry) -> Option<SavedEntry> {
    let SavedEntry::Directory { mode, entries } = tree else {
        return Some(tree);
    };
    let entries: BTreeMap<_, _> = entries
        .into_iter()
        .filter_map(|(name, entry)| Some((name, without_empty_directories(entry)?)))
        .collect();
    (!entries.is_empty()).then_some(SavedEntry::Directory { mode, entries })
}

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

proptest! {
    #![proptest_config(seeded(100))]

    #[test]
    fn git_applies_a_patch_byte_for_byte(
        old in any_tree(PLAIN_NAMES, &[0o755, 0o644]),
        new in any_tree(PLAIN_NAMES, &[0o755, 0o644]),
    ) {
        let trip = RoundTrip::new();
        let holder = Dir::open(trip.path("")).unwrap();
        let [old, new] = [old, new].map(without_empty_directories);
        for (name, tree) in [("old", &old), ("new", &new)] {
            let empty = SavedEntry::Directory { mode: 0o755, entries: BTreeMap::new() };
            tree.as_ref().unwrap_or(&empty).write(&holder, name.as_ref()).unwrap();
        }
        let roots = ["old", "new"].map(|name| Dir::open(trip.path(name)).unwrap());
        let mut text = Vec::new();
        let job = Patch { path: "/".into(), has_binary_data: true };
        prop_assert_eq!(patch::write([&roots[0], &roots[1]], &job, &mut text).unwrap(), None);
        prop_assert!(str::from_utf8(&text).unwrap().lines().all(|line| escape_line(line) == line));
        fs::write(trip.path("patch"), &text).unwrap();
        trip.shell("umask 022; cd old; git apply --allow-empty --whitespace=nowarn ../patch || { cat ../patch >&2; false; }");
        prop_assert_eq!(without_empty_directories(trip.tree("old")), new);
    }
}

const SUPERPROJECT: &str = "git init -q --object-format=sha256 lib; echo old >lib/code; git -C lib add .; git -C lib commit -qm lib
    git init -q --object-format=sha256 in; cd in; git submodule -q add ../lib lib; git commit -qm app; git config my.own setting";

#[test]
fn a_repository_with_a_submodule_keeps_working_and_gets_its_own_config_back() {
    let mut trip = RoundTrip::new();
    trip.shell(SUPERPROJECT);
    trip.copy_in().unwrap();
    trip.shell(
        "cd guest; echo new >lib/code; git -C lib commit -qam work
         for repository in . lib; do git -C $repository config core.fsmonitor 'touch $HOME/hacked'; done
         echo 'touch $HOME/hacked' >.git/hooks/post-index-change; chmod +x .git/hooks/post-index-change",
    );
    assert_eq!(trip.copy_out().len(), 3);
    let seen = trip.shell(
        "cd out; git status --short; git config my.own; git -C lib log -1 --format=%s; git fsck",
    );
    assert_eq!(seen, " M lib\nsetting\nwork\n");
    assert!(!trip.path("hacked").exists());
    trip.shell("cd guest; git status; test -e ../hacked");
}

#[test]
fn a_repository_that_the_guest_made_is_usable_without_its_config() {
    let trip = RoundTrip::new();
    trip.shell(&format!("{SUPERPROJECT}; cd ..; mv in guest"));
    trip.copy_out();
    assert_eq!(
        trip.shell("cd out; git status --short; git -C lib log --format=%s; ! git config my.own"),
        "lib\n"
    );
}

#[test]
fn a_repository_that_needs_files_outside_the_tree_is_refused() {
    for script in [
        "git -C app worktree add -q ../in",
        "git clone -q --shared app in",
        "mkdir in; ln -s ../app/.git in/.git",
    ] {
        let mut trip = RoundTrip::new();
        trip.shell(&format!(
            "git init -q app; git -C app commit -q --allow-empty -m one; {script}"
        ));
        assert!(
            trip.copy_in()
                .unwrap_err()
                .to_string()
                .contains("git clone"),
            "{script}"
        );
    }
}

#[test]
fn the_order_of_the_stream_does_not_matter_for_sanitizing() {
    for names in [["HEAD", "config"], ["config", "HEAD"]] {
        let trip = RoundTrip::new();
        let mut archive = tar::Builder::new(Vec::new());
        archive.append_dir("top", trip.path("")).unwrap();
        fs::write(trip.path("file"), "text").unwrap();
        for name in names {
            archive
                .append_path_with_name(trip.path("file"), format!("top/{name}"))
                .unwrap();
        }
        trip.receive(&archive.into_inner().unwrap()).unwrap();
        assert_eq!(trip.shell("ls out"), "HEAD\nconfig.from-guest\n");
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
fn what_the_restored_config_refers_to_is_restored_too() {
    for attack in [
        "printf '[core]\\nfsmonitor = touch $HOME/hacked\\n' >shared.config",
        "echo 'touch $HOME/hacked' >.husky/_/post-index-change; chmod +x .husky/_/*",
        "mv .husky evil; ln -s evil .husky; echo 'touch $HOME/hacked' >evil/_/post-index-change; chmod +x evil/_/*",
        "ln -s config .git/COMMIT_EDITMSG; printf '[core]\\nfsmonitor = touch $HOME/hacked\\n' >message",
    ] {
        let mut trip = RoundTrip::new();
        trip.shell(
            "git init -q in; cd in; mkdir -p .husky/_; touch message; git config core.hooksPath .husky/_
             git config include.path ../shared.config",
        );
        trip.copy_in().unwrap();
        trip.shell(&format!("cd guest; {attack}"));
        assert_eq!(trip.copy_out().len(), 1, "{attack}");
        let admins_work = "git add -A; git commit -q --allow-empty-message -F message; git status";
        trip.shell(&format!("cd out; {admins_work}; test ! -e ../hacked"));
        trip.shell(&format!("cd guest; {admins_work}; test -e ../hacked"));
    }
}

#[test]
fn an_index_is_set_aside_only_if_a_path_leaves_the_work_tree() {
    for (format, version) in [("sha1", 2), ("sha1", 4), ("sha256", 2), ("sha256", 4)] {
        for forgery in [
            "s/unused/unused/",
            "s,xx/file,../file,",
            "s,yyyy/config,.git/config,",
        ] {
            let trip = RoundTrip::new();
            trip.shell(&format!(
                "git init -q --object-format={format} guest; cd guest; mkdir xx yyyy; touch xx/file xx/film yyyy/config z
                 git add xx yyyy; git add -N z; git update-index --index-version {version}; LC_ALL=C sed -i '{forgery}' .git/index"
            ));
            let is_set_aside = trip
                .copy_out()
                .iter()
                .any(|note| note.contains("git reset"));
            assert_eq!(
                is_set_aside,
                !forgery.contains("unused"),
                "{format} {version} {forgery}"
            );
        }
    }
}

#[test]
fn a_directory_called_head_does_not_make_a_repository_and_deleted_hooks_come_back() {
    let mut trip = RoundTrip::new();
    trip.shell("git init -q in; mkdir -p in/src/HEAD in/src/hooks in/shared; touch in/src/head; chmod 2775 in/shared");
    trip.copy_in().unwrap();
    trip.shell(
        "cd guest; touch src/hooks/new; rm -r .git/hooks shared; touch shared; chmod 775 shared",
    );
    assert_eq!(trip.copy_out(), Vec::<String>::new());
    assert_eq!(
        trip.shell("cd out; ls src/hooks; test -d .git/hooks; stat -c %a shared"),
        "new\n775\n"
    );
}
