//! Generates the block for a client's `~/.ssh/config`.
//!
//! Users keep the block on their own machines, so later releases must accept its command lines.

use std::net::Ipv6Addr;
use std::str::FromStr;

use anyhow::Result;
use serde::Serialize;

use agentguard_guard::node::proxmox::pmxcfs;
use agentguard_guestfs::job::AGENT;

use super::host::SUFFIX;

/// The options for the connection to the node, which override the user's settings for that host.
const NODE_OPTIONS: &str = "-Tax -o ClearAllForwardings=yes -o RemoteCommand=none";
/// An explicit list saves a login to the node, which `ssh` would use to choose their order.
const HOST_KEY_ALGORITHMS: &str = "ssh-ed25519,ecdsa-sha2-nistp256,ecdsa-sha2-nistp384,\
                                   ecdsa-sha2-nistp521,rsa-sha2-512,rsa-sha2-256";

/// The destination with which a client logs in to the node. It never needs quoting.
#[derive(Clone, Debug)]
pub struct NodeLogin(String);

impl NodeLogin {
    fn needs_sudo(&self) -> bool {
        self.0
            .split_once('@')
            .is_some_and(|(user, _)| user != "root")
    }
}

impl FromStr for NodeLogin {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim();
        let is_name = |name: &str| {
            let is_plain = |c: char| c.is_ascii_alphanumeric() || "-._".contains(c);
            !name.is_empty() && !name.starts_with('-') && name.chars().all(is_plain)
        };
        let (user, node) = text.split_once('@').unwrap_or(("root", text));
        if !is_name(user) || !(is_name(node) || node.parse::<Ipv6Addr>().is_ok()) {
            return Err(
                "expected USER@NODE, such as root@pve; for another port or a jump host, give the \
                 name of a Host entry in your ~/.ssh/config",
            );
        }
        if node.to_ascii_lowercase().ends_with(SUFFIX) {
            return Err("names that end in .agentguard are for sandboxes; give the node's name");
        }
        Ok(Self(text.into()))
    }
}

/// The result of `ssh-config`.
#[derive(Serialize)]
pub struct ClientConfig {
    pub via: String,
    pub config: String,
}

/// Returns the block for clients that log in with `via`, or by default as root at this node's name.
pub fn generate(via: Option<NodeLogin>) -> Result<ClientConfig> {
    let via = match via {
        Some(via) => via,
        None => format!("root@{}", pmxcfs::node_name()?)
            .parse()
            .map_err(anyhow::Error::msg)?,
    };
    Ok(ClientConfig {
        config: render(&via),
        via: via.0,
    })
}

fn render(via: &NodeLogin) -> String {
    let login = &via.0;
    let sudo = if via.needs_sudo() { "sudo -n " } else { "" };
    let on_node = format!("ssh {NODE_OPTIONS} {login} {sudo}/usr/sbin/agentguard internal ssh");
    // `ssh` uses the first value that it finds, so an earlier `Host *` entry can override the block.
    let require_no_forwarding = "[ $(ssh -G -- \"$1\" | grep -Ecx \"forward(agent|x11) no\") = 2 ] || \
         { echo \"agentguard: ForwardAgent or ForwardX11 is on for $1; move the agentguard block \
         to the top of ~/.ssh/config\" >&2; exit 1; }; \
         ! ssh -G -- \"$1\" | grep -q \"^remoteforward \" || \
         { echo \"agentguard: a RemoteForward in ~/.ssh/config applies to $1; exclude that host \
         from it\" >&2; exit 1; }";
    // The host and the user reach each shell in single quotes, and the block does not match if they
    // contain one. `ssh` splits KnownHostsCommand itself, and requires an absolute path. The final
    // `Match all` keeps the settings that follow the block global.
    format!(
        r#"# agentguard: `ssh HOSTNAME{SUFFIX}` reaches a sandbox through {login}.
# Keep this block at the top of ~/.ssh/config, because the first value of each setting applies.
Match host "*{SUFFIX},!*'*" user "*,!*'*"
    User {AGENT}
    Port 22
    ForwardAgent no
    ForwardX11 no
    GSSAPIDelegateCredentials no
    ConnectTimeout 600
    StrictHostKeyChecking yes
    UserKnownHostsFile /dev/null
    GlobalKnownHostsFile /dev/null
    UpdateHostKeys no
    HostKeyAlgorithms {HOST_KEY_ALGORITHMS}
    KnownHostsCommand /usr/bin/env {on_node} known-hosts "--user='%r'" -- "'%h'"
    ProxyCommand sh -c '{require_no_forwarding}; exec {on_node} proxy -- "$2"' sh '%h' "'"'%h'"'"
Match all"#
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_user_other_than_root_gets_sudo() {
        for (via, expected) in [
            (" root@pve\r\n", " root@pve /usr/sbin/agentguard "),
            ("pve", " pve /usr/sbin/agentguard "),
            ("root@2001:db8::5", " root@2001:db8::5 /usr/sbin/"),
            ("ann@pve", " ann@pve sudo -n /usr/sbin/agentguard "),
        ] {
            assert_eq!(render(&via.parse().unwrap()).matches(expected).count(), 2);
        }
    }

    #[test]
    fn a_login_cannot_change_the_meaning_of_the_block() {
        for via in [
            "",
            "root@",
            "@pve",
            "-v",
            "root@pve:2222",
            "root@%h",
            "root@pve;id",
            "pve\nForwardAgent yes",
            "root@pve.agentguard",
        ] {
            assert!(via.parse::<NodeLogin>().is_err(), "{via}");
        }
    }
}
