//! Sets variables for each way in which a program can be started in a guest.

use std::path::{Path, PathBuf};

use agentguard_plan::model::text::shell_quote;

use super::editor::{GuestEditor, entries, existing, own_path, read_text};
use super::marked_block::with_block;
use super::variables::{Assignments, CA_VARIABLES, GuestVariables, own_environment};

/// Read by PAM and by `agentguard exec`.
pub const ENVIRONMENT: &str = "/etc/environment";
pub const SYSTEMD_DROP_IN: &str = "/etc/systemd/system.conf.d/agentguard.conf";
/// Read by login shells, and on Fedora by every bash. The name sorts after the guest's own scripts.
const PROFILE: &str = "/etc/profile.d/zz-agentguard.sh";
/// Read by shells that are not login shells, such as that of `pct enter`.
const SHELL_STARTUP_FILES: [&str; 4] = [
    "/etc/bash.bashrc",
    "/etc/bash/bashrc",
    "/etc/zsh/zshenv",
    "/etc/zshenv",
];
const SSHD_DROP_IN: &str = "/etc/ssh/sshd_config.d/zz-agentguard.conf";
const SUDOERS_DROP_IN: &str = "/etc/sudoers.d/agentguard-proxy";
const SUDO_RS: [&str; 2] = ["/usr/bin/sudo-rs", "/usr/lib/cargo/bin/sudo"];
const NOTICE: &str =
    "# Written by agentguard, which removes this file with the container's last secret.\n";

fn joined(assignments: &Assignments, separator: &str) -> String {
    let all = assignments
        .iter()
        .map(|(name, value)| format!("{name}={value}"));
    all.collect::<Vec<_>>().join(separator)
}

/// Returns the lower-case words of the guest's own settings in `main` and the files next to
/// `drop_in`.
fn configured_words(main: &str, drop_in: &str) -> Vec<String> {
    let drop_in = Path::new(drop_in);
    let mut files = vec![PathBuf::from(main)];
    files.extend(drop_in.parent().into_iter().flat_map(entries));
    files.retain(|path| path != drop_in);
    let mut words = Vec::new();
    for text in files.iter().map(read_text) {
        let lines = text
            .lines()
            .filter(|line| !line.trim_start().starts_with('#'));
        let all = lines.flat_map(|line| line.split([' ', '\t', '=', ',']));
        words.extend(all.filter(|word| !word.is_empty()).map(str::to_lowercase));
    }
    words
}

/// Returns the setting for an SSH server that does not use PAM. sshd applies only the first
/// `SetEnv`, so none is added to a guest that has its own.
fn sshd_setting(assignments: &Assignments) -> Option<String> {
    let words = configured_words("/etc/ssh/sshd_config", SSHD_DROP_IN);
    let has = |wanted: &str| words.iter().any(|word| word == wanted);
    let uses_pam = words.windows(2).any(|pair| pair == ["usepam", "yes"]);
    (has("include") && !has("setenv") && !uses_pam)
        .then(|| format!("SetEnv {}\n", joined(assignments, " ")))
}

/// Returns the setting for sudo. `env_file` is preferred because, unlike `env_keep`, it does not
/// let the caller choose the values. There can be only one, and sudo-rs does not support it.
fn sudo_setting(assignments: &Assignments) -> String {
    let words = configured_words("/etc/sudoers", SUDOERS_DROP_IN);
    if existing(&SUDO_RS).is_empty() && !words.iter().any(|word| word == "env_file") {
        return format!("Defaults env_file={}\n", own_path("environment"));
    }
    let names: Vec<_> = assignments.iter().map(|(name, _)| name.as_str()).collect();
    format!("Defaults env_keep += \"{}\"\n", names.join(" "))
}

/// Returns a script that points each variable that names one of the guest's files at the combined
/// file. `agentguard exec` runs it again after the user's profile.
fn combining_script(variables: &GuestVariables) -> String {
    let mut script = String::new();
    for (own, combined) in &variables.combined {
        let own = shell_quote(own);
        for name in CA_VARIABLES {
            script += &format!("[ \"${{{name}-}}\" != {own} ] || export {name}={combined}\n");
        }
    }
    script
}

fn source_line(path: &str) -> String {
    format!("[ ! -r {path} ] || . {path}\n")
}

/// Returns a script that sets the variables that are still unset.
fn profile_script(assignments: &Assignments) -> String {
    let lines = assignments
        .iter()
        .map(|(name, value)| format!("export {name}=\"${{{name}-{value}}}\"\n"));
    lines
        .chain([source_line(&own_path("combine.sh"))])
        .collect()
}

/// Adds or removes the line that reads [`PROFILE`]. It goes first, because these files return early
/// in a shell that is not interactive.
fn with_source_line(old: &[u8], is_wanted: bool) -> Vec<u8> {
    let source = source_line(PROFILE);
    let mut lines: Vec<_> = old.split_inclusive(|byte| *byte == b'\n').collect();
    lines.retain(|line| line.trim_ascii() != source.trim().as_bytes());
    if is_wanted {
        lines.insert(0, source.as_bytes());
    }
    lines.concat()
}

/// Writes the variables, or removes all settings if there are none.
pub fn update(editor: &mut GuestEditor, variables: &GuestVariables) {
    let sessions = &variables.for_sessions;
    let is_wanted = !sessions.is_empty();
    let lines = if is_wanted {
        joined(sessions, "\n") + "\n"
    } else {
        String::new()
    };
    editor.edit(ENVIRONMENT, |old| with_block(own_environment(old), &lines));

    let systemd = Path::new("/etc/systemd").is_dir().then(|| {
        format!(
            "[Manager]\nDefaultEnvironment={}\n",
            joined(&variables.for_services, " ")
        )
    });
    let combining = Some(combining_script(variables)).filter(|script| !script.is_empty());
    for (path, content, mode) in [
        (own_path("environment").as_str(), Some(lines), 0o644),
        (own_path("combine.sh").as_str(), combining, 0o644),
        (PROFILE, Some(profile_script(sessions)), 0o644),
        (SYSTEMD_DROP_IN, systemd, 0o644),
        (SSHD_DROP_IN, sshd_setting(sessions), 0o644),
        (SUDOERS_DROP_IN, Some(sudo_setting(sessions)), 0o440),
    ] {
        let content = content
            .filter(|_| is_wanted)
            .map(|text| format!("{NOTICE}{text}"));
        editor.put(path, &content.unwrap_or_default(), mode);
    }
    for path in existing(&SHELL_STARTUP_FILES) {
        editor.edit(path, |old| with_source_line(old, is_wanted));
    }
}
