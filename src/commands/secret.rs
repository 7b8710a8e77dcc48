//! `secret set`, `secret list` and `secret remove`.

use anyhow::{Result, anyhow, ensure};

use super::set_shared::apply;
use super::steps::Steps;
use crate::guard::gather;
use crate::judge::identity::Identity;
use crate::model::dns::{ADDRESS, UpstreamReply};
use crate::model::finding::{Finding, Id};
use crate::model::plan::PRIVATE;
use crate::model::secret::{Secret, SecretName};
use crate::model::text::join;
use crate::node::dns::upstream;
use crate::node::proxmox::pmxcfs::{self, require_quorum};
use crate::node::proxmox::secrets::{FILE, Store};
use crate::policy::secrets::Description;
use crate::pve::id::Vmid;

/// The guarded containers that list it, each with its node.
pub fn users(name: &SecretName) -> Result<Vec<(String, Vmid)>> {
    let policy = pmxcfs::policy();
    let mut users = Vec::new();
    for (node, container) in gather::guarded_in_cluster(|_| true)? {
        let own = Identity::of(&container, &policy).policy;
        if own.missing_secrets.contains(name) || own.secrets.iter().any(|secret| secret.name == *name) {
            users.push((node, container.vmid));
        }
    }
    Ok(users)
}

/// A host on the LAN keeps the address that it has now, so that no later answer from DNS leads elsewhere.
fn pin_local_hosts(secret: &mut Secret) -> Result<()> {
    let node = gather::node()?;
    let public = node.policy.defaults().public;
    let is_local = |address| {
        PRIVATE.iter().any(|net| net.contains(address)) && !public.iter().any(|net| net.contains(address))
    };
    for host in secret.routes.iter_mut().map(|route| &mut route.host).filter(|host| host.address.is_none()) {
        let ask = |resolver: &_| upstream::ask(*resolver, &host.name, ADDRESS, upstream::TURN);
        if let Some(UpstreamReply::Found(found)) = node.around.resolvers.iter().take(3).find_map(ask) {
            host.address = found
                .addresses()
                .first()
                .copied()
                .filter(|own| is_local(*own) && !own.is_loopback() && !own.is_unspecified());
        }
    }
    Ok(())
}

/// Without any option, a secret that exists stays as it is, and gets only a new value.
pub fn describe(name: &SecretName, description: &Description) -> Result<Secret> {
    require_quorum()?;
    if *description == Description::default()
        && let Some(secret) = pmxcfs::secrets()?.without_values().remove(name)
    {
        return Ok(secret);
    }
    let mut secret = description.secret(name).map_err(|problem| anyhow!(problem))?;
    if !description.hosts.is_empty() {
        pin_local_hosts(&mut secret)?;
    }
    Ok(secret)
}

/// On the other nodes, the service applies it.
fn change(
    steps: &mut Steps,
    name: &SecretName,
    what: String,
    edit: impl Fn(&mut Store),
) -> Result<Vec<Vmid>> {
    steps.run(what, || {
        pmxcfs::edit(FILE, "agentguard-secrets", |old| {
            let mut store = Store::parse(old)?;
            edit(&mut store);
            store.to_file()
        })
    })?;
    let here = pmxcfs::node_name()?;
    let users = users(name)?;
    for (_, vmid) in users.iter().filter(|(node, _)| *node == here) {
        steps.try_run(format!("apply it to CT {vmid}"), &format!("agentguard enable {vmid}"), || {
            apply(*vmid).map(drop)
        });
    }
    Ok(users.into_iter().map(|(_, vmid)| vmid).collect())
}

pub fn set(steps: &mut Steps, name: &SecretName, secret: &Secret, value: &str) -> Result<String> {
    if pmxcfs::secrets()?.without_values().get(name).is_some_and(|earlier| earlier != secret) {
        steps.confirm(&format!(
            "These options replace all earlier ones of the secret {name}, its limits too. Go on?"
        ))?;
    }
    let store = |store: &mut Store| store.insert(name.clone(), secret.clone(), value);
    let users = change(steps, name, format!("store the secret {name} in {FILE}"), store)?;
    let hosts = join(secret.routes.iter().map(|route| &route.host));
    let hint = if users.is_empty() {
        format!("; to give it to a container: agentguard set CT --secrets {name}")
    } else {
        String::new()
    };
    let git = secret.git_limits().map(|limits| format!(" (git: {limits})")).unwrap_or_default();
    Ok(format!("the secret {name} is set, for {hosts}{git}{hint}"))
}

pub fn remove(steps: &mut Steps, name: &SecretName) -> Result<String> {
    require_quorum()?;
    ensure!(
        pmxcfs::secrets()?.without_values().contains_key(name),
        "there is no such secret; see `agentguard secret list`"
    );
    steps.confirm(&format!("Remove the secret {name}? Its value cannot be brought back."))?;
    for vmid in change(steps, name, format!("remove the secret {name}"), |store| store.remove(name))? {
        let finding = Finding::warn(Id::NoSecret, format!("CT {vmid} still lists it"));
        steps
            .findings
            .push(finding.fix(format!("`agentguard check {vmid}` gives the command that takes it off")));
    }
    Ok(format!("the secret {name} is removed"))
}
