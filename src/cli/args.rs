//! Command-line definition. The doc comments on commands and arguments become the help text and the
//! manual pages.

use clap::{Args, Parser, Subcommand};
use ipnetwork::IpNetwork;

use agentguard_plan::judge::snapshots::BASE;
use agentguard_plan::model::entries::Inbound;
use agentguard_plan::policy::{AccessEntry, arguments, parse_admin, temporary};
use agentguard_pve::id::Vmid;

use super::api::ApiCommand;
use super::change::ChangeMode;
use super::clone::CloneArgs;
use super::cp::CpArgs;
use super::create::{CreateArgs, RebuildArgs};
use super::diff::DiffArgs;
use super::domains::DomainsArgs;
use super::exec::ExecArgs;
use super::git::GitCommand;
use super::log::LogArgs;
use super::pending::PendingArgs;
use super::run::RunArgs;
use super::runs::RunsCommand;
use super::secret::SecretCommand;
use super::set::SetArgs;
use super::ssh::{SshCommand, SshConfigArgs};
use super::verify::TargetArgs;

const AFTER_HELP: &str = "\
To guard a container:  pct set VMID --hookscript local:snippets/agentguard
An existing container can be specified by its VMID or by its hostname.
The policy file, /etc/pve/agentguard.toml, is optional: see agentguard.toml(5).
Exit status: 0 on success, 1 if refused or a check failed, 2 on any other error.
`exec` and `run` exit with the status of the command, or with 125 if agentguard itself fails.";

/// Confine AI coding agents in Proxmox VE containers
///
/// A guarded container must be unprivileged and is isolated from the LAN. Before each start,
/// agentguard checks that no administrator would be locked out, and takes a snapshot. Proxmox VE
/// runs these steps through the container's hookscript, `local:snippets/agentguard`.
#[derive(Parser)]
#[command(name = "agentguard", version, after_help = AFTER_HELP, disable_help_subcommand = true)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    /// Print JSON instead of text
    #[arg(long, global = true)]
    pub json: bool,
}

#[derive(Subcommand)]
pub enum Command {
    /// Create, start and verify a guarded container
    Create(Box<CreateArgs>),
    /// Replace a sandbox with a new one, by repeating its `create` on a fresh template
    ///
    /// The new sandbox gets a new VMID, and the hostname, config and policy of the old one. The old
    /// sandbox and its files are destroyed only after the new one has passed all checks.
    Rebuild(Box<RebuildArgs>),
    /// Run a command in a temporary copy of a container, and report what it did
    ///
    /// Clones the container's base snapshot, starts the copy, copies the input files in, runs the
    /// command, copies the output files out, prints a report, and destroys the copy. The copy is
    /// kept if its files could not be copied out, or if it was quarantined. Use `agentguard runs`
    /// to inspect the run afterwards.
    Run(Box<RunArgs>),
    /// List, show, follow and stop runs
    #[command(subcommand)]
    Runs(RunsCommand),
    /// Run a command or a shell in a running container, with a login environment
    Exec(ExecArgs),
    /// Print a block for ~/.ssh/config, with which `ssh HOSTNAME.agentguard` reaches any sandbox
    ///
    /// The connection passes through this node, so the sandbox needs no inbound port and no known
    /// address. A stopped sandbox is started, and a quarantined one is refused. Put the block at
    /// the top of ~/.ssh/config on your own machine, which needs OpenSSH 8.5 or later.
    SshConfig(SshConfigArgs),
    /// Copy files or directories to or from a container, or from a snapshot
    ///
    /// For example, to restore one file: agentguard cp 101@base:/etc/hosts 101:/etc/hosts
    Cp(CpArgs),
    /// Show the file changes in a container since its base snapshot, or between two snapshots
    Diff(DiffArgs),
    /// Create a guarded copy of a container from its base snapshot, with the same policy
    Clone(CloneArgs),
    /// Destroy a guarded container, and remove its section from the policy file
    Destroy(ChangeArgs),
    /// Guard a container or a template; a running container is confined immediately
    ///
    /// Preserves an existing hookscript in the `chain` policy key, sets firewall=1 unless that
    /// would break manually configured NAT, and takes the base snapshot. It is safe to run this
    /// command again.
    Enable {
        /// The containers or templates to guard
        #[arg(value_name = "VMID", required = true)]
        vmids: Vec<Vmid>,
        /// The policy profile to apply, such as claude or codex
        #[arg(long, value_name = "NAME")]
        profile: Option<String>,
        #[command(flatten)]
        mode: ChangeMode,
    },
    /// Stop guarding a container and remove its rules immediately; snapshots are kept
    Disable {
        /// The containers to stop guarding
        #[arg(value_name = "VMID", required = true)]
        vmids: Vec<Vmid>,
        #[command(flatten)]
        mode: ChangeMode,
    },
    /// Show what is enforced on each guarded container
    Status {
        /// Show only this container, with more detail
        vmid: Option<Vmid>,
        /// Print this node's metrics in the Prometheus text format, for node_exporter's textfile
        /// collector
        #[arg(long, conflicts_with = "json")]
        prometheus: bool,
    },
    /// Show a container's log: blocked traffic, starts, snapshots and policy changes
    Log {
        #[command(flatten)]
        history: LogArgs,
        /// Print new entries as they are logged; with --json, one object per line
        #[arg(long, short)]
        follow: bool,
    },
    /// List the domain names that a container used with egress = "learn", or add them to its
    /// allowlist
    Domains(DomainsArgs),
    /// Check whether a container would be allowed to start, without changing anything
    Check {
        /// The container's VMID or hostname
        vmid: Vmid,
    },
    /// Test the firewall rules from inside a running container
    Verify {
        /// The container's VMID or hostname
        vmid: Vmid,
        #[command(flatten)]
        targets: TargetArgs,
    },
    /// Allow an address, port or domain name, in the policy and in the running container
    Allow {
        #[command(flatten)]
        entries: OpeningArgs,
        /// Allow it only for this long, such as 30m or 1h, and at most 30d; its open connections
        /// are then cut off
        #[arg(long = "for", value_name = "DURATION", value_parser = temporary::parse_lifetime)]
        lifetime: Option<u32>,
    },
    /// List the targets that were denied to a container or its runs, and that await a decision
    Pending(PendingArgs),
    /// Remove an entry that `allow` added, and cut off the connections that use it
    #[command(mut_arg("targets", |arg| arg.value_parser(arguments::revoke_target)))]
    Revoke(OpeningArgs),
    /// Change and apply the policy of a container, a profile or the defaults
    ///
    /// A list is comma-separated and replaces the list in that section of the policy file; use ''
    /// for an empty list. The container does not have to be guarded yet. Comments in the policy
    /// file are preserved.
    Set(Box<SetArgs>),
    /// Manage API keys that are stored on the node, which containers can use but cannot read
    #[command(subcommand)]
    Secret(SecretCommand),
    /// Show whether a target would be reachable and which rule decides, without sending packets
    ///
    /// The exit status is 0 if the target is reachable, and 1 otherwise.
    Explain {
        /// The container's VMID or hostname
        vmid: Vmid,
        /// The destination: ADDR:PORT with an optional /udp, ADDR alone for ping, NAME, or
        /// NAME:PORT
        #[arg(required_unless_present = "inbound", conflicts_with = "inbound", value_parser = arguments::target)]
        target: Option<AccessEntry>,
        /// Evaluate an inbound connection to the container instead, such as '3000 from
        /// 192.168.1.20'
        #[arg(long, value_name = "PORT from ADDR", value_parser = arguments::inbound)]
        inbound: Option<Inbound>,
    },
    /// Take a snapshot that is never pruned
    Snapshot {
        #[command(flatten)]
        change: ChangeArgs,
        /// Make the current state the base snapshot, which `rollback` restores by default
        #[arg(long)]
        base: bool,
        /// The description of the snapshot, as shown in the web UI
        #[arg(long, value_name = "TEXT", conflicts_with = "base")]
        description: Option<String>,
    },
    /// List a container's snapshots
    Snapshots {
        #[command(flatten)]
        change: ChangeArgs,
        /// Delete agentguard's snapshots, as required before `pct template` or a migration from
        /// LVM-thin
        #[arg(long)]
        clear: bool,
    },
    /// Roll a container back to a snapshot; it stays guarded, and is restarted if it was running
    Rollback {
        #[command(flatten)]
        change: ChangeArgs,
        /// The name of the snapshot
        #[arg(default_value = BASE)]
        name: String,
        /// Fail instead of deleting newer snapshots, which a rollback on ZFS requires
        #[arg(long)]
        keep_snapshots: bool,
    },
    /// Block all of a container's traffic, freeze it, and take a snapshot
    ///
    /// The container has no network access until `agentguard release`, even after a restart. The
    /// snapshot is never pruned.
    Quarantine(ChangeArgs),
    /// Release a container from quarantine
    Release(ChangeArgs),
    /// Enable the datacenter firewall without locking yourself out
    #[command(subcommand)]
    Datacenter(DatacenterCommand),
    /// Check the node and its guarded containers for problems, and suggest a fix for each
    Doctor,
    /// Run the agentguard service
    ///
    /// The service repairs the firewall rules, applies edits to the policy file, writes the
    /// container logs, sends mail notifications, and answers DNS queries for containers with an
    /// allowlist. systemd runs it as agentguard.service. Stopping the service does not allow any
    /// traffic that was blocked.
    Watch,
    /// Internal commands for the package's scripts and helper processes
    #[command(subcommand, hide = true)]
    Internal(InternalCommand),
}

#[derive(Args)]
pub struct ChangeArgs {
    /// The container's VMID or hostname
    pub vmid: Vmid,
    #[command(flatten)]
    pub mode: ChangeMode,
}

/// The entries parsed from one `--inbound` value. The alias stops clap from treating the `Vec` as
/// multiple values.
type InboundList = Vec<Inbound>;

#[derive(Args)]
pub struct OpeningArgs {
    #[command(flatten)]
    pub change: ChangeArgs,
    /// A destination: ADDR or NET with an optional :PORT or :FROM-TO and an optional /tcp or /udp;
    /// NAME, NAME:PORT, *.NAME or @PRESET; or a URL
    #[arg(value_name = "TARGET", required_unless_present = "inbound", value_delimiter = ',', value_parser = arguments::target)]
    targets: Vec<AccessEntry>,
    /// An inbound port of the container, such as 3000, 60000-60010/udp or '3000 from
    /// 192.168.1.0/24'
    #[arg(long, value_name = "PORT", value_parser = arguments::inbound_list)]
    inbound: Vec<InboundList>,
}

impl OpeningArgs {
    /// Returns the targets, followed by the inbound entries.
    pub fn openings(&self) -> Vec<AccessEntry> {
        self.targets
            .iter()
            .cloned()
            .chain(
                self.inbound
                    .iter()
                    .flatten()
                    .copied()
                    .map(AccessEntry::Inbound),
            )
            .collect()
    }
}

#[derive(Subcommand)]
pub enum DatacenterCommand {
    /// Check which administrators could still reach this node with the datacenter firewall enabled
    Check {
        /// Check this address or network instead of the administrators' addresses; may be repeated
        #[arg(long, value_name = "ADDR", value_parser = parse_admin)]
        from: Vec<IpNetwork>,
    },
    /// Add an address or network to the `management` IP set in cluster.fw
    Allow {
        /// The address or network to add
        #[arg(value_name = "ADDR", value_parser = parse_admin)]
        address: IpNetwork,
        #[command(flatten)]
        mode: ChangeMode,
    },
    /// Enable the datacenter firewall for a trial period, unless that would lock the administrator
    /// out of any node
    ///
    /// The firewall is disabled again automatically, even after a reboot, unless you run
    /// `agentguard datacenter confirm` over a new connection.
    Enable {
        /// The length of the trial period
        #[arg(long, value_name = "SECONDS", default_value_t = 120, value_parser = clap::value_parser!(u64).range(20..=3600))]
        timeout: u64,
        #[command(flatten)]
        mode: ChangeMode,
    },
    /// Keep the datacenter firewall enabled; run this over a connection that you opened after
    /// `enable`
    Confirm(ChangeMode),
}

#[derive(Subcommand)]
pub enum InternalCommand {
    /// Print the result for one of the Proxmox plugin's routes
    #[command(subcommand)]
    Api(ApiCommand),
    /// Exchange a repository and its result with `git agentguard`
    #[command(subcommand)]
    Git(GitCommand),
    /// Print the file path of local:snippets/agentguard
    Snippet,
    /// Print the VMIDs of this node's guarded containers
    Guarded {
        /// List only containers without the hookscript, which could start unconfined if the package
        /// were removed
        #[arg(long)]
        without_hookscript: bool,
    },
    /// Load the rules of a running container if they are missing
    Confine { vmid: Vmid },
    /// Update the briefing in a running container, for the service
    Briefing { vmid: Vmid },
    /// Take the snapshots that `snapshot_interval` requires, for the service
    Snapshots { vmids: Vec<Vmid> },
    /// Freeze a quarantined container that was thawed
    Freeze { vmid: Vmid },
    /// Perform a file operation on a guest's files, as the guest's root user
    Files { order: String },
    /// Attach the interlock to a hot-plugged veth, for udev
    Interlock { veth: String },
    /// Run a container's proxy
    Proxy { vmid: Vmid },
    /// Finish runs whose process has exited, and remove their copies
    Reap,
    /// Serve the commands in the block that `ssh-config` prints
    #[command(subcommand)]
    Ssh(SshCommand),
    /// Parse one DHCP reply, for the service
    Lease,
    /// Disable the datacenter firewall again unless the trial is confirmed
    Revert {
        /// Do not wait for the trial period to expire
        #[arg(long)]
        now: bool,
    },
    /// Update agentguard's block in a container's Notes
    Notes { vmid: Vmid },
    /// Parse guests' DNS packets for the service, without privileges
    Resolver,
    /// Update the state that an earlier release stored, for the package's upgrade
    Migrate,
    /// Remove stale secret placeholders from a starting container, for the hookscript
    RemovePlaceholders { vmid: Vmid, pid: i32 },
}
