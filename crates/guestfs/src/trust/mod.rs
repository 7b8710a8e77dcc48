//! Installs the secret placeholders and the proxy's CA certificate in a guest. This runs inside the
//! guest's tree.
//!
//! None of the guest's programs is run, because the files must be ready before its init starts. The
//! certificate goes into the distribution's directory for local CAs, so that it survives when the
//! guest regenerates its stores, and directly into each store that has already been generated.

mod assignments;
mod certificates;
mod editor;
mod environment;
mod key_store;
mod marked_block;
mod stores;
mod variables;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use agentguard_guard::node::placeholders::CERTIFICATE;

use certificates::ProxyCertificate;
use editor::GuestEditor;
use variables::GuestVariables;

/// The CA certificate and placeholder variables to install. The default value removes everything
/// that was installed.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct TrustConfig {
    pub certificate: Option<String>,
    pub variables: Vec<String>,
}

fn parse(certificate: &str) -> Result<ProxyCertificate> {
    ProxyCertificate::parse(certificate).context("the proxy's CA certificate is malformed")
}

/// Updates the guest's trust stores and environment to match `trust`. A file that cannot be updated
/// does not prevent the others from being updated.
pub fn install(trust: &TrustConfig) -> Result<()> {
    let certificate = trust.certificate.as_deref().map(parse).transpose()?;
    let mut editor = GuestEditor::open();
    stores::update(&mut editor, certificate.as_ref());
    let variables = GuestVariables::prepare(&mut editor, &trust.variables, certificate.as_ref());
    environment::update(&mut editor, &variables);
    editor.finish(certificate.is_none() && trust.variables.is_empty())
}

/// Describes each of the guest's trust settings that lacks `certificate`.
pub fn check(certificate: &str) -> Result<Vec<String>> {
    let certificate = parse(certificate)?;
    let mut faults = stores::check(&certificate);
    if !certificate.is_in_file(CERTIFICATE) {
        faults.push(format!("{CERTIFICATE} lacks the proxy's CA certificate"));
    }
    faults.extend(variables::check(&certificate));
    Ok(faults)
}
