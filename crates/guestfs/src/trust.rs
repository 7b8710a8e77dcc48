//! Installs the secret placeholders and the proxy's CA certificate in a guest. This runs inside the
//! guest's tree.

use std::fs;
use std::io::ErrorKind;
use std::path::Path;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use agentguard_guard::node::placeholders::CERTIFICATE;
use agentguard_plan::model::secret::PLACEHOLDER;
use agentguard_sys::dir::{Dir, read_up_to};

const BEGIN: &str = "# BEGIN agentguard\n";
const END: &str = "# END agentguard\n";
const BUNDLES: [&str; 2] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
];
const SYSTEMD_DROP_IN: &str = "/etc/systemd/system.conf.d/agentguard.conf";
/// The files that agentguard creates, as opposed to those that it only edits.
const OWN_FILES: [&str; 2] = [CERTIFICATE, SYSTEMD_DROP_IN];

/// The CA certificate and placeholder variables to install. The default value removes everything
/// that was installed.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct TrustConfig {
    pub certificate: Option<String>,
    pub variables: Vec<String>,
}

/// Returns `old` with agentguard's marked block replaced by `block`, or removed if `block` is
/// empty.
fn with_block(old: &[u8], block: &str) -> Vec<u8> {
    let mut new = Vec::new();
    let mut is_in_block = false;
    for line in old.split_inclusive(|byte| *byte == b'\n') {
        is_in_block |= line == BEGIN.as_bytes();
        if !is_in_block {
            new.extend(line);
        }
        is_in_block &= line != END.as_bytes();
    }
    if !block.is_empty() {
        if !new.is_empty() && !new.ends_with(b"\n") {
            new.push(b'\n');
        }
        new.extend([BEGIN, block, END].concat().bytes());
    }
    new
}

/// Reads a file. A missing file is treated as empty.
fn read(path: &str) -> std::io::Result<Vec<u8>> {
    match Dir::open("/")?
        .file_beneath(path)
        .and_then(|file| read_up_to(file, 16 << 20))
    {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
        other => other,
    }
}

/// Applies `change` to a file atomically. A file that agentguard created is removed if it becomes
/// empty.
fn edit(path: &str, change: impl FnOnce(&[u8]) -> Vec<u8>) -> Result<()> {
    let write = || {
        let old = read(path)?;
        let new = change(&old);
        if new == old {
            return Ok(());
        }
        if new.is_empty() && OWN_FILES.contains(&path) {
            return fs::remove_file(path);
        }
        let real = fs::canonicalize(path).unwrap_or(path.into());
        let partial = real.with_extension("agentguard-partial");
        fs::create_dir_all(real.parent().unwrap_or(&real))?;
        let _ = fs::remove_file(&partial);
        fs::write(&partial, new)?;
        if let Ok(old) = real.metadata() {
            fs::set_permissions(&partial, old.permissions())?;
        }
        fs::rename(partial, real)
    };
    write().with_context(|| format!("cannot write {path} in the container"))
}

/// Updates the guest's CA bundle and environment to match `trust`.
pub fn install(trust: &TrustConfig) -> Result<()> {
    let bundle = BUNDLES
        .into_iter()
        .find(|path| Path::new(path).exists())
        .unwrap_or(BUNDLES[0]);
    let certificate = trust.certificate.as_deref().unwrap_or_default();
    let mut settings: Vec<_> = trust
        .variables
        .iter()
        .map(|name| format!("{name}={PLACEHOLDER}"))
        .collect();
    if trust.certificate.is_some() {
        settings.push(format!("NODE_EXTRA_CA_CERTS={CERTIFICATE}"));
        settings
            .extend(["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"].map(|name| format!("{name}={bundle}")));
    }
    // `update-ca-certificates` may have copied the previous certificate outside agentguard's block,
    // where it would shadow the new one.
    let earlier = String::from_utf8_lossy(&read(CERTIFICATE).unwrap_or_default()).into_owned();
    edit(bundle, |old| match str::from_utf8(old) {
        Ok(text) if !earlier.is_empty() => {
            with_block(text.replace(&earlier, "").as_bytes(), certificate)
        }
        _ => with_block(old, certificate),
    })?;
    edit(CERTIFICATE, |_| certificate.into())?;
    let lines: String = settings.iter().map(|line| format!("{line}\n")).collect();
    edit("/etc/environment", |old| with_block(old, &lines))?;
    if Path::new("/etc/systemd").is_dir() {
        let unit = format!("[Manager]\nDefaultEnvironment={}\n", settings.join(" "));
        edit(SYSTEMD_DROP_IN, |_| {
            if settings.is_empty() {
                Vec::new()
            } else {
                unit.into()
            }
        })?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_marked_block_changes() {
        let once = with_block(b"A=\xe9", "B=1\n");
        assert_eq!(with_block(&once, "B=1\n"), once);
        assert_eq!(
            with_block(&[&once[..], b"C=2\n"].concat(), ""),
            b"A=\xe9\nC=2\n"
        );
    }
}
