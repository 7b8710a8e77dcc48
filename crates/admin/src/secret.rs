//! The `secret set`, `secret list` and `secret remove` commands.

use std::ffi::OsString;
use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::Serialize;

use agentguard_dns::upstream;
use agentguard_guard::gather;
use agentguard_guard::node::proxmox::pmxcfs::{self, require_quorum};
use agentguard_guard::node::proxmox::policy_store;
use agentguard_guard::node::proxmox::secrets::SecretStore;
use agentguard_guard::node::proxy;
use agentguard_guard::state::SECRETS_FILE;
use agentguard_plan::command;
use agentguard_plan::judge::identity::Identity;
use agentguard_plan::model::finding::{Finding, Id};
use agentguard_plan::model::fix::Fix;
use agentguard_plan::model::plan::PRIVATE;
use agentguard_plan::model::secret::{Secret, SecretName};
use agentguard_plan::model::text::{join, join_commas};
use agentguard_plan::policy::secrets::{SecretOptions, clash};
use agentguard_proxy_protocol::subscription;
use agentguard_pve::id::Vmid;
use agentguard_sys::run;

use crate::change::steps::Steps;
use crate::change::summary::Summary;
use crate::set::shared::apply_to;

const MAX_CA_FILE: u64 = 1 << 20;
const CA_TIMEOUT: Duration = Duration::from_secs(30);

/// A guarded container that lists a secret.
struct SecretUser {
    vmid: Vmid,
    node: String,
    /// The other secrets that it lists.
    others: Vec<SecretName>,
}

/// Returns the guarded containers in the cluster that list this secret.
fn users(name: &SecretName) -> Result<Vec<SecretUser>> {
    let policy = policy_store::policy();
    let mut users = Vec::new();
    for (node, container) in gather::guarded_in_cluster(|_| true)? {
        let mut listed = Identity::of(&container, &policy).policy.listed_secrets();
        if listed.contains(name) {
            listed.retain(|other| other != name);
            users.push(SecretUser {
                vmid: container.vmid,
                node,
                others: listed,
            });
        }
    }
    Ok(users)
}

/// Pins each host on the LAN to its current address, so that a later DNS answer cannot redirect the
/// secret.
fn pin_local_hosts(secret: &mut Secret) -> Result<()> {
    let node = gather::node()?;
    let public = node.policy.defaults().public;
    let is_local = |address| {
        PRIVATE.iter().any(|net| net.contains(address))
            && !public.iter().any(|net| net.contains(address))
    };
    for host in secret
        .routes
        .iter_mut()
        .map(|route| &mut route.host)
        .filter(|host| host.address.is_none())
    {
        let address = upstream::addresses(
            &node.environment.resolvers,
            &host.name,
            upstream::QUERY_TIMEOUT,
        )
        .first()
        .copied();
        host.address =
            address.filter(|ip| is_local(*ip) && !ip.is_loopback() && !ip.is_unspecified());
    }
    Ok(())
}

/// Returns the certificates in a PEM file. The proxy program parses them, because it alone links a
/// TLS library.
fn read_certificates(path: &Path) -> Result<String> {
    let path = path.to_owned();
    let bytes = run::with_timeout(CA_TIMEOUT, move || {
        let mut bytes = Vec::new();
        File::open(path)?
            .take(MAX_CA_FILE + 1)
            .read_to_end(&mut bytes)?;
        std::io::Result::Ok(bytes)
    })??;
    ensure!(
        bytes.len() as u64 <= MAX_CA_FILE,
        "it is larger than 1 MiB; give only the server's CA"
    );
    let text = String::from_utf8(bytes).ok().context(
        "it is not PEM text in UTF-8; to convert a DER file: openssl x509 -inform der -in FILE -out ca.pem",
    )?;
    let mut command = run::system(proxy::PROGRAM);
    let output = run::capture(command.arg("certificates"), &text, CA_TIMEOUT)?;
    ensure!(output.status.success(), output.error_summary());
    serde_json::from_str::<Result<String, String>>(&output.stdout)?
        .map_err(|problem| anyhow!(problem))
}

/// Builds a secret's definition from the command's options. Without options, or with only a CA
/// file, an existing secret keeps the rest of its definition.
pub fn describe(
    name: &SecretName,
    description: &SecretOptions,
    ca_file: Option<&Path>,
) -> Result<Secret> {
    require_quorum()?;
    let mut secret = definition(name, description)?;
    if let Some(path) = ca_file {
        let certificates = read_certificates(path)
            .map_err(|error| anyhow!("cannot use --ca {}: {error:#}", path.display()))?;
        secret.ca = Some(certificates);
    }
    refuse_clash(name, &secret)?;
    Ok(secret)
}

/// Fails if the new definition would clash with another secret of a container that lists it.
fn refuse_clash(name: &SecretName, secret: &Secret) -> Result<()> {
    let mut secrets = pmxcfs::secrets()?.without_values();
    let earlier = secrets.insert(name.clone(), secret.clone());
    if earlier.is_some_and(|earlier| earlier.routes == secret.routes) {
        return Ok(());
    }
    for user in users(name)? {
        for other in user.others {
            clash::check(&secrets, &[name.clone(), other])
                .map_err(|problem| anyhow!("for CT {}, {problem}", user.vmid))?;
        }
    }
    Ok(())
}

fn definition(name: &SecretName, description: &SecretOptions) -> Result<Secret> {
    if *description == SecretOptions::default()
        && let Some(secret) = pmxcfs::secrets()?.without_values().remove(name)
    {
        return Ok(secret);
    }
    let mut secret = description
        .secret(name)
        .map_err(|problem| anyhow!(problem))?;
    if !description.hosts.is_empty() {
        pin_local_hosts(&mut secret)?;
    }
    Ok(secret)
}

/// Edits the secret store and applies the change to the secret's users on this node. On other
/// nodes, the service applies it. Returns all users.
fn change(
    steps: &mut Steps,
    name: &SecretName,
    what: String,
    edit: impl Fn(&mut SecretStore),
) -> Result<Vec<SecretUser>> {
    steps.run(what, || pmxcfs::edit_secrets(edit))?;
    let here = pmxcfs::node_name()?;
    let users = users(name)?;
    for user in users.iter().filter(|user| user.node == here) {
        apply_to(steps, user.vmid);
    }
    Ok(users)
}

/// The result of `secret set`. It does not contain the value.
#[derive(Serialize)]
pub struct SecretStored {
    #[serde(skip)]
    pub name: SecretName,
    #[serde(skip)]
    pub secret: Secret,
    #[serde(skip)]
    pub has_users: bool,
}

impl Summary for SecretStored {
    fn summary(&self) -> String {
        let Self {
            name,
            secret,
            has_users,
        } = self;
        let hosts = join(secret.routes.iter().map(|route| &route.host));
        let hint = if !has_users {
            format!("; to give it to a container: agentguard set CT --secrets {name}")
        } else {
            String::new()
        };
        let git = secret
            .git_limits()
            .map(|limits| format!(" (git: {limits})"))
            .unwrap_or_default();
        format!("the secret {name} is set, for {hosts}{git}{hint}")
    }
}

pub fn set(
    steps: &mut Steps,
    name: &SecretName,
    secret: &Secret,
    value: &str,
) -> Result<SecretStored> {
    let replaces_options = |earlier: &Secret| {
        earlier.routes != secret.routes
            || earlier.variables != secret.variables
            || (earlier.ca.is_some() && secret.ca.is_none())
    };
    if pmxcfs::secrets()?
        .without_values()
        .get(name)
        .is_some_and(replaces_options)
    {
        steps.confirm(&format!(
            "These options replace all existing options of the secret {name}, including its limits. Continue?"
        ))?;
    }
    let store = |store: &mut SecretStore| store.insert(name.clone(), secret.clone(), value);
    let users = change(
        steps,
        name,
        format!("store the secret {name} in {SECRETS_FILE}"),
        store,
    )?;
    Ok(SecretStored {
        name: name.clone(),
        secret: secret.clone(),
        has_users: !users.is_empty(),
    })
}

/// The result of `secret remove`.
#[derive(Serialize)]
pub struct SecretRemoved {
    #[serde(skip)]
    pub name: SecretName,
}

impl Summary for SecretRemoved {
    fn summary(&self) -> String {
        let name = &self.name;
        format!("the secret {name} is removed")
    }
}

pub fn remove(steps: &mut Steps, name: &SecretName) -> Result<SecretRemoved> {
    require_quorum()?;
    ensure!(
        pmxcfs::secrets()?.without_values().contains_key(name),
        "there is no such secret; see `agentguard secret list`"
    );
    steps.confirm(&format!(
        "Remove the secret {name}? Its value cannot be recovered."
    ))?;
    for user in change(steps, name, format!("remove the secret {name}"), |store| {
        store.remove(name)
    })? {
        let SecretUser { vmid, node, others } = user;
        let label = if node == pmxcfs::node_name()? {
            String::new()
        } else {
            format!("on node {node}")
        };
        let fix = Fix::run(
            label,
            command!["agentguard", "set", vmid, "--secrets", join_commas(others)],
        );
        steps.findings.push(
            Finding::warn(Id::NoSecret, format!("CT {vmid} still lists the secret")).fix(fix),
        );
    }
    Ok(SecretRemoved { name: name.clone() })
}

/// Fails if a command's environment has a Claude subscription token while the container has a
/// secret for Anthropic's API. Claude Code would prefer the secret's placeholder, so the proxy would
/// never see the token.
pub fn refuse_subscription<'a>(
    vmid: Vmid,
    values: impl IntoIterator<Item = &'a OsString>,
) -> Result<()> {
    const HOST: &str = "api.anthropic.com";
    let Some(token) = values
        .into_iter()
        .find_map(|value| subscription::sign_in_token(HOST, &value.to_string_lossy()))
    else {
        return Ok(());
    };
    let identity = Identity::of(&gather::container(vmid)?, &policy_store::policy());
    for secret in &identity.policy.secrets {
        if secret.hosts.iter().any(|host| host.name.as_str() == HOST) {
            bail!(subscription::conflict(token, &secret.name.to_string()));
        }
    }
    Ok(())
}

/// A secret's definition and its users, without its value.
#[derive(Serialize)]
pub struct ListedSecret {
    pub name: SecretName,
    #[serde(flatten)]
    pub definition: Secret,
    pub containers: Vec<Vmid>,
}

/// The result of `secret list`.
#[derive(Serialize)]
pub struct SecretList {
    pub secrets: Vec<ListedSecret>,
}

/// Lists the stored secrets.
pub fn list() -> Result<SecretList> {
    let mut secrets = Vec::new();
    for (name, definition) in pmxcfs::secrets()?.without_values() {
        let containers = users(&name)?.iter().map(|user| user.vmid).collect();
        secrets.push(ListedSecret {
            name,
            definition,
            containers,
        });
    }
    Ok(SecretList { secrets })
}
