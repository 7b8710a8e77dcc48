//! Finds the users who are logged in to the node, and the ports on which sshd listens.
//!
//! Debian 13 has no utmp, so sessions are found through sshd's processes and their sockets.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::fs;
use std::io::Read;
use std::net::{IpAddr, SocketAddr};
use std::os::unix::process::parent_id;
use std::path::{Path, PathBuf};

use anyhow::Result;
use time::OffsetDateTime;

use agentguard_plan::model::facts::NodeNetwork;
use agentguard_pve::logs;
use agentguard_sys::process::stat_field;
use agentguard_sys::sockets::endpoint;
use agentguard_sys::{files, run};

use crate::node::netlink::route::{Neighbour, Rtnetlink};

/// How long a web UI user counts as logged in after their last request. An open tab polls every few
/// seconds.
const RECENT_SECONDS: i64 = 300;
const MAX_TABLE: u64 = 64 << 20;
const ESTABLISHED: &str = "01";
const LISTENING: &str = "0A";

/// An SSH or web UI session on the node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct LoginSession {
    pub from: IpAddr,
    /// The node's address that the client connected to, if known.
    pub to: Option<IpAddr>,
}

/// The remote end of the connection that a shell was opened through.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ShellOrigin {
    Direct(SocketAddr),
    /// pveproxy's end of a loopback connection. The browser opens a new connection for each shell.
    WebShell(SocketAddr),
}

pub struct TcpSocket {
    pub local: SocketAddr,
    pub remote: SocketAddr,
    listening: bool,
    pub inode: u64,
}

/// The node's listening and established TCP sockets.
pub struct TcpSockets(Vec<TcpSocket>);

fn socket_inodes(process: &Path) -> impl Iterator<Item = u64> + use<> {
    let descriptors = fs::read_dir(process.join("fd"))
        .into_iter()
        .flatten()
        .flatten();
    let targets = descriptors.filter_map(|entry| fs::read_link(entry.path()).ok());
    targets.filter_map(|target| {
        target
            .to_str()?
            .strip_prefix("socket:[")?
            .strip_suffix(']')?
            .parse()
            .ok()
    })
}

/// Returns true for an authenticated sshd session. sshd sets the process title `sshd: USER@TTY`
/// only after authentication.
fn is_ssh_session(process: &Path) -> bool {
    if !fs::read(process.join("comm")).is_ok_and(|name| name.starts_with(b"sshd")) {
        return false;
    }
    let title = fs::read(process.join("cmdline")).unwrap_or_default();
    let title = String::from_utf8_lossy(&title);
    title
        .trim_end_matches(['\0', ' '])
        .split_once(": ")
        .is_some_and(|(_, who)| !who.contains('[') && who != "unknown")
}

/// Returns the ports in sshd's configuration. This is the fallback if sshd is not running or is
/// socket-activated.
fn configured_ssh_ports() -> BTreeSet<u16> {
    let included = fs::read_dir("/etc/ssh/sshd_config.d")
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.path());
    let files = included
        .filter(|path| path.extension().is_some_and(|ext| ext == "conf"))
        .chain(["/etc/ssh/sshd_config".into()]);
    let text: String = files
        .map(|path| files::read_text(path).unwrap_or_default() + "\n")
        .collect();
    let port = |line: &str| {
        let line = line.to_ascii_lowercase();
        let words: Vec<_> = line
            .split([' ', '\t', '='])
            .filter(|word| !word.is_empty())
            .collect();
        match words[..] {
            ["port", port, ..] => port.parse().ok(),
            ["listenaddress", address, ..] => address
                .parse::<SocketAddr>()
                .ok()
                .map(|address| address.port()),
            _ => None,
        }
    };
    text.lines().filter_map(port).collect()
}

impl TcpSockets {
    pub fn read() -> Self {
        Self::of("self")
    }

    /// Reads the sockets in the network namespace of the given process.
    pub fn of(pid: impl Display) -> Self {
        // Each read walks the kernel's whole hash table, so use a large buffer and read both tables
        // in parallel.
        let table = |path: String| {
            let mut text = String::with_capacity(64 << 10);
            let _ = fs::File::open(path)
                .and_then(|file| file.take(MAX_TABLE).read_to_string(&mut text));
            text
        };
        let path = format!("/proc/{pid}/net/tcp");
        let path6 = format!("{path}6");
        let ipv6_table = run::background(move || table(path6));
        let tables = [
            table(path),
            ipv6_table
                .ok()
                .and_then(|ipv6_table| ipv6_table.recv().ok())
                .unwrap_or_default(),
        ];
        let socket = |line: &str| match line.split_whitespace().collect::<Vec<_>>()[..] {
            [
                _,
                local,
                remote,
                state @ (ESTABLISHED | LISTENING),
                _,
                _,
                _,
                _,
                _,
                inode,
                ..,
            ] => Some(TcpSocket {
                local: endpoint(local)?,
                remote: endpoint(remote)?,
                listening: state == LISTENING,
                inode: inode.parse().ok()?,
            }),
            _ => None,
        };
        Self(
            tables
                .iter()
                .flat_map(|table| table.lines())
                .filter_map(socket)
                .collect(),
        )
    }

    pub fn established(&self) -> impl Iterator<Item = &TcpSocket> {
        self.0.iter().filter(|socket| !socket.listening)
    }

    pub fn listens_on(&self, port: u16) -> bool {
        self.0
            .iter()
            .any(|socket| socket.listening && socket.local.port() == port)
    }

    /// Returns the connection that this process's shell was opened through, which is the one held
    /// by its nearest ancestor. `SSH_CONNECTION` is unreliable, because sudo removes it and tmux
    /// keeps a stale value.
    pub fn shell_origin(&self) -> Option<ShellOrigin> {
        let parent = |pid: &i32| stat_field(*pid, 4).filter(|parent| *parent > 1);
        let first = i32::try_from(parent_id()).ok().filter(|pid| *pid > 1);
        std::iter::successors(first, parent).find_map(|pid| self.shell_origin_of(pid))
    }

    fn shell_origin_of(&self, pid: i32) -> Option<ShellOrigin> {
        let process = PathBuf::from(format!("/proc/{pid}"));
        let held: BTreeSet<_> = socket_inodes(&process).collect();
        let name = fs::read(process.join("comm")).unwrap_or_default();
        let mut connections = self
            .established()
            .filter(|socket| held.contains(&socket.inode));
        if name.ends_with(b"termproxy\n") || name.starts_with(b"proxmox-termpro") {
            connections
                .next()
                .map(|socket| ShellOrigin::WebShell(socket.remote))
        } else {
            // Accept only an incoming connection, not one that the process opened.
            connections
                .find(|socket| self.listens_on(socket.local.port()))
                .map(|socket| ShellOrigin::Direct(socket.remote))
        }
    }

    pub fn ssh_ports(&self) -> Vec<u16> {
        let pid = fs::read_to_string("/run/sshd.pid")
            .ok()
            .and_then(|pid| pid.trim().parse::<u32>().ok());
        let sshd_inodes: BTreeSet<_> = pid
            .into_iter()
            .flat_map(|pid| socket_inodes(Path::new(&format!("/proc/{pid}"))))
            .collect();
        let listening = self
            .0
            .iter()
            .filter(|socket| socket.listening && sshd_inodes.contains(&socket.inode));
        let ports: BTreeSet<_> = listening.map(|socket| socket.local.port()).collect();
        let ports = if ports.is_empty() {
            configured_ssh_ports()
        } else {
            ports
        };
        if ports.is_empty() {
            vec![22]
        } else {
            ports.into_iter().collect()
        }
    }

    fn ssh_sessions(&self) -> Vec<LoginSession> {
        let ports = self.ssh_ports();
        let connections: Vec<_> = self
            .established()
            .filter(|socket| ports.contains(&socket.local.port()))
            .collect();
        if connections.is_empty() {
            return Vec::new();
        }
        let processes = fs::read_dir("/proc")
            .into_iter()
            .flatten()
            .flatten()
            .map(|entry| entry.path());
        let held: BTreeSet<_> = processes
            .filter(|process| is_ssh_session(process))
            .flat_map(|process| socket_inodes(&process))
            .collect();
        let sessions = connections
            .into_iter()
            .filter(|socket| held.contains(&socket.inode));
        sessions
            .map(|socket| LoginSession {
                from: socket.remote.ip(),
                to: Some(socket.local.ip()),
            })
            .collect()
    }
}

fn web_sessions() -> Vec<LoginSession> {
    // With `PROXY_REAL_IP_HEADER`, the access log shows the address from an HTTP header, not the
    // one that the firewall sees.
    let settings = files::read_text("/etc/default/pveproxy").unwrap_or_default();
    if settings
        .lines()
        .any(|line| line.trim_start().starts_with("PROXY_REAL_IP_HEADER="))
    {
        return Vec::new();
    }
    let uptime = fs::read_to_string("/proc/uptime")
        .ok()
        .and_then(|text| text.split('.').next()?.parse::<i64>().ok());
    let since =
        OffsetDateTime::now_utc().unix_timestamp() - uptime.unwrap_or(0).min(RECENT_SECONDS);
    let users = logs::web_users(
        &files::tail("/var/log/pveproxy/access.log", 256 << 10),
        since,
    );
    users
        .into_iter()
        .map(|from| LoginSession { from, to: None })
        .collect()
}

/// Returns the sessions of human users. Cluster peers, the node itself and its guests are excluded.
pub fn logged_in(sockets: &TcpSockets, node_network: &NodeNetwork) -> Result<Vec<LoginSession>> {
    let mut sessions = sockets.ssh_sessions();
    sessions.extend(web_sessions());
    sessions.retain(|session| !node_network.is_in_cluster(session.from));
    sessions.sort_by_key(|session| (session.from, session.to.is_none()));
    sessions.dedup_by_key(|session| session.from);
    if sessions.is_empty() {
        return Ok(sessions);
    }
    let mut network = Rtnetlink::open()?;
    for neighbour in network.neighbours()? {
        if sessions
            .iter()
            .any(|session| session.from == neighbour.address)
            && is_guest(&mut network, &neighbour)?
        {
            sessions.retain(|session| session.from != neighbour.address);
        }
    }
    Ok(sessions)
}

/// Returns true if the neighbour is behind a bridge port that Proxmox created for a guest.
fn is_guest(network: &mut Rtnetlink, neighbour: &Neighbour) -> Result<bool> {
    let of_guest = |port: &String| {
        let rest = ["veth", "tap"]
            .iter()
            .find_map(|kind| port.strip_prefix(kind));
        rest.and_then(|rest| rest.split_once('i'))
            .is_some_and(|(vmid, nic)| vmid.parse::<u32>().is_ok() && nic.parse::<u8>().is_ok())
    };
    Ok(network.ports_of(neighbour.mac)?.iter().any(of_guest))
}
