//! Decides which hosts a model API may contact on a container's behalf.

use agentguard_plan::model::name::Domain;
use agentguard_plan::model::plan::NetworkPlan;

/// Returns whether the API may contact these names on `port`. A secret's host is never allowed,
/// because the API would contact it without the secret's limits.
fn is_reachable(plan: &NetworkPlan, names: &Domain, port: u16) -> bool {
    match names {
        Domain::Exact(name) => plan.allows_passthrough(name, port),
        _ => {
            let covers = |domain: &Domain| {
                domain.port().is_none_or(|domain_port| domain_port == port)
                    && domain.without_port().covers(names)
            };
            plan.domains.iter().any(covers)
                && !plan.secret_hosts().any(|host| names.matches(&host.name))
        }
    }
}

/// Checks the hosts that a request asks the API to contact. Each entry is `NAME:PORT` or
/// `*.NAME:PORT`. The error is the reason shown to the agent and in the log.
pub fn check(plan: &NetworkPlan, entries: &[String]) -> Result<(), String> {
    if !plan.egress.is_allowlist() {
        return Ok(());
    }
    // Check exact names first, so that the error mentions a wildcard only if its parent domain is
    // allowed.
    for entry in entries.iter().rev() {
        let Ok(Domain::WithPort(names, port)) = entry.parse() else {
            return Err(
                "the request tells the API to contact a host that has no valid name".into(),
            );
        };
        if is_reachable(plan, &names, port) {
            continue;
        }
        let host_label = if port == 443 {
            names.to_string()
        } else {
            format!("{names}:{port}")
        };
        let has_secret = plan.secret_hosts().any(|host| names.matches(&host.name));
        let reason = if has_secret {
            "only the proxy may reach"
        } else {
            "is not in `domains`"
        };
        return Err(format!(
            "the request tells the API to contact {host_label}, which {reason}"
        ));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use agentguard_plan::model::secret::{PlannedSecret, SecretHost};
    use agentguard_plan::testing::samples::{STATIC, plan};

    use super::*;

    fn allows(egress: &str, entry: &str) -> bool {
        let domains = "['a.example', '*.b.example', 'c.example:8443', '*.d.example']";
        let hosts = vec![SecretHost {
            name: "api.d.example".parse().unwrap(),
            port: 443,
            address: None,
        }];
        let secrets = vec![PlannedSecret {
            name: "api".parse().unwrap(),
            hosts,
            variables: Vec::new(),
            ca: None,
        }];
        let plan = plan(
            STATIC,
            &format!("[defaults]\negress = '{egress}'\ndomains = {domains}"),
        );
        check(
            &NetworkPlan { secrets, ..plan },
            &["a.example:443".into(), entry.into()],
        )
        .is_ok()
    }

    #[test]
    fn the_api_may_contact_only_what_the_container_may() {
        for egress in ["strict", "allowlist"] {
            for entry in [
                "a.example:80",
                "x.b.example:443",
                "*.b.example:443",
                "c.example:8443",
            ] {
                assert!(allows(egress, entry), "{egress} {entry}");
            }
            for entry in [
                "other.example:443",
                "b.example:443",
                "*.a.example:443",
                "c.example:443",
                "api.d.example:443",
                "*.d.example:443",
                "203.0.113.1:443",
                "a.example:0",
            ] {
                assert!(!allows(egress, entry), "{egress} {entry}");
            }
        }
        assert!(allows("allowlist", "a.example:8443") && !allows("strict", "a.example:8443"));
        assert!(allows("learn", "other.example:443"));
    }
}
