//! Resets the identity that a new copy inherited from its source. This runs inside the copy's tree.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use agentguard_pve::id::Mac;
use agentguard_sys::dir::Dir;
use agentguard_sys::random;

use crate::job::NewIdentity;

const MACHINE_IDS: [&str; 2] = ["/etc/machine-id", "/var/lib/dbus/machine-id"];
/// The files to delete, as directories and name suffixes. With them, a DHCP client would request
/// the source's address, and the copy would reuse its random seed and host keys.
const STALE_FILES: [(&str, &[&str]); 6] = [
    ("/var/lib/dhcp", &[".leases"]),
    ("/var/lib/dhclient", &[".leases", ".lease"]),
    ("/var/lib/dhcpcd", &[".lease", "duid", "secret"]),
    ("/var/lib/NetworkManager", &[".lease", "secret_key"]),
    ("/var/lib/systemd", &["random-seed"]),
    ("/etc/dropbear", &["_host_key"]),
];

fn files_in(directory: &str) -> impl Iterator<Item = (String, PathBuf)> {
    let names = Dir::open(directory)
        .and_then(|dir| dir.names(10_000))
        .unwrap_or_default();
    names.into_iter().map(move |name| {
        (
            name.to_string_lossy().into_owned(),
            Path::new(directory).join(name),
        )
    })
}

fn create(path: &Path, content: &str, mode: u32) -> io::Result<()> {
    File::options()
        .write(true)
        .create_new(true)
        .mode(mode)
        .open(path)?
        .write_all(content.as_bytes())
}

/// Makes the DHCP clients derive their identifier from the MAC address. By default the identifier
/// depends on the time or the machine id, so each copy would get a new lease even with a reused MAC
/// address.
fn pin_dhcp_identifier(interfaces: &[(String, Mac)]) -> io::Result<()> {
    let Some((_, mac)) = interfaces.first() else {
        return Ok(());
    };
    // A DUID of the link-layer type, for Ethernet (RFC 8415).
    let duid = format!("00:03:00:01:{mac}");
    let mut files = vec![("/var/lib/dhcpcd", "duid".to_owned(), format!("{duid}\n"))];
    for (name, _) in interfaces {
        files.push((
            "/var/lib/dhcp",
            format!("dhclient.{name}.leases"),
            format!("default-duid {duid};\n"),
        ));
    }
    let networkd = "# Written by agentguard, so that a later copy reuses this one's DHCP lease.\n[DHCPv4]\nDUIDType=link-layer\n";
    files.push((
        "/etc/systemd",
        "networkd.conf.d/agentguard.conf".into(),
        networkd.into(),
    ));
    for (directory, name, content) in files
        .into_iter()
        .filter(|(directory, ..)| Path::new(directory).is_dir())
    {
        let path = Path::new(directory).join(name);
        fs::create_dir_all(path.parent().unwrap_or(&path))?;
        let _ = fs::remove_file(&path);
        create(&path, &content, 0o644)?;
    }
    Ok(())
}

/// Replaces the machine id, the DHCP state and the SSH host keys.
pub fn reset_identity(identity: &NewIdentity) -> Result<()> {
    let failed = |path: &Path| format!("cannot renew {}", path.display());
    let id = format!("{:016x}{:016x}\n", random::number()?, random::number()?);
    for path in MACHINE_IDS.map(Path::new) {
        // Replace only an id or an empty line. Any other content tells systemd that this is the
        // first boot.
        if path
            .symlink_metadata()
            .is_ok_and(|file| file.is_file() && [1, 33].contains(&file.len()))
        {
            fs::remove_file(path)
                .and_then(|()| create(path, &id, 0o444))
                .with_context(|| failed(path))?;
        }
    }
    for (directory, suffixes) in STALE_FILES {
        for (_, path) in
            files_in(directory).filter(|(name, _)| suffixes.iter().any(|end| name.ends_with(end)))
        {
            fs::remove_file(&path).with_context(|| failed(&path))?;
        }
    }
    pin_dhcp_identifier(&identity.interfaces)
        .context("cannot set the identifier of the copy's DHCP client")?;
    let old_keys: Vec<_> = files_in("/etc/ssh")
        .filter(|(name, _)| name.starts_with("ssh_host_"))
        .collect();
    for (_, path) in &old_keys {
        fs::remove_file(path).with_context(|| failed(path))?;
    }
    if !old_keys.is_empty() {
        for (name, key) in &identity.host_keys {
            let path = Path::new("/etc/ssh").join(name);
            create(
                &path,
                key,
                if name.ends_with(".pub") { 0o644 } else { 0o600 },
            )
            .with_context(|| failed(&path))?;
        }
    }
    Ok(())
}
