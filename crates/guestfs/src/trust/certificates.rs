//! The proxy's CA certificate, and files that hold certificates in PEM format.

use std::ops::Range;
use std::path::Path;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use memchr::memmem;

use super::editor::read;
use super::marked_block::is_marker;

/// The start of the common name of every CA that a proxy has created.
const NAME_PREFIX: &str = "agentguard proxy ";

/// Returns whether a DER certificate is a proxy's CA, from this start or an earlier one.
pub fn is_proxy_ca(der: &[u8]) -> bool {
    memmem::find(der, NAME_PREFIX.as_bytes()).is_some()
}

/// A certificate in a PEM file.
pub struct PemCertificate {
    /// The position of its lines in the file.
    pub range: Range<usize>,
    pub der: Vec<u8>,
}

/// Returns the certificates in a PEM file, with their positions. Anything else is skipped.
pub fn certificates_in(file: &[u8]) -> Vec<PemCertificate> {
    let mut found = Vec::new();
    let mut start = None;
    let mut body = Vec::new();
    let mut end = 0;
    for line in file.split_inclusive(|byte| *byte == b'\n') {
        end += line.len();
        match line.trim_ascii() {
            b"-----BEGIN CERTIFICATE-----" | b"-----BEGIN TRUSTED CERTIFICATE-----" => {
                start = Some(end - line.len());
                body.clear();
            }
            b"-----END CERTIFICATE-----" | b"-----END TRUSTED CERTIFICATE-----" => {
                if let (Some(start), Ok(der)) = (start.take(), BASE64_STANDARD.decode(&body)) {
                    found.push(PemCertificate {
                        range: start..end,
                        der,
                    });
                }
            }
            text => body.extend_from_slice(text),
        }
    }
    found
}

/// Returns a bundle in which `certificate` is the only proxy CA. The rest of the file is unchanged.
pub fn bundle_with(old: &[u8], certificate: Option<&ProxyCertificate>) -> Vec<u8> {
    let mut installed = certificates_in(old);
    installed.retain(|found| is_proxy_ca(&found.der));
    if let ([only], Some(wanted)) = (&installed[..], certificate)
        && only.der == wanted.der
    {
        return old.into();
    }
    let mut rest = old.to_vec();
    for found in installed.into_iter().rev() {
        rest.drain(found.range);
    }
    // p11-kit writes each certificate's name as a comment, and earlier releases wrote markers.
    let label = format!("# {NAME_PREFIX}");
    let lines = rest.split_inclusive(|byte| *byte == b'\n');
    let kept = lines.filter(|line| !is_marker(line) && !line.starts_with(label.as_bytes()));
    let mut new = kept.collect::<Vec<_>>().concat();
    if let Some(certificate) = certificate {
        if !new.is_empty() && !new.ends_with(b"\n") {
            new.push(b'\n');
        }
        new.extend(certificate.pem.bytes());
    }
    new
}

/// The CA certificate of a container's proxy.
pub struct ProxyCertificate {
    pub pem: String,
    pub der: Vec<u8>,
    /// The name under which OpenSSL looks the certificate up in a hashed directory.
    pub subject_hash: String,
}

/// Computes `openssl x509 -subject_hash`. OpenSSL first converts the subject to lower-case UTF-8,
/// which a proxy's subject already is.
fn subject_hash(der: &[u8]) -> Option<String> {
    let fields = |der: &[u8]| {
        yasna::parse_der(der, |reader| {
            reader.collect_sequence_of(|field| field.read_der())
        })
        .ok()
    };
    // The subject follows the version, serial number, algorithm, issuer and validity (RFC 5280).
    let subject = fields(fields(fields(der)?.first()?)?.get(5)?)?.concat();
    let [a, b, c, d, ..] = sha1_smol::Sha1::from(subject).digest().bytes();
    Some(format!("{:08x}", u32::from_le_bytes([a, b, c, d])))
}

impl ProxyCertificate {
    pub fn parse(pem: &str) -> Option<Self> {
        let der = certificates_in(pem.as_bytes()).pop()?.der;
        Some(Self {
            pem: pem.into(),
            subject_hash: subject_hash(&der)?,
            der,
        })
    }

    pub fn is_in_file(&self, path: impl AsRef<Path>) -> bool {
        // In a `TRUSTED CERTIFICATE`, the trust settings follow the certificate.
        certificates_in(&read(path))
            .iter()
            .any(|found| found.der.starts_with(&self.der))
    }
}

#[cfg(test)]
pub mod tests {
    use std::process::Command;

    use super::*;

    /// Creates a certificate with OpenSSL, and returns it with the subject hash that OpenSSL gives.
    pub fn generate(name: &str) -> (ProxyCertificate, String) {
        let script = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes \
                      -keyout - -subj \"/CN=$0\" | openssl x509 -subject_hash";
        let output = Command::new("sh")
            .args(["-c", script, name])
            .output()
            .unwrap();
        let output = String::from_utf8(output.stdout).unwrap();
        let (hash, pem) = output.split_once('\n').unwrap();
        (ProxyCertificate::parse(pem).unwrap(), hash.into())
    }

    #[test]
    fn the_subject_hash_is_that_of_openssl() {
        let (certificate, hash) = generate("agentguard proxy 0123456789ab");
        assert_eq!(certificate.subject_hash, hash);
    }

    #[test]
    fn a_bundle_loses_only_earlier_proxy_cas() {
        let [own, earlier, current] =
            ["Lab", "agentguard proxy 01", "agentguard proxy 02"].map(|name| generate(name).0);
        let original = [b"# \xe9\n", own.pem.as_bytes(), own.pem.as_bytes()].concat();
        for installed in [
            format!("# agentguard proxy 01\n{}", earlier.pem),
            format!("# BEGIN agentguard\n{}", earlier.pem),
            earlier.pem.replace('\n', "\r\n").repeat(2),
        ] {
            let old = [
                b"# \xe9\n",
                own.pem.as_bytes(),
                installed.as_bytes(),
                own.pem.as_bytes(),
            ];
            let new = bundle_with(&old.concat(), Some(&current));
            assert_eq!(new, [&original, current.pem.as_bytes()].concat());
            assert_eq!(bundle_with(&new, Some(&current)), new);
            assert_eq!(bundle_with(&new, None), original);
        }
    }
}
