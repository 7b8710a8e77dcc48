//! Verifies a server against the certificates of `secret set --ca`.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use pem::{EncodeConfig, LineEnding, Pem};
use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{CertificateError, DigitallySignedStruct, Error, RootCertStore, SignatureScheme};

/// The maximum size of one secret's certificates, which must fit into the proxy's setup message.
const MAX_PEM: usize = 16 << 10;

fn parse(text: &str) -> Result<(Vec<CertificateDer<'static>>, RootCertStore)> {
    const DAMAGED: &str = "a certificate in it is damaged or incomplete; export it again";
    let lines: Vec<_> = text
        .split(['\n', '\r'])
        .map(|line| line.trim_start_matches('\u{feff}').trim())
        .collect();
    let certificates = CertificateDer::pem_slice_iter(lines.join("\n").as_bytes())
        .collect::<Result<Vec<_>, _>>()
        .ok()
        .context(DAMAGED)?;
    ensure!(
        !certificates.is_empty(),
        "it has no certificate; give a PEM file with a line -----BEGIN CERTIFICATE-----"
    );
    let mut roots = RootCertStore::empty();
    for certificate in &certificates {
        roots.add(certificate.clone()).ok().context(DAMAGED)?;
    }
    Ok((certificates, roots))
}

/// Validates a PEM file, and returns only its certificates, so that a private key is never stored.
pub fn normalize(text: &str) -> Result<String> {
    let blocks: Vec<_> = parse(text)?
        .0
        .iter()
        .map(|certificate| Pem::new("CERTIFICATE", certificate.to_vec()))
        .collect();
    let config = EncodeConfig::new().set_line_ending(LineEnding::LF);
    let normalized = pem::encode_many_config(&blocks, config);
    ensure!(
        normalized.len() <= MAX_PEM,
        "its certificates exceed {} KiB; give only the server's CA",
        MAX_PEM >> 10
    );
    Ok(normalized)
}

/// Accepts a certificate that one of the given certificates has issued, or that is one of them.
#[derive(Debug)]
pub struct PrivateCaVerifier {
    certificates: Vec<CertificateDer<'static>>,
    standard: Arc<WebPkiServerVerifier>,
}

impl PrivateCaVerifier {
    pub fn new(pem: &str, provider: Arc<CryptoProvider>) -> Result<Self> {
        let (certificates, roots) = parse(pem)?;
        Ok(Self {
            certificates,
            standard: WebPkiServerVerifier::builder_with_provider(roots.into(), provider)
                .build()?,
        })
    }
}

fn is_outside_validity(error: &Error) -> bool {
    matches!(
        error,
        Error::InvalidCertificate(
            CertificateError::Expired
                | CertificateError::ExpiredContext { .. }
                | CertificateError::NotValidYet
                | CertificateError::NotValidYetContext { .. }
        )
    )
}

impl ServerCertVerifier for PrivateCaVerifier {
    fn verify_server_cert(
        &self,
        end_entity: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let verdict = self
            .standard
            .verify_server_cert(end_entity, intermediates, name, ocsp, now);
        // A self-signed certificate is usually marked as a CA and often lacks a subjectAltName, both
        // of which webpki rejects. An exact match identifies the server without them. webpki checks
        // the validity period first, so no other error hides an expiry.
        match verdict {
            Err(error)
                if self.certificates.contains(end_entity) && !is_outside_validity(&error) =>
            {
                Ok(ServerCertVerified::assertion())
            }
            verdict => verdict,
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.standard
            .verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.standard
            .verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.standard.supported_verify_schemes()
    }
}

#[cfg(test)]
mod tests {
    use rcgen::{BasicConstraints, Certificate, CertificateParams, IsCa, Issuer, KeyPair};

    use super::*;

    const HOST: &str = "git.example.org";

    /// Returns a self-signed certificate like that of `openssl req -x509`.
    fn self_signed(last_year: i32) -> (Certificate, Issuer<'static, KeyPair>) {
        let mut parameters = CertificateParams::default();
        parameters.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        parameters.not_after = rcgen::date_time_ymd(last_year, 1, 1);
        let key = KeyPair::generate().unwrap();
        let certificate = parameters.self_signed(&key).unwrap();
        (certificate, Issuer::new(parameters, key))
    }

    fn issue(name: &str, issuer: &Issuer<KeyPair>) -> Certificate {
        let parameters = CertificateParams::new([name.to_owned()]).unwrap();
        parameters
            .signed_by(&KeyPair::generate().unwrap(), issuer)
            .unwrap()
    }

    #[allow(deprecated, reason = "the test makes no key exchange")]
    fn accepts(trusted: &Certificate, presented: &Certificate) -> bool {
        let provider = rustls::crypto::ring::default_provider().into();
        let name = HOST.try_into().unwrap();
        PrivateCaVerifier::new(&trusted.pem(), provider)
            .unwrap()
            .verify_server_cert(presented.der(), &[], &name, &[], UnixTime::now())
            .is_ok()
    }

    #[test]
    fn only_the_given_certificate_and_those_it_issued_for_the_host_are_accepted() {
        let (own, own_issuer) = self_signed(3000);
        let (other, other_issuer) = self_signed(3000);
        let (expired, _) = self_signed(2001);
        let server = issue(HOST, &own_issuer);
        assert!(accepts(&own, &own) && accepts(&own, &server) && accepts(&server, &server));
        assert!(!accepts(&own, &other) && !accepts(&own, &issue(HOST, &other_issuer)));
        assert!(!accepts(&own, &issue("other.example.org", &own_issuer)));
        assert!(!accepts(&expired, &expired));
    }

    #[test]
    fn a_file_is_reduced_to_its_certificates() {
        let clean = self_signed(3000).0.pem();
        let key = KeyPair::generate().unwrap().serialize_pem();
        for text in [
            format!("\u{feff}{}", clean.replace('\n', "\r\n")),
            format!("subject=CN=a\n{key}{}", clean.trim_end()),
            format!("  {}", clean.replace('\n', " \n  ")),
        ] {
            assert_eq!(normalize(&text).unwrap(), clean);
        }
        for (text, problem) in [
            (key, "no certificate"),
            (format!("{clean}{}", &clean[..200]), "incomplete"),
            (clean.replacen("MII", "AAA", 1), "damaged"),
            (clean.repeat(100), "exceed"),
        ] {
            assert!(normalize(&text).unwrap_err().to_string().contains(problem));
        }
    }
}
