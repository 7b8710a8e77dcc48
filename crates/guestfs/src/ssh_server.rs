//! Reads the public host keys of a guest's SSH server.

use std::fmt;

use anyhow::Result;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::{Deserialize, Serialize};

use agentguard_sys::dir::{Dir, read_up_to};

use crate::job::WorkerJob;
use crate::worker::{Tree, Worker};

const KEY_FILES: [&str; 3] = [
    "/etc/ssh/ssh_host_ed25519_key.pub",
    "/etc/ssh/ssh_host_ecdsa_key.pub",
    "/etc/ssh/ssh_host_rsa_key.pub",
];
const KEY_TYPES: [&str; 5] = [
    "ssh-ed25519",
    "ecdsa-sha2-nistp256",
    "ecdsa-sha2-nistp384",
    "ecdsa-sha2-nistp521",
    "ssh-rsa",
];
/// The largest key that OpenSSH supports, RSA with 16384 bits, takes less than 3 KiB.
const MAX_KEY_FILE: u64 = 8 << 10;

/// A plain public key, without a comment. Its text cannot contain any other `known_hosts` syntax.
#[derive(Debug)]
pub struct HostKey {
    key_type: &'static str,
    blob: Vec<u8>,
}

impl HostKey {
    /// Parses the first key in the contents of a `.pub` file.
    fn parse(text: &str) -> Option<Self> {
        let mut words = text.split_ascii_whitespace();
        let named_type = words.next()?;
        let key_type = KEY_TYPES.into_iter().find(|it| *it == named_type)?;
        let blob = STANDARD.decode(words.next()?).ok()?;
        // The blob repeats the type, as a string with a length prefix (RFC 4253, section 6.6).
        let (length, rest) = blob.split_first_chunk()?;
        let inner_type = rest.get(..u32::from_be_bytes(*length).try_into().ok()?)?;
        (inner_type == key_type.as_bytes()).then_some(Self { key_type, blob })
    }
}

impl fmt::Display for HostKey {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} {}", self.key_type, STANDARD.encode(&self.blob))
    }
}

/// What an SSH client needs to know about a guest.
#[derive(Serialize, Deserialize)]
pub struct SshServer {
    /// The contents of the public key files, which are untrusted.
    key_files: Vec<String>,
    pub has_agent_user: bool,
}

impl SshServer {
    /// Inspects the guest through a worker.
    pub fn of(tree: &Tree) -> Result<Self> {
        Worker::start(tree, WorkerJob::InspectSshServer)?.finish()
    }

    /// Reads the key files. This runs in the worker.
    pub(crate) fn read(root: &Dir, has_agent_user: bool) -> Self {
        let read = |path| {
            let bytes = read_up_to(root.file_beneath(path).ok()?, MAX_KEY_FILE).ok()?;
            Some(String::from_utf8_lossy(&bytes).into_owned())
        };
        Self {
            key_files: KEY_FILES.into_iter().filter_map(read).collect(),
            has_agent_user,
        }
    }

    /// Returns the valid host keys.
    pub fn host_keys(&self) -> Vec<HostKey> {
        let files = self.key_files.iter();
        files.filter_map(|text| HostKey::parse(text)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const KEY: &str =
        "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA";

    #[test]
    fn only_the_type_and_the_key_are_kept() {
        for rest in ["", " root@dev\r\n", &format!("\n@cert-authority * {KEY}\n")] {
            let key = HostKey::parse(&format!("{KEY}{rest}")).unwrap();
            assert_eq!(key.to_string(), KEY);
        }
    }

    #[test]
    fn anything_but_a_plain_key_is_rejected() {
        for text in [
            "",
            "ssh-ed25519",
            "ssh-ed25519 AAAA",
            "ssh-ed25519 /////w==",
            &format!("@cert-authority * {KEY}"),
            &format!("pve {KEY}"),
            &format!("{KEY}\x1b[2J"),
            &KEY.replace("ssh-ed25519", "ssh-rsa"),
            &KEY.replace("ssh-ed25519", "ssh-ed25519-cert-v01@openssh.com"),
        ] {
            assert!(HostKey::parse(text).is_none(), "{text}");
        }
    }
}
