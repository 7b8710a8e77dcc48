//! Is this the container that the policy and the mark were written for?

use crate::model::facts::{HOOKSCRIPT, POLICY_FILE, config_file, firewall_file, is_our_hookscript};
use crate::model::finding::{Finding, Id};
use crate::model::mark::Mark;
use crate::policy::{Effective, Policy};
use crate::pve::container::Section;
use crate::pve::id::Vmid;

pub fn has_hookscript(section: &Section) -> bool {
    section.get("hookscript").is_some_and(is_our_hookscript)
}

pub fn other_hostname(vmid: Vmid, hostname: &str, policy: &Effective) -> Option<Finding> {
    let expected = policy.hostname.as_ref().filter(|expected| *expected != hostname)?;
    let message =
        format!("[container.{vmid}] was written for `{expected}`, but this container is `{hostname}`");
    let fix = format!(
        "if it was renamed, correct `hostname` there; if the VMID was reused, remove that section of {POLICY_FILE}"
    );
    Some(Finding::refuse(Id::Hostname, message).key("hostname").at(POLICY_FILE, None).fix(fix))
}

pub fn judge(vmid: Vmid, section: &Section, mark: Option<&Mark>, policy: &Policy) -> Vec<Finding> {
    let effective = policy.effective(vmid);
    let mut findings =
        Vec::from_iter(other_hostname(vmid, section.get("hostname").unwrap_or_default(), &effective));
    if let Some(mark) = mark.filter(|mark| mark.vmid != vmid)
        && let Some(key) = looser(&effective, mark, &policy.effective(mark.vmid))
    {
        let source = mark.vmid;
        let message =
            format!("it is a copy of CT {source}, and its `{key}` would be looser than that container's");
        let fix = format!(
            "copy [container.{source}] to [container.{vmid}] in {POLICY_FILE}\nor accept it: agentguard enable {vmid}"
        );
        findings.push(Finding::refuse(Id::Clone, message).key(key).at(firewall_file(vmid), None).fix(fix));
    }
    if !has_hookscript(section) {
        let attach = format!("pct set {vmid} --hookscript {HOOKSCRIPT}");
        let finding = match mark {
            Some(_) => Finding::warn(
                Id::MarkOnly,
                "it stays confined, but without the hookscript it gets no snapshot and no lockout check",
            )
            .because("a rollback to an older snapshot drops the hookscript, and agentguard's mark stays")
            .fix(format!("agentguard enable {vmid}\nor remove the guard: agentguard disable {vmid}")),
            None => Finding::note(Id::Unguarded, "it is not guarded yet; this is what the guard would do")
                .fix(attach),
        };
        findings.push(finding.key("hookscript").at(config_file(vmid), None));
    }
    findings
}

/// The key in which a copy would get more than its source. Doors and waivers of its own are the admin's choice.
fn looser(copy: &Effective, mark: &Mark, source: &Effective) -> Option<&'static str> {
    let denied = |net| copy.deny.iter().any(|own| own.covers(net));
    let let_in = |door| source.inbound.iter().any(|entry| entry.as_allow_entry().covers(door));
    let fewer_resolvers =
        |theirs: &Vec<_>| copy.dns.as_ref().is_some_and(|own| own.iter().all(|r| theirs.contains(r)));
    let tests = [
        ("egress", copy.egress <= mark.egress.min(source.egress)),
        ("deny", source.deny.iter().copied().all(denied)),
        ("inbound", copy.inbound.iter().all(|entry| let_in(entry.as_allow_entry()))),
        ("dns", source.dns.as_ref().is_none_or(fewer_resolvers)),
    ];
    tests.into_iter().find(|(_, as_strict)| !as_strict).map(|(key, _)| key)
}

#[cfg(test)]
mod tests {
    use crate::judge::identity;
    use crate::model::finding::Finding;
    use crate::model::mark::Mark;
    use crate::policy::Policy;
    use crate::pve::container::Config;
    use crate::tests::samples::{ids, vmid};

    fn identity(config: &str, mark: &str, policy: &str) -> Vec<Finding> {
        let mark = Mark::find(format!("IN DROP # [agentguard] {mark}").as_bytes()).unwrap();
        identity::judge(
            vmid(),
            &Config::parse(config.as_bytes()).current,
            mark.as_ref(),
            &Policy::parse(policy.as_bytes()),
        )
    }

    #[test]
    fn a_reused_vmid_does_not_inherit_a_policy() {
        let config = "hookscript: local:snippets/agentguard\nhostname: codex\n";
        assert_eq!(ids(&identity(config, "", "[container.101]\nhostname = 'claude'")), ["hostname"]);
        assert_eq!(identity(config, "", "[container.101]\nhostname = 'codex'"), []);
    }

    #[test]
    fn a_clone_is_never_looser_than_its_source() {
        let key = |mark, policy| {
            identity("hookscript: local:snippets/agentguard", mark, policy)
                .pop()
                .and_then(|finding| finding.key)
        };
        let source = "v1 vmid=100 egress=internet";
        assert_eq!(key(source, "[container.100]\nallow = ['10.0.0.1']"), None);
        assert_eq!(key("v1 vmid=100 egress=allowlist", "").unwrap(), "egress");
        assert_eq!(key(source, "[container.100]\ndeny = ['203.0.113.7']").unwrap(), "deny");
        assert_eq!(key(source, "[container.100]\ninbound = []").unwrap(), "inbound");
        assert_eq!(key(source, "[container.100]\ndns = ['10.0.0.1']").unwrap(), "dns");
    }

    #[test]
    fn a_copy_is_held_to_the_stricter_of_its_mark_and_its_source() {
        let config = Config::parse(b"hookscript: local:snippets/agentguard\n");
        let judge = |egress: &str, policy: &str| {
            let mark = Mark::find(format!("OUT DROP # [agentguard] v1 vmid=100 egress={egress}").as_bytes())
                .unwrap();
            identity::judge(vmid(), &config.current, mark.as_ref(), &Policy::parse(policy.as_bytes()))
        };
        assert_eq!(ids(&judge("allowlist", "")), ["clone"]);
        assert_eq!(ids(&judge("internet", "[container.100]\negress = 'none'")), ["clone"]);
        assert_eq!(judge("allowlist", "[defaults]\negress = 'allowlist'"), []);
    }
}
