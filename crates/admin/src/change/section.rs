//! Edits a container's section of the policy file.

use anyhow::{Result, anyhow, ensure};

use agentguard_guard::apply;
use agentguard_guard::node::proxmox::policy_store;
use agentguard_guard::permit::Facts;
use agentguard_plan::judge::facts::Container;
use agentguard_plan::judge::identity::{Identity, Owner};
use agentguard_plan::model::container_id::ContainerId;
use agentguard_plan::model::event::reasons;
use agentguard_plan::model::facts::POLICY_FILE;
use agentguard_plan::model::finding::{Finding, Id};
use agentguard_plan::model::profile::ProfileName;
use agentguard_plan::model::text::commas;
use agentguard_plan::policy::{Editor, Effective, Masked, Policy, TrackedPolicy};
use agentguard_pve::id::Vmid;
use agentguard_sys::files;

use super::steps::Steps;

/// One change. It is given the container's policy as the changes before it left it.
pub type Edit<'a> = Box<dyn Fn(&mut Editor, &Effective) -> Result<(), String> + 'a>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    /// The section must be free of mistakes afterwards.
    Open,
    /// Mistakes elsewhere in the file are left as they are.
    Close,
}

pub struct SectionEdit<'a> {
    pub vmid: Vmid,
    /// Written into the section. With None it stays anyone's, or whose it is.
    pub owner: Option<ContainerId>,
    /// The section in the file is an earlier container's, and goes if there is anything to write.
    pub replaces: bool,
    /// Written into the section with any change, since a section with an id inherits nothing.
    pub inherited: Option<ProfileName>,
    pub purpose: Purpose,
    pub edits: Vec<Edit<'a>>,
}

pub fn cannot_edit(problem: String) -> anyhow::Error {
    anyhow!("cannot edit {POLICY_FILE}: {problem}")
}

/// Writes a profile that only a mark has named so far. A mark grants no secret, so neither may this.
pub fn name_inherited(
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
    /// For an edit that leaves it open whose the section is.
    pub fn unbound(vmid: Vmid, edit: Edit<'a>) -> Self {
        Self {
            vmid,
            owner: None,
            replaces: false,
            inherited: None,
            purpose: Purpose::Close,
            edits: vec![edit],
        }
    }

    fn edit_once(&self, file: &[u8], owner: Option<ContainerId>, edit: &Edit) -> Result<Vec<u8>> {
        let mut editor = Editor::open(file, self.vmid, owner).map_err(cannot_edit)?;
        edit(&mut editor, &Policy::parse(file).effective(self.vmid)).map_err(cannot_edit)?;
        Ok(editor.finish())
    }

    /// The file afterwards. An edit that changes nothing leaves it untouched, without a new `id`.
    fn applied_to(&self, old: Option<&[u8]>) -> Result<Option<Vec<u8>>> {
        let masked = Masked::of(old.unwrap_or_default());
        if masked.hides(self.vmid) {
            let cause = reasons(Policy::parse(old.unwrap_or_default()).global_errors());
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
                name_inherited(&mut editor, name, &Policy::parse(&file)).map_err(cannot_edit)?;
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
        if self.purpose == Purpose::Open {
            let errors = Policy::parse(&file).errors(self.vmid);
            ensure!(errors.is_empty(), cannot_edit(reasons(&errors)));
        }
        Ok(Some(file))
    }

    /// The step that writes the file, if it changes. `prepare` runs first. Returns the file as it is then.
    pub fn run(
        &self,
        steps: &mut Steps,
        what: &str,
        prepare: impl FnOnce() -> Result<()>,
    ) -> Result<TrackedPolicy> {
        let change = |policy: &TrackedPolicy| policy.edit(|file| self.applied_to(file));
        let old = policy_store::read()?;
        let new = change(&old)?;
        if new != old {
            let replacing = if self.replaces {
                ", in place of an earlier container's section"
            } else {
                ""
            };
            steps.run(format!("{what} in {POLICY_FILE}{replacing}"), || {
                prepare()?;
                policy_store::update(change)
            })?;
        }
        Ok(new)
    }
}

/// Edits the section of a guarded container, and binds it to the container's id. Returns its policy afterwards.
///
/// It uses up the facts, since they hold the old policy.
pub fn edit_section(
    steps: &mut Steps,
    facts: Facts,
    what: &str,
    purpose: Purpose,
    edits: Vec<Edit>,
) -> Result<Effective> {
    let (_, permit) = facts.judge_change(&[]);
    let identity = permit.identity();
    let vmid = identity.id.vmid;
    let replaces = identity.owner == Owner::Earlier;
    let is_in_doubt = matches!(identity.owner, Owner::OtherHostname | Owner::Unknown);
    let owner = if is_in_doubt {
        None
    } else {
        identity.known_id()
    };
    // The mark first: a section must never name an id that the container does not have.
    let store_id = || {
        if facts.identity().is_known {
            Ok(())
        } else {
            apply::write_firewall(&permit)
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

    let policy = Policy::parse(&Masked::of(file.bytes()).readable);
    let is_still_earlier =
        replaces && policy.section_id(vmid) == facts.node().policy.section_id(vmid);
    Ok(policy.resolve(
        (!is_still_earlier).then_some(vmid),
        identity.inherited.as_ref(),
    ))
}

/// For a container without an id.
pub fn bind_to_hostname(editor: &mut Editor, container: &Container) -> Result<(), String> {
    editor.unset("id");
    match container.config.current.get("hostname") {
        Some(hostname) => editor.set("hostname", hostname)?,
        None => editor.unset("hostname"),
    }
    Ok(())
}

/// Before a container loses the last place that has its id. Its own section would then pass for an earlier one's.
pub fn keep_section_without_id(steps: &mut Steps, container: &Container) {
    let vmid = container.vmid;
    let mut rebind = || {
        let masked = Masked::of(&files::read(POLICY_FILE)?.unwrap_or_default());
        ensure!(!masked.hides(vmid), "it is not valid TOML");
        let policy = Policy::parse(&masked.readable);
        let identity = Identity::of(container, &policy);
        if policy.section_id(vmid).is_none() || identity.owner != Owner::This {
            return Ok(());
        }
        // Any later container could have this hostname, so it must not be enough for a secret.
        let secrets = identity.policy.listed_secrets();
        let edit = |editor: &mut Editor, _: &Effective| {
            if !secrets.is_empty() {
                editor.set_list("secrets", &[])?;
            }
            bind_to_hostname(editor, container)
        };
        let what = format!("bind [container.{vmid}] to its hostname");
        SectionEdit::unbound(vmid, Box::new(edit)).run(steps, &what, || Ok(()))?;
        if !secrets.is_empty() {
            let fix = format!(
                "once it is guarded again: agentguard set {vmid} --secrets {}",
                commas(secrets)
            );
            steps.findings.push(
                Finding::note(
                    Id::NoSecret,
                    "it has lost its id, and with that its secrets",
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
        let fix = format!("before you guard it again: agentguard set {vmid} --adopt");
        steps
            .findings
            .push(finding.because(format!("{error:#}")).fix(fix));
    }
}

pub fn remove_section<'a>() -> Edit<'a> {
    Box::new(|editor, _| {
        editor.remove_section();
        Ok(())
    })
}

/// Returns the policy afterwards.
pub fn drop_section(steps: &mut Steps, vmid: Vmid) -> Result<Policy> {
    let edit = SectionEdit::unbound(vmid, remove_section());
    Ok(edit
        .run(steps, &format!("remove [container.{vmid}]"), || Ok(()))?
        .parse())
}
