//! Edits a container's section of the policy file.

use anyhow::{Result, anyhow, ensure};

use agentguard_guard::held_lock::HeldLock;
use agentguard_guard::permit::Facts;
use agentguard_plan::command;
use agentguard_plan::judge::facts::Container;
use agentguard_plan::judge::identity::{Identity, SectionOwner};
use agentguard_plan::model::container_id::ContainerId;
use agentguard_plan::model::event::refusal_reasons;
use agentguard_plan::model::facts::POLICY_FILE;
use agentguard_plan::model::finding::{Finding, Id};
use agentguard_plan::model::fix::Fix;
use agentguard_plan::model::profile::ProfileName;
use agentguard_plan::model::text::join_commas;
use agentguard_plan::policy::{Editor, EffectivePolicy, MaskedPolicy, Policy, TrackedPolicy};
use agentguard_pve::id::Vmid;

use super::steps::Steps;
use crate::platform::Platform;

/// One change to a section. It receives the container's policy with all preceding changes applied.
pub type Edit<'a> = Box<dyn Fn(&mut Editor, &EffectivePolicy) -> Result<(), String> + 'a>;

/// Whether an edit may grant access, which determines how strictly the result is validated.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum EditPurpose {
    /// The section must have no errors after the edit.
    Open,
    /// Existing errors in the file are tolerated and left unchanged.
    Close,
}

/// A set of changes to one container's section.
pub struct SectionEdit<'a> {
    pub vmid: Vmid,
    /// The container id to write into the section. With `None`, the section's binding is left
    /// unchanged.
    pub owner: Option<ContainerId>,
    /// Whether the existing section belongs to an earlier container. If so, it is removed when
    /// there is a change to write.
    pub replaces: bool,
    /// The inherited profile. It is written with any change, because a section with an id inherits
    /// nothing.
    pub inherited: Option<ProfileName>,
    pub purpose: EditPurpose,
    pub edits: Vec<Edit<'a>>,
}

pub fn cannot_edit(problem: String) -> anyhow::Error {
    anyhow!("cannot edit {POLICY_FILE}: {problem}")
}

/// Writes into the section a profile that so far only the mark named. A profile inherited through a
/// mark grants no secrets, so this does not grant them either.
pub fn write_inherited_profile(
    editor: &mut Editor,
    name: &ProfileName,
    policy: &Policy,
) -> Result<(), String> {
    if policy.profile_has_secrets(name) && !editor.has("secrets") {
        editor.set_list("secrets", &[])?;
    }
    editor.set("profile", &name.to_string())
}

impl<'a> SectionEdit<'a> {
    /// Creates an edit that does not bind the section to a container id.
    pub fn unbound(vmid: Vmid, edit: Edit<'a>) -> Self {
        Self {
            vmid,
            owner: None,
            replaces: false,
            inherited: None,
            purpose: EditPurpose::Close,
            edits: vec![edit],
        }
    }

    fn edit_once(&self, file: &[u8], owner: Option<ContainerId>, edit: &Edit) -> Result<Vec<u8>> {
        let mut editor = Editor::open(file, self.vmid, owner).map_err(cannot_edit)?;
        edit(&mut editor, &Policy::parse(file).effective(self.vmid)).map_err(cannot_edit)?;
        Ok(editor.finish())
    }

    /// Returns the edited file. If the edits change nothing, the file is returned as is, without a
    /// new `id`.
    fn applied_to(&self, old: Option<&[u8]>) -> Result<Option<Vec<u8>>> {
        let masked = MaskedPolicy::of(old.unwrap_or_default());
        if masked.hides(self.vmid) {
            let cause = refusal_reasons(Policy::parse(old.unwrap_or_default()).global_errors());
            return Err(cannot_edit(format!(
                "[container.{}] is not valid TOML ({cause})",
                self.vmid
            )));
        }
        let mut file = masked.readable.clone();
        if self.replaces {
            let mut editor = Editor::open(&file, self.vmid, None).map_err(cannot_edit)?;
            editor.remove_section();
            file = editor.finish();
        }
        if let Some(name) = &self.inherited {
            let mut editor = Editor::open(&file, self.vmid, self.owner).map_err(cannot_edit)?;
            if !editor.has("profile") {
                write_inherited_profile(&mut editor, name, &Policy::parse(&file))
                    .map_err(cannot_edit)?;
            }
            file = editor.finish();
        }
        let mut is_changed = false;
        for edit in &self.edits {
            let untouched = Editor::open(&file, self.vmid, None)
                .map_err(cannot_edit)?
                .finish();
            if self.edit_once(&file, None, edit)? != untouched {
                file = self.edit_once(&file, self.owner, edit)?;
                is_changed = true;
            }
        }
        if !is_changed {
            return Ok(old.map(Vec::from));
        }
        let file = masked.restore(&file);
        if self.purpose == EditPurpose::Open {
            let errors = Policy::parse(&file).errors(self.vmid);
            ensure!(errors.is_empty(), cannot_edit(refusal_reasons(&errors)));
        }
        Ok(Some(file))
    }

    /// Writes the file as one step if the edit changes it, calling `prepare` first. Returns the
    /// resulting policy file.
    pub fn run(
        &self,
        steps: &mut Steps<impl Platform>,
        what: &str,
        prepare: impl FnOnce() -> Result<()>,
    ) -> Result<TrackedPolicy> {
        let platform = steps.platform;
        let change = |policy: &TrackedPolicy| policy.edit(|file| self.applied_to(file));
        let old = platform.tracked_policy()?;
        let new = change(&old)?;
        if new != old {
            let replacing = if self.replaces {
                ", in place of an earlier container's section"
            } else {
                ""
            };
            steps.run(format!("{what} in {POLICY_FILE}{replacing}"), || {
                prepare()?;
                platform.update_policy(change)
            })?;
        }
        Ok(new)
    }
}

/// Edits the section of a guarded container and binds it to the container's id. Returns the
/// resulting policy.
///
/// Consumes `facts`, because they contain the old policy.
pub fn edit_section(
    steps: &mut Steps<impl Platform>,
    facts: Facts<impl HeldLock>,
    what: &str,
    purpose: EditPurpose,
    edits: Vec<Edit>,
) -> Result<EffectivePolicy> {
    let (_, permit) = facts.judge_change(&[]);
    let identity = permit.identity();
    let vmid = identity.id.vmid;
    let replaces = identity.owner == SectionOwner::Earlier;
    let owner = if identity.owner == SectionOwner::Uncertain {
        None
    } else {
        identity.known_id()
    };
    // Write the mark first, because a section must never name an id that the container does not
    // have.
    let store_id = || {
        if facts.identity().is_known {
            Ok(())
        } else {
            HeldLock::write_firewall(&permit)
        }
    };
    let inherited = identity.inherited.clone();
    let file = SectionEdit {
        vmid,
        owner,
        replaces,
        inherited,
        purpose,
        edits,
    }
    .run(steps, what, store_id)?;

    let policy = Policy::parse(&MaskedPolicy::of(file.bytes()).readable);
    let is_still_earlier =
        replaces && policy.section_id(vmid) == facts.node().policy.section_id(vmid);
    Ok(policy.resolve(
        (!is_still_earlier).then_some(vmid),
        identity.inherited.as_ref(),
    ))
}

/// Binds the section to the container's hostname. Used for a container without an id.
pub fn bind_to_hostname(editor: &mut Editor, container: &Container) -> Result<(), String> {
    editor.unset("id");
    match container.config.current.get("hostname") {
        Some(hostname) => editor.set("hostname", hostname)?,
        None => editor.unset("hostname"),
    }
    Ok(())
}

/// Rebinds the section to the hostname before the last record of the container's id is removed.
/// Otherwise the section would be mistaken for that of an earlier container.
pub fn keep_section_without_id(steps: &mut Steps<impl Platform>, container: &Container) {
    let platform = steps.platform;
    let vmid = container.vmid;
    let mut rebind = || {
        let masked = MaskedPolicy::of(&platform.policy_file()?.unwrap_or_default());
        ensure!(!masked.hides(vmid), "the section is not valid TOML");
        let policy = Policy::parse(&masked.readable);
        let identity = Identity::of(container, &policy);
        if policy.section_id(vmid).is_none() || identity.owner != SectionOwner::This {
            return Ok(());
        }
        // A later container could have the same hostname, so a hostname alone must not grant
        // secrets.
        let secrets = identity.policy.listed_secrets();
        let edit = |editor: &mut Editor, _: &EffectivePolicy| {
            if !secrets.is_empty() {
                editor.set_list("secrets", &[])?;
            }
            bind_to_hostname(editor, container)
        };
        let what = format!("bind [container.{vmid}] to its hostname");
        SectionEdit::unbound(vmid, Box::new(edit)).run(steps, &what, || Ok(()))?;
        if !secrets.is_empty() {
            let fix = Fix::run(
                "once it is guarded again",
                command!["agentguard", "set", vmid, "--secrets", join_commas(secrets)],
            );
            steps.findings.push(
                Finding::note(
                    Id::NoSecret,
                    "the section has lost its id, and therefore its secrets",
                )
                .fix(fix),
            );
        }
        Ok(())
    };
    if let Err(error) = rebind() {
        let finding = Finding::warn(
            Id::Step,
            format!("[container.{vmid}] may not apply to it any more"),
        );
        let fix = Fix::run(
            "before you guard it again",
            command!["agentguard", "set", vmid, "--adopt"],
        );
        steps
            .findings
            .push(finding.because(format!("{error:#}")).fix(fix));
    }
}

/// Returns an edit that removes the section.
pub fn remove_section<'a>() -> Edit<'a> {
    Box::new(|editor, _| {
        editor.remove_section();
        Ok(())
    })
}

/// Removes the container's section from the policy file. Returns the resulting policy.
pub fn drop_section(steps: &mut Steps<impl Platform>, vmid: Vmid) -> Result<Policy> {
    let edit = SectionEdit::unbound(vmid, remove_section());
    Ok(edit
        .run(steps, &format!("remove [container.{vmid}]"), || Ok(()))?
        .parse())
}
