//! Edits a Java key store in the JKS format, which Debian's `ca-certificates-java` and p11-kit
//! generate.

use super::certificates::is_proxy_ca;

/// The magic number and the format version.
const HEADER: &[u8] = b"\xfe\xed\xfe\xed\0\0\0\x02";
/// The password of every distribution's store. It only protects the checksum.
const PASSWORD: &str = "changeit";
/// The alias that Debian's hook gives the certificate, so that the hook does not add it twice.
const ALIAS: &[u8] = b"debian:agentguard.pem";
const PRIVATE_KEY: u32 = 1;
const TRUSTED_CERTIFICATE: u32 = 2;

fn checksum(content: &[u8]) -> [u8; 20] {
    let password: Vec<_> = PASSWORD.encode_utf16().flat_map(u16::to_be_bytes).collect();
    let salted = [&password[..], b"Mighty Aphrodite", content].concat();
    sha1_smol::Sha1::from(salted).digest().bytes()
}

/// Consumes a big-endian number of `width` bytes.
fn number(input: &mut &[u8], width: usize) -> Option<u32> {
    let bytes = input.split_off(..width)?;
    Some(
        bytes
            .iter()
            .fold(0, |sum, byte| sum << 8 | u32::from(*byte)),
    )
}

/// Consumes a field that is preceded by a length of `width` bytes.
fn field<'a>(input: &mut &'a [u8], width: usize) -> Option<&'a [u8]> {
    let length = number(input, width)? as usize;
    input.split_off(..length)
}

/// Consumes a certificate and the name of its type.
fn certificate<'a>(input: &mut &'a [u8]) -> Option<&'a [u8]> {
    field(input, 2)?;
    field(input, 4)
}

struct KeyStoreEntry<'a> {
    encoded: &'a [u8],
    /// The certificate, unless the entry is a private key.
    trusted: Option<&'a [u8]>,
}

fn entry<'a>(input: &mut &'a [u8]) -> Option<KeyStoreEntry<'a>> {
    let start = *input;
    let kind = number(input, 4)?;
    let _alias = field(input, 2)?;
    let _timestamp = input.split_off(..8)?;
    let trusted = match kind {
        TRUSTED_CERTIFICATE => Some(certificate(input)?),
        PRIVATE_KEY => {
            field(input, 4)?;
            for _ in 0..number(input, 4)? {
                certificate(input)?;
            }
            None
        }
        _ => return None,
    };
    let encoded = start.get(..start.len() - input.len())?;
    Some(KeyStoreEntry { encoded, trusted })
}

fn encode_entry(der: &[u8]) -> Vec<u8> {
    let parts: [&[u8]; 7] = [
        &TRUSTED_CERTIFICATE.to_be_bytes(),
        &(ALIAS.len() as u16).to_be_bytes(),
        ALIAS,
        &0_u64.to_be_bytes(),
        b"\0\x05X.509",
        &(der.len() as u32).to_be_bytes(),
        der,
    ];
    parts.concat()
}

/// A parsed key store.
pub struct KeyStore<'a>(Vec<KeyStoreEntry<'a>>);

impl<'a> KeyStore<'a> {
    /// Returns `None` if the store is damaged, or has another format or password.
    pub fn parse(file: &'a [u8]) -> Option<Self> {
        let (content, sum) = file.split_last_chunk()?;
        let mut input = content.strip_prefix(HEADER)?;
        let entries: Option<_> = (0..number(&mut input, 4)?)
            .map(|_| entry(&mut input))
            .collect();
        (input.is_empty() && checksum(content) == *sum).then_some(Self(entries?))
    }

    pub fn trusts(&self, der: &[u8]) -> bool {
        self.0.iter().any(|entry| entry.trusted == Some(der))
    }

    /// Encodes the store with `der` as its only proxy CA.
    pub fn encode_with(&self, der: Option<&[u8]>) -> Vec<u8> {
        let is_stale = |found| is_proxy_ca(found) && Some(found) != der;
        let kept = self
            .0
            .iter()
            .filter(|entry| !entry.trusted.is_some_and(is_stale));
        let mut entries: Vec<_> = kept.map(|entry| entry.encoded).collect();
        let added = der.filter(|der| !self.trusts(der)).map(encode_entry);
        entries.extend(added.as_deref());
        let count = (entries.len() as u32).to_be_bytes();
        let mut file = [HEADER, &count, &entries.concat()].concat();
        file.extend(checksum(&file));
        file
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn store_of(entries: &[&[u8]]) -> Vec<u8> {
        let content = [HEADER, &[0, 0, 0, entries.len() as u8], &entries.concat()].concat();
        [&content[..], &checksum(&content)].concat()
    }

    #[test]
    fn only_the_proxy_ca_changes() {
        let key = b"\0\0\0\x01\0\x01k12345678\0\0\0\x03key\0\0\0\x01\0\x05X.509\0\0\0\x04leaf";
        let own = encode_entry(b"Lab");
        let current = b"agentguard proxy 02";
        let old = store_of(&[key, &encode_entry(b"agentguard proxy 01"), &own]);
        let new = KeyStore::parse(&old).unwrap().encode_with(Some(current));
        assert_eq!(new, store_of(&[key, &own, &encode_entry(current)]));
        let store = KeyStore::parse(&new).unwrap();
        assert_eq!(store.encode_with(Some(current)), new);
        assert_eq!(store.encode_with(None), store_of(&[key, &own]));
    }

    #[test]
    fn a_damaged_store_is_not_parsed() {
        let file = store_of(&[&encode_entry(b"Lab")]);
        assert!(KeyStore::parse(&file).is_some());
        for index in 0..file.len() {
            let mut changed = file.clone();
            changed[index] ^= 0xff;
            assert!(KeyStore::parse(&changed).is_none());
            assert!(KeyStore::parse(&file[..index]).is_none());
        }
    }
}
