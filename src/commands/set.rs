//! `set`: says whose a section of the policy is, removes it, or copies another.

use anyhow::{Result, ensure};

use super::allow::apply_edit;
use super::labels::update_notes;
use super::section::{Edit, Purpose, SectionEdit};
use super::steps::Steps;
use crate::guard::permit::{Facts, Locked};
use crate::guard::{apply, gather};
use crate::model::facts::POLICY_FILE;
use crate::node::proxmox::pmxcfs::{self, require_quorum};
use crate::pve::id::Vmid;

#[derive(Clone, Copy)]
pub enum SectionChange {
    Adopt,
    Reset,
    CopyFrom(Vmid),
}

fn remove_section<'a>() -> Edit<'a> {
    Box::new(|editor, _| {
        editor.remove_section();
        Ok(())
    })
}

fn reset(steps: &mut Steps, vmid: Vmid) -> Result<()> {
    let edit = SectionEdit {
        vmid,
        owner: None,
        replaces: false,
        purpose: Purpose::Close,
        edits: vec![remove_section()],
    };
    edit.run(steps, &format!("remove [container.{vmid}]"), || Ok(())).map(drop)
}

pub fn set(steps: &mut Steps, vmid: Vmid, change: SectionChange) -> Result<String> {
    pmxcfs::node_name()?;
    require_quorum()?;
    let exists = pmxcfs::guests()?.get(&vmid).is_some_and(|guest| guest.kind == "lxc");
    if matches!(change, SectionChange::Reset) && !(exists && gather::container(vmid)?.is_guarded()) {
        reset(steps, vmid)?;
        return Ok(format!("the policy has no section for CT {vmid}"));
    }

    gather::guarded_container(vmid)?;
    let locked = Locked::take(vmid)?;
    let facts = Facts::gather(&locked)?;
    gather::require_guarded(facts.container())?;
    let permit = facts.judge_naming();
    let id = permit.identity().id;
    let write = |steps: &mut Steps, what: &str, edits| {
        let edit = SectionEdit { vmid, owner: Some(id), replaces: false, purpose: Purpose::Open, edits };
        edit.run(steps, what, || apply::write_firewall(&permit))
    };
    let message = match change {
        SectionChange::Reset => {
            reset(steps, vmid)?;
            format!("CT {vmid} has the default policy")
        }
        SectionChange::Adopt => {
            ensure!(facts.node().policy.has_section(vmid), "{POLICY_FILE} has no section [container.{vmid}]");
            let adopt: Edit = Box::new(|editor, _| {
                editor.adopt(id);
                Ok(())
            });
            write(steps, &format!("write its id into [container.{vmid}]"), vec![adopt])?;
            format!("[container.{vmid}] belongs to CT {vmid}")
        }
        SectionChange::CopyFrom(source) => {
            ensure!(source != vmid, "name another container than CT {vmid} itself");
            let copy: Edit = Box::new(move |editor, _| editor.copy_section(source));
            write(
                steps,
                &format!("copy [container.{source}] to [container.{vmid}]"),
                vec![remove_section(), copy],
            )?;
            format!("CT {vmid} has the policy of CT {source}")
        }
    };
    let mistakes = apply_edit(steps, &locked, &[])?;
    steps.findings.extend(mistakes);
    drop(locked);
    update_notes(steps, vmid);
    Ok(message)
}
