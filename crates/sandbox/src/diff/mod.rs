//! The `diff` command.

pub mod states;

use anyhow::{Result, ensure};

use agentguard_guard::gather;
use agentguard_guestfs::view::View;
use agentguard_pve::id::Vmid;
use agentguard_sys::run;

use states::FileState;

/// Two states of a container, open for reading.
pub struct StatePair {
    pub from: FileState,
    pub to: FileState,
    pub old: View,
    pub new: View,
}

/// Opens the two named states of a container for comparison.
pub fn open(vmid: Vmid, from: &str, to: &str) -> Result<StatePair> {
    let container = gather::guarded_container(vmid)?;
    let from = FileState::named(&container, from)?;
    let to = FileState::named(&container, to)?;
    ensure!(
        from != to,
        "both states are `{from}`; name two different ones"
    );
    // Open both states in parallel, because each may have to load the Proxmox Perl modules.
    let older = run::background({
        let container = container.clone();
        let from = from.clone();
        move || states::volumes(&container, &from)
    })?;
    let new = states::volumes(&container, &to);
    Ok(StatePair {
        from,
        to,
        old: older.recv()??,
        new: new?,
    })
}
