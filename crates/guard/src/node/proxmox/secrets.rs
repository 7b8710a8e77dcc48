//! The secret store, including the values. It is in `/etc/pve/priv`, which only root can read and
//! which pmxcfs replicates to every node.

use std::collections::BTreeMap;

use anyhow::{Result, anyhow, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};

use agentguard_plan::model::name::DnsName;
use agentguard_plan::model::secret::{Secret, SecretName, Secrets};
use agentguard_plan::policy::secrets::migration::migrated;
use agentguard_proxy_protocol::Grant;

use crate::state::SECRETS_FILE;

const VERSION: u32 = 1;
const REVISION: u32 = 1;

/// A secret with its value. The value is stored together with its hosts, so that no edit can send
/// it to another secret's hosts. This type does not implement `Debug`, which would print the value.
#[derive(Serialize, Deserialize)]
struct StoredSecret {
    #[serde(flatten)]
    secret: Secret,
    value: String,
}

/// The contents of the secrets file.
#[derive(Serialize, Deserialize)]
pub struct SecretStore {
    version: u32,
    /// The revision of the rules that the secrets comply with. It is 0 in a file that was last
    /// written by a release before 0.4.0.
    #[serde(default)]
    revision: u32,
    secrets: BTreeMap<SecretName, StoredSecret>,
}

impl SecretStore {
    pub fn parse(file: Option<&[u8]>) -> Result<Self> {
        let Some(bytes) = file else {
            return Ok(Self {
                version: VERSION,
                revision: REVISION,
                secrets: BTreeMap::new(),
            });
        };
        // Omit the parser's message, which may quote a secret value.
        let mut store: Self = serde_json::from_slice(bytes).map_err(|error| {
            anyhow!(
                "{SECRETS_FILE} is damaged at line {}; remove it, and set the secrets again",
                error.line()
            )
        })?;
        ensure!(
            store.version == VERSION,
            "{SECRETS_FILE} was written by a newer agentguard; upgrade this node"
        );
        if store.revision < REVISION {
            store.migrate();
        }
        Ok(store)
    }

    /// Applies the current restrictions to secrets that release 0.2.0 stored. The package upgrade
    /// saves the result. A node without quorum cannot save it, and repeats the migration in memory
    /// until the file is next written.
    fn migrate(&mut self) {
        for stored in self.secrets.values_mut() {
            stored.secret = migrated(stored.secret.clone());
        }
        self.revision = REVISION;
    }

    /// Serializes the store, or returns `None` if it is empty.
    pub fn to_file(&self) -> Result<Option<Vec<u8>>> {
        Ok(if self.secrets.is_empty() {
            None
        } else {
            Some(serde_json::to_vec_pretty(self)?)
        })
    }

    pub fn without_values(&self) -> Secrets {
        self.secrets
            .iter()
            .map(|(name, stored)| (name.clone(), stored.secret.clone()))
            .collect()
    }

    pub fn insert(&mut self, name: SecretName, secret: Secret, value: &str) {
        self.secrets.insert(
            name,
            StoredSecret {
                secret,
                value: value.into(),
            },
        );
    }

    pub fn remove(&mut self, name: &SecretName) {
        self.secrets.remove(name);
    }

    /// Returns the credentials, with their rules, that this secret provides for the given host and
    /// port.
    pub fn grants(&self, secret: &SecretName, host: &DnsName, port: u16) -> Vec<Grant> {
        let Some(stored) = self.secrets.get(secret) else {
            return Vec::new();
        };
        let routes = stored
            .secret
            .routes
            .iter()
            .filter(|route| route.host.name == *host && route.host.port == port);
        let grants = routes.map(|route| {
            let value = match &route.basic_user {
                Some(user) => BASE64_STANDARD.encode(format!("{user}:{}", stored.value)),
                None => stored.value.clone(),
            };
            Grant {
                secret: secret.to_string(),
                header: route.header.clone(),
                value: route.template.replacen("{}", &value, 1),
                rules: route.rules.clone(),
                git: route.git.clone(),
            }
        });
        grants.collect()
    }
}
