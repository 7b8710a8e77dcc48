//! Checks with the real git that repositories from a guest stay usable, and run none of its code.

use std::fs;

use super::fixture::RoundTrip;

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
