//! The definition of a secret: which hosts it is sent to, and how. The value is stored separately,
//! so these types cannot leak it.

use std::collections::BTreeMap;
use std::fmt;
use std::net::Ipv4Addr;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use agentguard_proxy_protocol::{GitAccess, RequestRule};

use super::name::DnsName;
use super::net::serde_as_text;

/// The value of a secret's environment variables inside the guest.
pub const PLACEHOLDER: &str = "agentguard-placeholder";

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SecretName(String);

impl FromStr for SecretName {
    type Err = String;

    /// Parses a name. The error does not quote the input, which may be a key that was pasted in the
    /// wrong place.
    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim().to_lowercase();
        let is_plain = text
            .bytes()
            .all(|b| b.is_ascii_alphanumeric() || b"-_".contains(&b));
        if !is_plain || !text.starts_with(|c: char| c.is_ascii_alphabetic()) || text.len() > 24 {
            return Err(
                "a secret's name has up to 24 letters, digits, - and _; its value never goes here"
                    .into(),
            );
        }
        Ok(Self(text))
    }
}

impl fmt::Display for SecretName {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}

serde_as_text!(SecretName);

/// A host that a secret is sent to.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct SecretHost {
    pub name: DnsName,
    pub port: u16,
    /// The address of a host on the LAN. Without it, the proxy connects only to public addresses.
    pub address: Option<Ipv4Addr>,
}

impl fmt::Display for SecretHost {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}", self.name)?;
        if self.port != 443 {
            write!(f, ":{}", self.port)?;
        }
        self.address
            .map_or(Ok(()), |address| write!(f, " at {address}"))
    }
}

/// How a secret is sent to one host, and which requests it applies to.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SecretRoute {
    pub host: SecretHost,
    pub header: String,
    /// The header's value, in which `{}` is replaced with the secret.
    pub template: String,
    /// The user for HTTP Basic authentication. If set, `{}` is replaced with the encoded user and
    /// secret.
    pub basic_user: Option<String>,
    pub rules: Vec<RequestRule>,
    pub git: Option<GitAccess>,
}

/// A secret's routes and environment variables.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Secret {
    pub routes: Vec<SecretRoute>,
    pub variables: Vec<String>,
    /// The certificates, in PEM format, that replace the node's trusted CAs for these hosts.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ca: Option<String>,
}

pub type Secrets = BTreeMap<SecretName, Secret>;

/// The part of a secret's definition that is stored in a container's plan.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PlannedSecret {
    pub name: SecretName,
    pub hosts: Vec<SecretHost>,
    pub variables: Vec<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ca: Option<String>,
}

impl Secret {
    /// Describes the repository and branch limits. Returns `None` if this is not a git secret.
    pub fn git_limits(&self) -> Option<String> {
        let git = self.routes.iter().find_map(|route| route.git.as_ref())?;
        let pushes = match &git.branches {
            None => "pushes anywhere".into(),
            Some(branches) if branches.is_empty() => "no pushes".into(),
            Some(branches) => format!("pushes to {}", branches.join(", ")),
        };
        let repositories = if git.repositories == ["*"] {
            "every repository".into()
        } else {
            git.repositories.join(", ")
        };
        Some(format!("{repositories}; {pushes}"))
    }

    pub fn planned(&self, name: &SecretName) -> PlannedSecret {
        let hosts = self.routes.iter().map(|route| route.host.clone()).collect();
        PlannedSecret {
            name: name.clone(),
            hosts,
            variables: self.variables.clone(),
            ca: self.ca.clone(),
        }
    }
}
