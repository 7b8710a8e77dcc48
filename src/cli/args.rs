//! The command line. Its comments are the help text and the manual page.

use clap::{Args, Parser, Subcommand};
use ipnetwork::IpNetwork;

use agentguard_plan::judge::snapshots::BASE;
use agentguard_plan::model::entries::Inbound;
use agentguard_plan::policy::{Opening, parse_admin, typed};
use agentguard_pve::id::Vmid;

use super::change::Mode;
use super::clone::CloneArgs;
use super::cp::CpArgs;
use super::create::Create;
use super::diff::DiffArgs;
use super::domains::DomainsArgs;
use super::exec::ExecArgs;
use super::log::History;
use super::run::RunArgs;
use super::runs::RunsCommand;
use super::secret::SecretCommand;
use super::set::SetArgs;
use super::verify::TargetArgs;

const AFTER_HELP: &str = "\
To guard a container:  pct set VMID --hookscript local:snippets/agentguard
Wherever a command takes the VMID of a container, it takes its hostname too.
The policy file, /etc/pve/agentguard.toml, is optional: see agentguard.toml(5).
Exit status: 0 fine, 1 refused or failed a check, 2 could not run.
`exec` and `run` exit with their command's status, or with 125 for a failure of their own.";

/// Confine AI coding agents in Proxmox VE containers
///
/// A guarded container starts only unprivileged, cut off from the LAN, checked for admin lockout, and
/// snapshotted. Proxmox calls `agentguard VMID PHASE` as its hookscript.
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
    /// Make a guarded container, start it, and verify it
    Create(Box<Create>),
    /// Run a command in a throwaway copy of a container's base, and report what it did
    ///
    /// It clones, starts, copies in, runs the command, copies out, reports, and destroys the copy. The copy is kept if
    /// its files were not copied out, or if it was quarantined. `agentguard runs` shows the run afterwards.
    Run(Box<RunArgs>),
    /// List, show, follow and stop runs
    #[command(subcommand)]
    Runs(RunsCommand),
    /// Run a command or a shell in a running container, with a login's environment
    Exec(ExecArgs),
    /// Copy a file or a tree into a container, out of it, or out of a snapshot
    ///
    /// To restore one file: agentguard cp 101@base:/etc/hosts 101:/etc/hosts
    Cp(CpArgs),
    /// Show what has changed in a container's files since its base, or between two snapshots
    Diff(DiffArgs),
    /// Make a guarded copy of a container's base, with its policy
    Clone(CloneArgs),
    /// Destroy a guarded container, and remove its section from the policy
    Destroy(Change),
    /// Guard a container or a template; a running container is confined at once
    ///
    /// Keeps an existing hookscript as `chain`, sets firewall=1 unless that would break hand-made NAT, and
    /// takes the base snapshot. It can be repeated.
    Enable {
        #[arg(value_name = "VMID", required = true)]
        vmids: Vec<Vmid>,
        /// The profile whose keys it gets, such as claude or codex
        #[arg(long, value_name = "NAME")]
        profile: Option<String>,
        #[command(flatten)]
        mode: Mode,
    },
    /// Remove the guard and its rules at once; snapshots stay
    Disable {
        #[arg(value_name = "VMID", required = true)]
        vmids: Vec<Vmid>,
        #[command(flatten)]
        mode: Mode,
    },
    /// Show what is enforced on each guarded container
    Status {
        vmid: Option<Vmid>,
        /// Print this node's figures for node_exporter's textfile collector
        #[arg(long, conflicts_with = "json")]
        prometheus: bool,
    },
    /// Show what was blocked for a container, and its starts, snapshots and policy changes
    Log {
        #[command(flatten)]
        history: History,
        /// Keep printing new lines; with --json, one object per line
        #[arg(long, short)]
        follow: bool,
    },
    /// Print the names that a container used under egress = "learn", or make them its allowlist
    Domains(DomainsArgs),
    /// Tell whether a container would start, and why not; changes nothing
    Check { vmid: Vmid },
    /// Test the firewall rules from inside a running container
    Verify {
        vmid: Vmid,
        #[command(flatten)]
        targets: TargetArgs,
    },
    /// Allow an address, a port or a name, in the policy and in the running container
    Allow(OpeningArgs),
    /// Block again what `allow` opened, and cut its connections
    #[command(mut_arg("targets", |arg| arg.value_parser(typed::stored_target)))]
    Revoke(OpeningArgs),
    /// Change the policy of a container, or the defaults, and apply it
    ///
    /// A list is written with commas, and replaces the section's own list; '' is the empty list. The container
    /// need not be guarded yet. Comments in the policy file stay.
    Set(Box<SetArgs>),
    /// Keep API keys on the node, where a container can use them and cannot read them
    #[command(subcommand)]
    Secret(SecretCommand),
    /// Tell whether a target would be reachable, and which rule decides; sends nothing
    ///
    /// The exit status is 0 if it is open, and else 1.
    Explain {
        vmid: Vmid,
        /// ADDR:PORT, optionally with /udp; ADDR alone asks about ping; or a NAME or NAME:PORT
        #[arg(required_unless_present = "inbound", conflicts_with = "inbound", value_parser = typed::target)]
        target: Option<Opening>,
        /// Ask about a connection to the container instead, such as '3000 from 192.168.1.20'
        #[arg(long, value_name = "PORT from ADDR", value_parser = typed::inbound)]
        inbound: Option<Inbound>,
    },
    /// Take a snapshot that is never pruned
    Snapshot {
        #[command(flatten)]
        change: Change,
        /// Make the present state the base that `rollback` returns to
        #[arg(long)]
        base: bool,
        /// The snapshot's description in the web UI
        #[arg(long, value_name = "TEXT", conflicts_with = "base")]
        description: Option<String>,
    },
    /// List a container's snapshots
    Snapshots {
        #[command(flatten)]
        change: Change,
        /// Delete agentguard's, as a migration from LVM-thin and `pct template` need
        #[arg(long)]
        clear: bool,
    },
    /// Go back to a snapshot, still guarded, and running if it was
    Rollback {
        #[command(flatten)]
        change: Change,
        /// The snapshot
        #[arg(default_value = BASE)]
        name: String,
    },
    /// Cut all of a container's traffic, freeze it, and snapshot it
    ///
    /// It has no network until `release`, even after a restart. The snapshot is never pruned.
    Quarantine(Change),
    /// End a quarantine
    Release(Change),
    /// Switch on the datacenter firewall without locking yourself out
    #[command(subcommand)]
    Datacenter(Datacenter),
    /// Look for problems with the node and its guarded containers, and print a fix for each
    Doctor,
    /// The service: repairs the rules, applies policy edits, logs, mails, and answers DNS for allowlists
    ///
    /// systemd runs it as agentguard.service. Stopping it opens nothing.
    Watch,
    /// For the package's own scripts
    #[command(subcommand, hide = true)]
    Internal(Internal),
}

#[derive(Args)]
pub struct Change {
    pub vmid: Vmid,
    #[command(flatten)]
    pub mode: Mode,
}

/// One value of an option. Under this name, clap does not take it for several.
type InboundList = Vec<Inbound>;

#[derive(Args)]
pub struct OpeningArgs {
    #[command(flatten)]
    pub change: Change,
    /// ADDR or NET, then optionally :PORT or :FROM-TO, then /tcp or /udp; or a NAME, NAME:PORT, *.NAME or @PRESET; or a URL
    #[arg(value_name = "TARGET", required_unless_present = "inbound", value_delimiter = ',', value_parser = typed::target)]
    targets: Vec<Opening>,
    /// A port of the container, such as 3000, 60000-60010/udp or '3000 from 192.168.1.0/24'
    #[arg(long, value_name = "PORT", value_parser = typed::inbound_list)]
    inbound: Vec<InboundList>,
}

impl OpeningArgs {
    pub fn openings(&self) -> Vec<Opening> {
        self.targets
            .iter()
            .cloned()
            .chain(self.inbound.iter().flatten().copied().map(Opening::Inbound))
            .collect()
    }
}

#[derive(Subcommand)]
pub enum Datacenter {
    /// Tell who could still reach this node with the datacenter firewall on
    Check {
        /// Judge this address or network instead of the admins; may be repeated
        #[arg(long, value_name = "ADDR", value_parser = parse_admin)]
        from: Vec<IpNetwork>,
    },
    /// Add an address or network to the `management` set of cluster.fw
    Allow {
        #[arg(value_name = "ADDR", value_parser = parse_admin)]
        address: IpNetwork,
        #[command(flatten)]
        mode: Mode,
    },
    /// Switch the datacenter firewall on for a trial, unless that would lock the admin out of any node
    ///
    /// It goes off again by itself, even after a reboot, unless `confirm` arrives over a new connection.
    Enable {
        /// How long the trial lasts
        #[arg(long, value_name = "SECONDS", default_value_t = 120, value_parser = clap::value_parser!(u64).range(20..=3600))]
        timeout: u64,
        #[command(flatten)]
        mode: Mode,
    },
    /// Keep the datacenter firewall on; run this over a connection that you opened after `enable`
    Confirm(Mode),
}

#[derive(Subcommand)]
pub enum Internal {
    /// Print the path at which local:snippets/agentguard resolves
    Snippet,
    /// Print the VMIDs of this node's guarded containers
    Guarded {
        /// Only those that nothing would stop from starting without the package
        #[arg(long)]
        without_hookscript: bool,
    },
    /// Load the rules of a running container if they are missing
    Confine { vmid: Vmid },
    /// Freeze a quarantined container that was thawed
    Freeze { vmid: Vmid },
    /// Work on a guest's files, as its root
    Files { order: String },
    /// Attach the interlock to a hot-plugged veth, for udev
    Interlock { veth: String },
    /// Run a container's proxy
    Proxy { vmid: Vmid },
    /// Finish the runs and remove the copies whose processes have ended
    Reap,
    /// Read one DHCP reply, for the service
    Lease,
    /// Switch the datacenter firewall off again unless its trial is confirmed
    Revert {
        /// Without waiting for its time to run out
        #[arg(long)]
        now: bool,
    },
    /// Bring the block in a container's Notes up to date
    Notes { vmid: Vmid },
    /// Read guests' DNS packets for the service, without any privilege
    Resolver,
    /// Remove stale secret placeholders from a starting container, for the hookscript
    RemovePlaceholders { vmid: Vmid, pid: i32 },
}
