//! The places where each distribution keeps the certificates that it trusts.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use agentguard_guard::node::placeholders::CERTIFICATE;
use agentguard_plan::model::text::display_path;

use super::certificates::{ProxyCertificate, bundle_with, certificates_in, is_proxy_ca};
use super::editor::{GuestEditor, entries, existing, read};
use super::key_store::KeyStore;

/// The directories for local CAs on Fedora, openSUSE and Arch. Debian and Alpine read
/// [`CERTIFICATE`], which every guest gets.
const ANCHOR_DIRECTORIES: [&str; 3] = [
    "/etc/pki/ca-trust/source/anchors",
    "/etc/pki/trust/anchors",
    "/etc/ca-certificates/trust-source/anchors",
];
const DEBIAN_BUNDLE: &str = "/etc/ssl/certs/ca-certificates.crt";
/// The generated bundles, in order of preference.
const BUNDLES: [&str; 7] = [
    DEBIAN_BUNDLE,
    "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/var/lib/ca-certificates/ca-bundle.pem",
    "/etc/ssl/cert.pem",
    "/etc/pki/ca-trust/extracted/openssl/ca-bundle.trust.crt",
];
/// The directories in which OpenSSL finds a certificate by the hash of its subject.
const HASHED_DIRECTORIES: [&str; 5] = [
    "/etc/ssl/certs",
    "/etc/pki/tls/certs",
    "/etc/pki/ca-trust/extracted/pem/directory-hash",
    "/var/lib/ca-certificates/pem",
    "/var/lib/ca-certificates/openssl",
];
const KEY_STORES: [&str; 5] = [
    "/etc/ssl/certs/java/cacerts",
    "/etc/ssl/certs/adoptium/cacerts",
    "/etc/pki/java/cacerts",
    "/etc/pki/ca-trust/extracted/java/cacerts",
    "/var/lib/ca-certificates/java-cacerts",
];
/// The name that Debian's `update-ca-certificates` gives its link to [`CERTIFICATE`].
const LINK: &str = "agentguard.pem";

/// Returns the system's bundle, if it has certificates other than the proxy's.
pub fn system_bundle() -> Option<&'static str> {
    BUNDLES.into_iter().find(|path| {
        let found = certificates_in(&read(path));
        found.iter().any(|found| !is_proxy_ca(&found.der))
    })
}

/// Returns whether `path` is the standard path of a distribution's bundle.
pub fn is_bundle_name(path: &str) -> bool {
    BUNDLES.contains(&path)
}

/// Returns whether `path` leads to one of the bundles that [`update`] maintains.
pub fn is_bundle(path: impl AsRef<Path>) -> bool {
    fs::canonicalize(path).is_ok_and(|path| existing(&BUNDLES).contains(&path))
}

/// Returns whether an entry of a hashed directory was made for a proxy's CA, by agentguard or by
/// the guest's own tool.
fn is_proxy_entry(path: &Path) -> bool {
    if fs::read_link(path)
        .is_ok_and(|target| target == Path::new(CERTIFICATE) || target == Path::new(LINK))
    {
        return true;
    }
    matches!(&certificates_in(&read(path))[..], [only] if is_proxy_ca(&only.der))
        && !is_bundle(path)
}

fn update_hashed_directory(
    editor: &mut GuestEditor,
    directory: &Path,
    installed: &[PathBuf],
    certificate: Option<&ProxyCertificate>,
) {
    let mut links = Vec::new();
    if let Some(certificate) = certificate {
        links.push((directory.join(LINK), CERTIFICATE));
        // Certificates whose subjects have the same hash are numbered consecutively.
        let hashed = (0..100)
            .map(|number| directory.join(format!("{}.{number}", certificate.subject_hash)))
            .find(|path| installed.contains(path) || path.symlink_metadata().is_err());
        links.extend(hashed.map(|path| (path, LINK)));
    }
    let is_in_place = |(path, target): &(PathBuf, &str)| {
        fs::read_link(path).is_ok_and(|found| found == Path::new(target))
    };
    for path in installed {
        if !links
            .iter()
            .any(|link| link.0 == *path && is_in_place(link))
        {
            editor.remove(path);
        }
    }
    for (path, target) in links.iter().filter(|link| !is_in_place(link)) {
        editor.report(path, symlink(target, path));
    }
}

/// Makes `certificate` the only proxy CA in each of the guest's stores.
pub fn update(editor: &mut GuestEditor, certificate: Option<&ProxyCertificate>) {
    // Write this file first and remove it last, so that the next start finds an interrupted update.
    if let Some(certificate) = certificate {
        editor.put(CERTIFICATE, &certificate.pem, 0o644);
    }
    let mut bundles = existing(&BUNDLES);
    if bundles.is_empty() && certificate.is_some() {
        bundles.insert(DEBIAN_BUNDLE.into());
    }
    for path in bundles {
        editor.edit(path, |old| bundle_with(old, certificate));
    }
    // List the entries of all directories first, because they can be links to each other.
    let mut hashed = Vec::new();
    for directory in existing(&HASHED_DIRECTORIES) {
        let mut installed = entries(&directory);
        installed.retain(|path| is_proxy_entry(path));
        hashed.push((directory, installed));
    }
    for (directory, installed) in hashed {
        update_hashed_directory(editor, &directory, &installed, certificate);
    }
    let der = certificate.map(|certificate| &certificate.der[..]);
    for path in existing(&KEY_STORES) {
        editor.edit(path, |old| {
            KeyStore::parse(old).map_or_else(|| old.into(), |store| store.encode_with(der))
        });
    }
    let pem = certificate.map_or("", |certificate| &certificate.pem);
    editor.put(CERTIFICATE, pem, 0o644);
    for directory in existing(&ANCHOR_DIRECTORIES) {
        editor.put(directory.join("agentguard.crt"), pem, 0o644);
    }
}

/// Describes each bundle and key store that lacks `certificate`.
pub fn check(certificate: &ProxyCertificate) -> Vec<String> {
    let mut lacking = existing(&BUNDLES);
    if lacking.is_empty() {
        lacking.insert(DEBIAN_BUNDLE.into());
    }
    lacking.retain(|path| !certificate.is_in_file(path));
    lacking.extend(existing(&KEY_STORES).into_iter().filter(|path| {
        KeyStore::parse(&read(path)).is_some_and(|store| !store.trusts(&certificate.der))
    }));
    lacking
        .iter()
        .map(|path| format!("{} lacks the proxy's CA certificate", display_path(path)))
        .collect()
}
