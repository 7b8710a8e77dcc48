//! The arguments with which Proxmox and LXC call the hookscript.

use std::process::ExitCode;

use agentguard_pve::id::Vmid;

/// A call of the hookscript for one phase of one container.
#[derive(Debug, PartialEq)]
pub struct Invocation {
    vmid: Vmid,
    phase: String,
}

impl Invocation {
    /// Parses the arguments of this process. Returns `None` unless they are `VMID PHASE`.
    pub fn from_args() -> Option<Self> {
        let args = std::env::args_os().skip(1);
        Self::parse(args.map(|arg| arg.to_string_lossy().into_owned()))
    }

    fn parse(mut args: impl Iterator<Item = String>) -> Option<Self> {
        let vmid = args.next()?.parse().ok()?;
        let phase = args.next().filter(|arg| crate::is_phase(arg))?;
        // The hook takes no options, and must not act when given `--dry-run` or `--help`.
        if args.any(|arg| arg.starts_with('-')) {
            return None;
        }
        Some(Self { vmid, phase })
    }

    /// Runs the phase, and returns the exit status for Proxmox.
    pub fn run(&self) -> ExitCode {
        crate::run(self.vmid, &self.phase)
    }
}

#[cfg(test)]
mod tests {
    use super::Invocation;

    fn parse(line: &str) -> Option<Invocation> {
        Invocation::parse(line.split_whitespace().map(String::from))
    }

    #[test]
    fn accepts_current_and_future_phases() {
        for phase in ["pre-start", "start-host", "post-stop", "pre-migrate"] {
            assert_eq!(parse(&format!("101 {phase}")).unwrap().phase, phase);
        }
    }

    #[test]
    fn rejects_commands_and_options() {
        for line in [
            "",
            "101",
            "101 quarantine",
            "status 101",
            "101 pre-",
            "101 pre-start --dry-run",
        ] {
            assert_eq!(parse(line), None, "{line}");
        }
    }
}
