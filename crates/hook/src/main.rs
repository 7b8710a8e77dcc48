//! `agentguard-hook`, the program behind `local:snippets/agentguard`.

use std::process::ExitCode;

use agentguard_hook::Invocation;

fn main() -> ExitCode {
    let Some(invocation) = Invocation::from_args() else {
        eprintln!(
            "agentguard: nothing was done: Proxmox runs this hookscript as `agentguard-hook VMID \
             PHASE`; `agentguard --help` lists the commands for administrators"
        );
        return ExitCode::from(2);
    };
    invocation.run()
}
