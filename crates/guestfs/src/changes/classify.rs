//! Classifies a guest's changed files by importance. The classification only orders a report, and
//! hides nothing from `--all`.

use super::{ChangeCategory, FileKind};

/// Paths that control what runs automatically, or who can log in.
///
/// A pattern that starts with `/` is anchored at the root, and any other matches at any depth. `*`
/// matches within one path component. A pattern also matches everything below it.
#[rustfmt::skip]
const STARTUP: &[&str] = &[
    // Services and timers.
    "/etc/systemd", "/lib/systemd/system*", "/lib/systemd/user*", "/usr/lib/systemd/system*",
    "/usr/lib/systemd/user*", "/usr/local/lib/systemd", ".config/systemd", ".local/share/systemd",
    "/var/lib/systemd/linger", "/etc/tmpfiles.d", "/usr/lib/tmpfiles.d", "/etc/init.d", "/etc/inittab", "/etc/rc*",
    "/etc/runlevels", "/etc/local.d", "/etc/xdg/autostart", ".config/autostart", "/etc/network/if-*",
    "/etc/dhcp/*hooks*", "/etc/apt/apt.conf*", "/etc/apt/sources.list*", "/etc/apt/trusted.gpg*", "/etc/logrotate*",
    // Cron and at.
    "/etc/cron*", "/etc/anacrontab", "/etc/periodic", "/var/spool/cron", "/var/spool/at*",
    // Files that a login shell or any other program reads at startup.
    "/etc/profile*", "/etc/bash*", "/etc/zsh", "/etc/fish", "/etc/environment*", "/etc/update-motd.d", "/etc/ld.so.preload",
    "/etc/ld.so.conf*", ".profile", ".bashrc", ".bash_profile", ".bash_login", ".bash_logout", ".bash_aliases",
    ".zshrc", ".zshenv", ".zprofile", ".zlogin", ".config/fish", ".config/environment.d", ".pam_environment", ".envrc",
    "*-packages/*.pth", "sitecustomize.py", "usercustomize.py",
    // Authentication, accounts and privileges.
    "authorized_keys*", ".ssh/rc", ".ssh/config", ".ssh/environment", "/etc/ssh", "/etc/sudoers*", "/etc/doas*", "/etc/pam.d",
    "/etc/security", "/etc/polkit-1", "/etc/passwd", "/etc/shadow", "/etc/group", "/etc/gshadow",
    // Hooks and commands that git and the agents run.
    "*.git/hooks", "*.git/config*", "*.git/commondir", "/etc/gitconfig", ".gitconfig", ".config/git/config", ".husky",
    ".claude/settings*", ".claude/hooks", "/etc/claude-code", ".mcp.json", ".codex/config.toml",
];

#[rustfmt::skip]
const NOISY_PATHS: &[&str] = &[
    "/var/log", "/var/cache", "/var/backups", "/tmp", "/var/tmp", "/run", "/dev", "/lost+found", "/var/lib/apt",
    "/var/lib/dhcp*", "/var/lib/systemd", "/var/lib/logrotate", "/var/lib/private", "/var/lib/sudo", "/var/spool/postfix", "/var/lib/postfix",
    "/etc/ld.so.cache", "/etc/resolv.conf", "/etc/.pwd.lock", "/etc/.updated", "/var/.updated",
];

#[rustfmt::skip]
const NOISY_NAMES: &[&str] = &[
    ".cache", ".npm", "__pycache__", ".pytest_cache",
    ".mypy_cache", ".ruff_cache", ".cargo/registry", ".*_history", ".lesshst", ".viminfo", ".claude.json*",
    ".claude/backups", ".claude/debug", ".claude/projects", ".claude/session*", ".claude/shell-snapshots",
    ".claude/statsig", ".claude/todos", ".codex/log", ".codex/sessions", ".codex/tmp",
    ".codex/.tmp", ".codex/*.sqlite*", ".codex/shell_snapshots",
];

/// The databases of package managers.
const PACKAGE_DATABASES: &[&str] = &["/var/lib/dpkg", "/var/lib/ucf", "/lib/apk/db"];

fn name_matches(pattern: &str, name: &str) -> bool {
    let Some((head, tail)) = pattern.split_once('*') else {
        return pattern == name;
    };
    let Some(rest) = name.strip_prefix(head) else {
        return false;
    };
    match tail.strip_suffix('*') {
        Some(middle) => rest.contains(middle),
        None => rest.ends_with(tail),
    }
}

fn starts_with(names: &[&str], pattern: &str) -> bool {
    let mut names = names.iter();
    pattern
        .split('/')
        .all(|part| names.next().is_some_and(|name| name_matches(part, name)))
}

fn matches_any(names: &[&str], patterns: &[&str]) -> bool {
    patterns
        .iter()
        .any(|pattern| match pattern.strip_prefix('/') {
            Some(rooted) => starts_with(names, rooted),
            None => (0..names.len()).any(|at| starts_with(&names[at..], pattern)),
        })
}

/// A changed file, with the facts needed to classify it.
pub struct ChangedFile<'a> {
    pub path: &'a str,
    pub kind: FileKind,
    /// The file is setuid or setgid, or has capabilities.
    pub is_privileged: bool,
    /// The file's content names other programs that an agent starts.
    pub starts_other_tools: bool,
    /// The file belongs to a package that has changed.
    pub is_packaged: bool,
    pub is_in_repository: bool,
    /// The file is in a directory tree that the user copied into the guest.
    pub is_input: bool,
}

/// Returns the section of the report in which a changed file belongs.
pub fn categorize(subject: &ChangedFile) -> ChangeCategory {
    let names: Vec<_> = subject
        .path
        .split('/')
        .filter(|name| !name.is_empty())
        .collect();
    let in_git = names
        .iter()
        .position(|name| *name == ".git")
        .map(|at| &names[at + 1..]);
    let is_sample = subject.path.ends_with(".sample") && names.contains(&"hooks");
    let is_of_submodule = in_git.is_some_and(|rest| {
        rest.first() == Some(&"modules")
            && (rest.contains(&"hooks") || rest.last() == Some(&"config"))
    });
    let starts_up = subject.kind != FileKind::Directory
        && !is_sample
        && (is_of_submodule || matches_any(&names, STARTUP));
    if subject.is_privileged || subject.starts_other_tools || starts_up {
        return ChangeCategory::Startup;
    }
    if let Some(rest) = in_git {
        let is_ref = matches!(rest, ["HEAD" | "packed-refs"] | ["refs", ..])
            && subject.kind != FileKind::Directory;
        return if is_ref || rest.is_empty() {
            ChangeCategory::Repository
        } else {
            ChangeCategory::Noise
        };
    }
    // A repository under /tmp holds real work, so it is not noise.
    let is_in_noisy_place = !subject.is_in_repository && matches_any(&names, NOISY_PATHS);
    if !subject.is_input && (subject.is_packaged || matches_any(&names, PACKAGE_DATABASES)) {
        ChangeCategory::Package
    } else if !subject.is_input && (is_in_noisy_place || matches_any(&names, NOISY_NAMES)) {
        ChangeCategory::Noise
    } else if subject.is_in_repository {
        ChangeCategory::Repository
    } else {
        ChangeCategory::Other
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn subject(path: &str) -> ChangedFile<'_> {
        let is_in_repository = path.contains("/app/");
        ChangedFile {
            path,
            kind: FileKind::File,
            is_privileged: false,
            starts_other_tools: false,
            is_packaged: false,
            is_in_repository,
            is_input: false,
        }
    }

    #[test]
    fn each_path_has_its_area() {
        for (expected, paths) in [
            (
                ChangeCategory::Startup,
                "/etc/cron.d/x /home/a/.ssh/authorized_keys2 /srv/app/.git/hooks/pre-commit /srv/x.git/config \
                 /srv/app/.git/modules/a/b/config /usr/lib/systemd/system/x.service /tmp/.bashrc /etc/sudoers.d/a",
            ),
            (
                ChangeCategory::Repository,
                "/srv/app/main.rs /srv/app/.git/refs/heads/config /tmp/app/a",
            ),
            (
                ChangeCategory::Other,
                "/etc/hosts /home/a/tmp/x /var/logs /usr/local/bin/ls /srv/etc/crontab",
            ),
            (ChangeCategory::Package, "/var/lib/dpkg/status"),
            (
                ChangeCategory::Noise,
                "/var/log/a /srv/app/.git/index /srv/app/.git/hooks/a.sample /srv/app/__pycache__/a /root/.bash_history",
            ),
        ] {
            for path in paths.split_whitespace() {
                assert_eq!(categorize(&subject(path)), expected, "{path}");
            }
        }
    }

    #[test]
    fn neither_a_cache_nor_a_package_hides_what_matters() {
        assert_eq!(
            categorize(&ChangedFile {
                is_privileged: true,
                ..subject("/var/cache/sh")
            }),
            ChangeCategory::Startup
        );
        assert_eq!(
            categorize(&ChangedFile {
                is_packaged: true,
                ..subject("/etc/cron.d/x")
            }),
            ChangeCategory::Startup
        );
        assert_eq!(
            categorize(&ChangedFile {
                is_input: true,
                ..subject("/tmp/work/.cache/a")
            }),
            ChangeCategory::Other
        );
    }
}
