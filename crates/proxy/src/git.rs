//! The parts of git's smart HTTP protocol needed to restrict repositories and branches. This module
//! does no I/O.

use hyper::{Method, Uri};

use crate::path::{decode, interpretations};
use crate::pattern::{matches, matches_exactly};
use agentguard_proxy_protocol::GitAccess;

/// The maximum number of bytes that a push may send before its pack.
pub const MAX_COMMANDS: usize = 1 << 20;

pub const PACK_SIGNATURE: &[u8] = b"PACK";
/// The forges that are known to ignore the case of owner and repository names.
const CASE_INSENSITIVE_HOSTS: [&str; 4] =
    ["github.com", "gitlab.com", "codeberg.org", "bitbucket.org"];

fn covers(pattern: &str, repository: &str) -> bool {
    // A wildcard never matches `api`, under which the forges serve their REST APIs.
    let is_api = |path: &str| {
        path.split('/')
            .next()
            .is_some_and(|first| first.eq_ignore_ascii_case("api"))
    };
    if is_api(repository) && !is_api(pattern) {
        return false;
    }
    // A lone `*` is stored when there is no --repo. It covers NAME and OWNER/NAME.
    matches_exactly(pattern, repository) || (pattern == "*" && matches_exactly("*/*", repository))
}

/// Checks a request against the repositories and branches that a secret may access. Returns `None`
/// if the path is not a git path.
///
/// For an allowed push that is restricted to certain branches, the result holds those branches. An
/// error is the rest of a sentence that the caller begins with "the secret NAME".
pub fn judge<'a>(
    access: &'a GitAccess,
    host: &str,
    method: &Method,
    uri: &Uri,
) -> Option<Result<Option<&'a [String]>, String>> {
    // Match every spelling that a server might treat as a git path, but allow only the canonical
    // one.
    let path = decode(uri.path());
    let lower_case = path.to_ascii_lowercase();
    let endings = ["/info/refs", "/git-upload-pack", "/git-receive-pack"];
    if path.contains(['\\', '%', '#', '?']) || path.contains("//") {
        let is_git_path = |path: &String| {
            let lower_case = path.to_ascii_lowercase();
            endings.iter().any(|ending| lower_case.contains(ending))
        };
        return interpretations(uri.path())
            .is_none_or(|all| all.iter().any(is_git_path))
            .then(|| Err("does not apply to git paths with such escapes".into()));
    }
    let (repository, rest) =
        path.split_at(endings.iter().find_map(|ending| lower_case.find(ending))?);
    if uri.path().split('/').count() != path.split('/').count() {
        return Some(Err(
            "does not apply to git paths with an encoded slash".into()
        ));
    }
    let ignores_case = CASE_INSENSITIVE_HOSTS.contains(&host);
    let fold = |text: &str| {
        if ignores_case {
            text.to_ascii_lowercase()
        } else {
            text.into()
        }
    };
    let repository = fold(repository.trim_start_matches('/'));
    let repository = repository.strip_suffix(".git").unwrap_or(&repository);
    let (is_push, has_commands) = match (method.as_str(), rest, uri.query()) {
        ("GET", "/info/refs", Some("service=git-upload-pack"))
        | ("POST", "/git-upload-pack", None) => (false, false),
        ("GET", "/info/refs", Some("service=git-receive-pack")) => (true, false),
        ("POST", "/git-receive-pack", None) => (true, true),
        _ => {
            return Some(Err(
                "applies only to git's smart HTTP protocol on that path".into(),
            ));
        }
    };
    if !access
        .repositories
        .iter()
        .any(|pattern| covers(&fold(pattern), repository))
    {
        let spelling = if ignores_case {
            ""
        } else {
            ", in exactly this case"
        };
        return Some(Err(format!(
            "applies only to these repositories{spelling}: {}",
            access.repositories.join(", ")
        )));
    }
    if is_push && !access.may_push() {
        return Some(Err(
            "may not push; on the node, --branches allows that".into()
        ));
    }
    Some(Ok(access.branches.as_deref().filter(|_| has_commands)))
}

/// The refs and capabilities of a push.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Push {
    pub refs: Vec<String>,
    has_side_band: bool,
    has_options: bool,
}

/// Reads the commands at the start of a push, as their bytes arrive.
#[derive(Default)]
pub struct PushReader {
    /// The offset of the next pkt-line.
    at: usize,
    push: Push,
}

fn is_object_id(word: &str) -> bool {
    [40, 64].contains(&word.len()) && word.bytes().all(|byte| byte.is_ascii_hexdigit())
}

impl PushReader {
    fn take_line(&mut self, line: &[u8]) -> Option<()> {
        let line = str::from_utf8(line).ok()?;
        let line = line.strip_suffix('\n').unwrap_or(line);
        let (command, capabilities) = line.split_once('\0').unwrap_or((line, ""));
        self.push.has_side_band |= capabilities.split(' ').any(|word| word == "side-band-64k");
        self.push.has_options |= capabilities.contains("push-options");
        match command.split(' ').collect::<Vec<_>>()[..] {
            ["shallow", id] if is_object_id(id) => {}
            [old, new, name]
                if is_object_id(old)
                    && is_object_id(new)
                    && !name.contains(char::is_control)
                    && name.len() <= 1024 =>
            {
                self.push.refs.push(name.into());
            }
            // For example a signed push, which has its commands inside the certificate.
            _ => return None,
        }
        Some(())
    }

    /// The length of the commands and their flush packet, once `read` has returned them.
    pub fn commands_length(&self) -> usize {
        self.at + 4
    }

    /// Parses the commands from `body`, which is everything received so far. Returns `None` if more
    /// input is needed.
    pub fn read(&mut self, body: &[u8]) -> Result<Option<Push>, &'static str> {
        const UNREADABLE: &str =
            "the commands of this push cannot be read; it must not be signed or compressed";
        while let Some(prefix) = body.get(self.at..self.at + 4) {
            let digits = str::from_utf8(prefix)
                .ok()
                .filter(|text| text.bytes().all(|byte| byte.is_ascii_hexdigit()));
            let length = digits
                .and_then(|text| usize::from_str_radix(text, 16).ok())
                .ok_or(UNREADABLE)?;
            if length == 0 {
                return Ok(Some(std::mem::take(&mut self.push)));
            }
            if length <= 4 {
                return Err(UNREADABLE);
            }
            if self.at + length > MAX_COMMANDS {
                return Err("this push names too many refs");
            }
            let Some(line) = body.get(self.at + 4..self.at + length) else {
                break;
            };
            self.take_line(line).ok_or(UNREADABLE)?;
            self.at += length;
        }
        Ok(None)
    }
}

fn packet(content: &[u8]) -> Vec<u8> {
    [format!("{:04x}", content.len() + 4).as_bytes(), content].concat()
}

impl Push {
    /// Checks that the push changes only the allowed `branches`. `following` holds the first bytes
    /// after the commands.
    pub fn check(&self, branches: &[String], following: &[u8]) -> Result<(), String> {
        let is_allowed = |name: &String| {
            let branch = name
                .strip_prefix("refs/heads/")
                .filter(|branch| !branch.contains(".."));
            branch.is_some_and(|branch| branches.iter().any(|pattern| matches(pattern, branch)))
        };
        if !self.refs.iter().all(is_allowed) {
            return Err(format!(
                "the secret may push only to {}",
                branches.join(", ")
            ));
        }
        // Push options can merge into another branch (GitLab) or make the repository public
        // (Gitea).
        if self.has_options || !(following.is_empty() || following.starts_with(PACK_SIGNATURE)) {
            return Err(
                "push options are not allowed with --branches; push without -o and push.pushOption"
                    .into(),
            );
        }
        Ok(())
    }

    /// Builds the reply that makes git show `[remote rejected]` and `reason` for each ref.
    pub fn rejection(&self, reason: &str) -> Vec<u8> {
        let mut report = packet(b"unpack ok\n");
        for name in &self.refs {
            report.extend(packet(format!("ng {name} {reason}\n").as_bytes()));
        }
        report.extend(b"0000");
        if !self.has_side_band {
            return report;
        }
        report
            .chunks(60_000)
            .flat_map(|chunk| packet(&[&[1], chunk].concat()))
            .chain(*b"0000")
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use proptest::prelude::*;

    use super::*;

    fn push_of(refs: &[&str]) -> Vec<u8> {
        let id = "a".repeat(40);
        let lines = refs
            .iter()
            .flat_map(|name| packet(format!("{id} {id} {name}\0 report-status\n").as_bytes()));
        packet(format!("shallow {id}").as_bytes())
            .into_iter()
            .chain(lines)
            .chain(*b"0000PACK")
            .collect()
    }

    fn passes(body: &[u8]) -> bool {
        let mut reader = PushReader::default();
        let Ok(Some(push)) = reader.read(body) else {
            return false;
        };
        push.check(&["agent/*".into()], &body[reader.commands_length()..])
            .is_ok()
    }

    #[test]
    fn push_options_are_refused_whether_announced_or_not() {
        let push = |capabilities: &str, following: &[u8]| {
            let id = "a".repeat(40);
            let command =
                packet(format!("{id} {id} refs/heads/agent/a\0{capabilities}").as_bytes());
            passes(&[&command[..], b"0000", following].concat())
        };
        let options = [&packet(b"merge_request.create")[..], b"0000PACK"].concat();
        assert!(push("report-status", b"PACK") && push("report-status", b""));
        assert!(!push("report-status push-options", &options) && !push("report-status", &options));
        assert!(!push("report-status\tpush-options=1", b"PACK"));
    }

    #[test]
    fn every_ref_of_a_push_counts() {
        assert!(
            passes(&push_of(&["refs/heads/agent/a", "refs/heads/agent/b/c"])) && passes(b"0000")
        );
        for other in [
            "refs/heads/main",
            "refs/tags/agent/a",
            "refs/heads/agent/../main",
            "agent/a",
            "refs/heads/agent/a refs/heads/main",
        ] {
            assert!(!passes(&push_of(&["refs/heads/agent/a", other])), "{other}");
        }
        assert!(
            !passes(&[&packet(b"push-cert\0")[..], b"0000"].concat())
                && !passes(b"+000")
                && !passes(b"0001")
        );
    }

    /// Returns the bytes that the real git sends for `git push ARGUMENTS` from a shallow clone.
    fn sent_by_git(object_format: &str, arguments: &str) -> Vec<u8> {
        let script = format!(
            r#"directory=$(mktemp -d); trap 'rm -rf "$directory"' EXIT; cd "$directory"
            commit() {{ git -C "$1" -c user.name=a -c user.email=a@example.org commit -q --allow-empty -m "$2"; }}
            git init -q -b main --object-format={object_format} remote
            commit remote one; commit remote two
            git -C remote branch agent/old; git -C remote config receive.advertisePushOptions true
            git clone -q --depth 1 "file://$directory/remote" clone; commit clone three
            git -C clone push -q --receive-pack='tee ../sent | git receive-pack' origin {arguments}
            cat sent"#
        );
        let output = Command::new("timeout")
            .args(["60", "sh", "-ec", &script])
            .env_clear()
            .env("PATH", "/usr/bin:/bin")
            .env("GIT_CONFIG_NOSYSTEM", "1")
            .output()
            .unwrap();
        assert!(output.status.success(), "{output:?}");
        output.stdout
    }

    /// Feeds `body` to a reader, `size` bytes at a time, until it returns a result.
    fn read_in_pieces(body: &[u8], size: usize) -> Option<Result<Push, &'static str>> {
        let mut reader = PushReader::default();
        let mut ends = (0..body.len()).step_by(size).chain([body.len()]);
        ends.find_map(|end| reader.read(&body[..end]).transpose())
    }

    #[test]
    fn a_push_from_the_real_git_is_read_in_pieces_of_any_size() {
        for object_format in ["sha1", "sha256"] {
            let body = sent_by_git(object_format, ":agent/old HEAD:refs/heads/agent/new");
            let expected = Some(Ok(Push {
                refs: vec!["refs/heads/agent/old".into(), "refs/heads/agent/new".into()],
                has_side_band: true,
                has_options: false,
            }));
            for size in 1..=body.len() {
                assert_eq!(
                    read_in_pieces(&body, size),
                    expected,
                    "{object_format} {size}"
                );
            }
            assert!(passes(&body), "{object_format}");
        }
    }

    #[test]
    fn tags_and_push_options_from_the_real_git_are_refused() {
        for (arguments, name, has_options) in [
            ("HEAD:refs/tags/agent/a", "refs/tags/agent/a", false),
            (
                "-o ci.skip HEAD:refs/heads/agent/a",
                "refs/heads/agent/a",
                true,
            ),
        ] {
            let body = sent_by_git("sha1", arguments);
            let expected = Push {
                refs: vec![name.into()],
                has_side_band: true,
                has_options,
            };
            assert_eq!(read_in_pieces(&body, 1), Some(Ok(expected)));
            assert!(!passes(&body), "{arguments}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 2000, rng_seed: prop::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_damaged_length_or_object_id_is_refused_in_any_pieces(at in 0..86_usize, byte: u8, size in 1..50_usize) {
            prop_assume!(!byte.is_ascii_hexdigit() && byte != b' ');
            let id = "a".repeat(40);
            let mut body = format!("0069{id} {id} refs/heads/agent/a\n0000PACK").into_bytes();
            prop_assert!(passes(&body));
            body[at] = byte;
            prop_assert!(matches!(read_in_pieces(&body, size), Some(Err(_))));
        }
    }
}
