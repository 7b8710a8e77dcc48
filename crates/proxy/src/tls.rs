//! The container's certificate authority, and the TLS client configuration for upstream servers.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Result};
use rcgen::{
    BasicConstraints, CertificateParams, CidrSubnet, DistinguishedName, DnType,
    ExtendedKeyUsagePurpose, GeneralSubtree, IsCa, Issuer, KeyPair, KeyUsagePurpose,
    NameConstraints,
};
use rustls::crypto::ring::kx_group::{SECP256R1, SECP384R1, X25519};
use rustls::crypto::{CryptoProvider, SupportedKxGroup};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, ClientConnection, RootCertStore, ServerConfig};
use time::{Duration, OffsetDateTime};
use tokio::io::{AsyncRead, BufReader};

use crate::private_ca::PrivateCaVerifier;

const ROOTS: &str = "/etc/ssl/certs/ca-certificates.crt";
const READ_AHEAD: usize = 32 << 10;
pub const HTTP_1: &[u8] = b"http/1.1";
pub const HTTP_2: &[u8] = b"h2";
/// The ALPN protocol that `agentguard verify` offers. It sends no request, so a failure is
/// signalled by a TLS alert or by closing without a reply.
pub const PROBE: &[u8] = b"agentguard-probe";

/// The key exchange groups for upstream servers. By default rustls prefers P-384, which is slow and
/// costs a round trip because few peers start with it.
static UPSTREAM_KX_GROUPS: &[&dyn SupportedKxGroup] = &[X25519, SECP256R1, SECP384R1];
static GUEST_KX_GROUPS: &[&dyn SupportedKxGroup] = &[X25519, SECP256R1];

/// A pair of configurations: one for HTTP/1.1 only, and one that prefers HTTP/2.
type ByProtocol<T> = [Arc<T>; 2];

#[allow(
    deprecated,
    reason = "ring lacks post-quantum key exchange, which the manual states"
)]
fn provider(kx_groups: &[&'static dyn SupportedKxGroup]) -> Arc<CryptoProvider> {
    Arc::new(CryptoProvider {
        kx_groups: kx_groups.into(),
        ..rustls::crypto::ring::default_provider()
    })
}

fn protocols(with_http_2: bool) -> Vec<Vec<u8>> {
    if with_http_2 {
        vec![HTTP_2.into(), HTTP_1.into()]
    } else {
        vec![HTTP_1.into()]
    }
}

/// Buffers reads from the socket, because rustls would otherwise make a system call for every 4
/// KiB.
pub fn read_ahead<S: AsyncRead>(socket: S) -> BufReader<S> {
    BufReader::with_capacity(READ_AHEAD, socket)
}

/// The TLS client configurations for connecting to upstream servers.
pub struct ClientConfigs(ByProtocol<ClientConfig>);

impl ClientConfigs {
    pub fn with_system_roots() -> Result<Self> {
        let all =
            CertificateDer::pem_file_iter(ROOTS).with_context(|| format!("cannot read {ROOTS}"))?;
        Self::with_roots(all.flatten())
    }

    pub fn with_roots<'a>(
        certificates: impl IntoIterator<Item = CertificateDer<'a>>,
    ) -> Result<Self> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(certificates);
        let config = ClientConfig::builder_with_provider(provider(UPSTREAM_KX_GROUPS))
            .with_safe_default_protocol_versions()?
            .with_root_certificates(roots)
            .with_no_client_auth();
        Ok(Self::for_each_protocol(&config))
    }

    /// Trusts only the given certificates, which are in PEM format.
    pub fn with_private_ca(certificates: &str) -> Result<Self> {
        let provider = provider(UPSTREAM_KX_GROUPS);
        let verifier = PrivateCaVerifier::new(certificates, provider.clone())?;
        let config = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(verifier))
            .with_no_client_auth();
        Ok(Self::for_each_protocol(&config))
    }

    fn for_each_protocol(config: &ClientConfig) -> Self {
        Self([false, true].map(|with_http_2| {
            let mut config = config.clone();
            config.alpn_protocols = protocols(with_http_2);
            Arc::new(config)
        }))
    }

    pub fn config(&self, with_http_2: bool) -> Arc<ClientConfig> {
        self.0[usize::from(with_http_2)].clone()
    }
}

/// Returns the bytes of a ClientHello for `name`, for use by `agentguard verify`.
pub fn probe_hello(name: &str) -> Result<Vec<u8>> {
    let mut config = ClientConfig::builder_with_provider(provider(UPSTREAM_KX_GROUPS))
        .with_safe_default_protocol_versions()?
        .with_root_certificates(RootCertStore::empty())
        .with_no_client_auth();
    config.alpn_protocols = vec![HTTP_1.into(), PROBE.into()];
    let mut bytes = Vec::new();
    ClientConnection::new(Arc::new(config), name.to_owned().try_into()?)?.write_tls(&mut bytes)?;
    Ok(bytes)
}

/// The container's certificate authority. Name constraints restrict it to the hosts that have a
/// secret.
pub struct CertificateAuthority {
    /// The private key. Both the key and the certificate are in PEM format.
    pub key: String,
    pub certificate: Option<String>,
    servers: BTreeMap<String, ByProtocol<ServerConfig>>,
}

fn parameters(common_name: &str, names: Vec<String>) -> Result<CertificateParams> {
    let mut parameters = CertificateParams::new(names)?;
    parameters.distinguished_name = DistinguishedName::new();
    parameters
        .distinguished_name
        .push(DnType::CommonName, common_name);
    // The long validity is harmless, because the key is deleted when the container stops.
    parameters.not_before = OffsetDateTime::now_utc() - Duration::days(2);
    parameters.not_after = OffsetDateTime::now_utc() + Duration::days(3650);
    Ok(parameters)
}

fn server(name: &str, issuer: &Issuer<KeyPair>) -> Result<ByProtocol<ServerConfig>> {
    let mut parameters = parameters(name, vec![name.into()])?;
    parameters.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
    // Python 3.13 rejects a certificate without this extension.
    parameters.use_authority_key_identifier_extension = true;
    let key = KeyPair::generate()?;
    let chain = vec![parameters.signed_by(&key, issuer)?.der().clone()];
    let config = ServerConfig::builder_with_provider(provider(GUEST_KX_GROUPS))
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(chain, PrivateKeyDer::Pkcs8(key.serialize_der().into()))?;
    Ok([false, true].map(|with_http_2| {
        let mut config = config.clone();
        config.alpn_protocols = protocols(with_http_2);
        Arc::new(config)
    }))
}

impl CertificateAuthority {
    pub fn new(key: Option<&str>, names: &[String]) -> Result<Self> {
        let key_pair = key.map_or_else(KeyPair::generate, KeyPair::from_pem)?;
        let key = key_pair.serialize_pem();
        // Make the name unique, because clients look up the issuer by name and may still have the
        // certificate from an earlier start.
        let tag: String = key_pair
            .public_key_raw()
            .iter()
            .skip(1)
            .take(6)
            .map(|byte| format!("{byte:02x}"))
            .collect();
        let mut parameters = parameters(&format!("agentguard proxy {tag}"), Vec::new())?;
        parameters.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        parameters.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        let every_address = [
            CidrSubnet::V4([0; 4], [0; 4]),
            CidrSubnet::V6([0; 16], [0; 16]),
        ];
        parameters.name_constraints = Some(NameConstraints {
            permitted_subtrees: names.iter().cloned().map(GeneralSubtree::DnsName).collect(),
            excluded_subtrees: every_address.map(GeneralSubtree::IpAddress).into(),
        });
        // With no names, the constraint would permit every name.
        let certificate = if names.is_empty() {
            None
        } else {
            Some(parameters.self_signed(&key_pair)?.pem())
        };
        let issuer = Issuer::new(parameters, key_pair);
        let servers = names
            .iter()
            .map(|name| Ok((name.clone(), server(name, &issuer)?)))
            .collect::<Result<_>>()?;
        Ok(Self {
            key,
            certificate,
            servers,
        })
    }

    pub fn config(&self, name: &str, with_http_2: bool) -> Option<Arc<ServerConfig>> {
        Some(self.servers.get(name)?[usize::from(with_http_2)].clone())
    }
}
