//! Chooses the values of the variables that name a file of trusted certificates.
//!
//! Each variable names a single file. Where the guest has set one, it is therefore pointed at a
//! combined file, which has the guest's certificates and the proxy's.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use agentguard_guard::node::placeholders::{CERTIFICATE, DIRECTORY};
use agentguard_plan::model::secret::PLACEHOLDER;

use super::assignments::values_of;
use super::certificates::{ProxyCertificate, certificates_in, is_proxy_ca};
use super::editor::{GuestEditor, entries, own_path, read, read_text};
use super::environment::{ENVIRONMENT, SYSTEMD_DROP_IN};
use super::marked_block::without_block;
use super::stores;

const NODE: &str = "NODE_EXTRA_CA_CERTS";
const OPENSSL: &str = "SSL_CERT_FILE";
const REQUESTS: &str = "REQUESTS_CA_BUNDLE";
const CURL: &str = "CURL_CA_BUNDLE";
pub const CA_VARIABLES: [&str; 5] = [NODE, OPENSSL, REQUESTS, CURL, "GIT_SSL_CAINFO"];
const SYSTEM_PROFILES: [&str; 2] = ["/etc/profile", "/etc/bash.bashrc"];
const USER_PROFILES: [&str; 5] = [
    ".profile",
    ".bash_profile",
    ".bashrc",
    ".zprofile",
    ".zshenv",
];
const MAX_HOMES: usize = 50;
const MAX_COMBINED_FILES: usize = 20;

/// Returns whether agentguard could have written this line of `/etc/environment`.
fn is_generated(line: &[u8]) -> bool {
    let line = String::from_utf8_lossy(line);
    let Some((name, value)) = line.trim().split_once('=') else {
        return false;
    };
    let is_generated_path = || is_own_file(value) || stores::is_bundle_name(value);
    value == PLACEHOLDER || (CA_VARIABLES.contains(&name) && is_generated_path())
}

/// Returns the contents of `/etc/environment` without agentguard's lines.
pub fn own_environment(file: &[u8]) -> Vec<u8> {
    without_block(file, &read_text(own_path("environment")), is_generated)
}

fn is_own_file(path: &str) -> bool {
    path == CERTIFICATE || Path::new(path).starts_with(DIRECTORY)
}

/// Returns the files that the guest's shell profiles assign to any of the variables.
fn files_in_profiles() -> Vec<String> {
    let mut profiles: Vec<_> = SYSTEM_PROFILES.map(PathBuf::from).into();
    profiles.extend(entries("/etc/profile.d"));
    let mut profiles: Vec<_> = profiles.into_iter().map(|path| (path, None)).collect();
    for home in entries("/home")
        .into_iter()
        .take(MAX_HOMES)
        .chain(["/root".into()])
    {
        profiles.extend(USER_PROFILES.map(|name| (home.join(name), Some(home.clone()))));
    }
    let mut files = Vec::new();
    for (profile, home) in profiles {
        let text = read_text(profile);
        for value in CA_VARIABLES.iter().flat_map(|name| values_of(name, &text)) {
            let in_home = ["~/", "$HOME/", "${HOME}/"]
                .iter()
                .find_map(|it| value.strip_prefix(it));
            files.push(match (in_home, &home) {
                (Some(rest), Some(home)) => home.join(rest).to_string_lossy().into_owned(),
                _ => value.into(),
            });
        }
    }
    files
}

/// Returns the guest's own configuration of systemd's manager.
fn systemd_settings() -> String {
    let mut files = vec![PathBuf::from("/etc/systemd/system.conf")];
    files.extend(entries("/etc/systemd/system.conf.d"));
    files.retain(|path| path != Path::new(SYSTEMD_DROP_IN));
    files.iter().map(read_text).collect::<Vec<_>>().join("\n")
}

/// Variables and their values. No value needs quoting.
pub type Assignments = Vec<(String, String)>;

/// The variables to set in a guest.
#[derive(Default)]
pub struct GuestVariables {
    pub for_sessions: Assignments,
    pub for_services: Assignments,
    /// The path of the combined file for each of the guest's own files.
    pub combined: BTreeMap<String, String>,
}

impl GuestVariables {
    /// Writes the combined file for the guest's file `path`, unless it needs none.
    fn combine(&mut self, editor: &mut GuestEditor, path: &str, certificate: &ProxyCertificate) {
        let is_done = self.combined.contains_key(path) || self.combined.len() >= MAX_COMBINED_FILES;
        // A missing file may be on a file system that the guest has not mounted yet.
        let is_file = path.starts_with('/') && Path::new(path).is_file();
        if is_done || !is_file || is_own_file(path) || stores::is_bundle(path) {
            return;
        }
        // Copy only the certificates, because the file may also hold a private key.
        let file = read(path);
        let mut text = String::new();
        for found in certificates_in(&file)
            .into_iter()
            .filter(|it| !is_proxy_ca(&it.der))
        {
            text += String::from_utf8_lossy(&file[found.range]).trim_end();
            text.push('\n');
        }
        let digest = sha1_smol::Sha1::from(path).digest().to_string();
        let combined = own_path(&format!("combined-{digest:.8}.pem"));
        editor.put(&combined, &(text + &certificate.pem), 0o644);
        self.combined.insert(path.into(), combined);
    }

    /// Returns the values to set on top of the guest's own `settings`.
    fn extend_settings(
        &mut self,
        editor: &mut GuestEditor,
        settings: &str,
        bundle: Option<&str>,
        certificate: &ProxyCertificate,
    ) -> Assignments {
        let own = |name| {
            values_of(name, settings)
                .pop()
                .filter(|value| !value.is_empty())
        };
        let mut assignments = Vec::new();
        for name in CA_VARIABLES {
            // Python's requests falls back to curl's variable.
            let own = own(name).or_else(|| own(CURL).filter(|_| name == REQUESTS));
            let value = match (own, name) {
                (Some(path), _) => {
                    self.combine(editor, path, certificate);
                    let is_current = path == CERTIFICATE || stores::is_bundle_name(path);
                    let combined = self.combined.get(path).map(String::as_str);
                    combined.or(is_current.then_some(path))
                }
                (None, NODE) => Some(CERTIFICATE),
                (None, OPENSSL | REQUESTS) => bundle,
                (None, _) => None,
            };
            assignments.extend(value.map(|value| (name.into(), value.into())));
        }
        assignments
    }

    /// Chooses the variables, and updates the combined files that they name.
    pub fn prepare(
        editor: &mut GuestEditor,
        placeholders: &[String],
        certificate: Option<&ProxyCertificate>,
    ) -> Self {
        let placeholders = placeholders
            .iter()
            .map(|name| (name.clone(), PLACEHOLDER.into()));
        let mut variables = Self {
            for_sessions: placeholders.clone().collect(),
            for_services: placeholders.collect(),
            combined: BTreeMap::new(),
        };
        if let Some(certificate) = certificate {
            let bundle = stores::system_bundle();
            let environment = own_environment(&read(ENVIRONMENT));
            let mut settings = String::from_utf8_lossy(&environment).into_owned();
            let added = variables.extend_settings(editor, &settings, bundle, certificate);
            variables.for_sessions.extend(added);
            settings = format!("{settings}\n{}", systemd_settings());
            let added = variables.extend_settings(editor, &settings, bundle, certificate);
            variables.for_services.extend(added);
            for path in &files_in_profiles() {
                variables.combine(editor, path, certificate);
            }
        }
        for path in entries(DIRECTORY) {
            let is_used = variables
                .combined
                .values()
                .any(|used| path == Path::new(used));
            if !is_used && path.extension().is_some_and(|extension| extension == "pem") {
                editor.remove(&path);
            }
        }
        variables
    }
}

/// Describes each variable in `/etc/environment` that keeps programs from trusting `certificate`.
pub fn check(certificate: &ProxyCertificate) -> Vec<String> {
    let environment = read_text(ENVIRONMENT);
    let fault = |name| match values_of(name, &environment).pop() {
        None | Some("") if name == NODE => Some(format!("{ENVIRONMENT} does not set {name}")),
        Some(path) if path.starts_with('/') && !certificate.is_in_file(path) => Some(format!(
            "{name} in {ENVIRONMENT} names a file that lacks the proxy's CA certificate"
        )),
        _ => None,
    };
    CA_VARIABLES.into_iter().filter_map(fault).collect()
}
