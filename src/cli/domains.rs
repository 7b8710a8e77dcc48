//! `agentguard domains`

use anyhow::Result;
use clap::Args;

use agentguard_admin::domains::{DomainReview, policy_entry};
use agentguard_plan::model::plan::Egress;
use agentguard_sandbox::policy;

use super::change::{self, ChangeMode};
use super::log::LogArgs;
use super::output::{OutputFormat, Passed, print};

#[derive(Args)]
pub struct DomainsArgs {
    #[command(flatten)]
    history: LogArgs,
    /// Add the names to the container's `domains`, and set its `egress` to "allowlist" unless the
    /// container or its profile uses "strict"
    #[arg(long, conflicts_with = "earlier")]
    apply: bool,
    /// With --apply: show what would be done, without changing anything
    #[arg(long, requires = "apply")]
    dry_run: bool,
    /// With --apply: do not ask for confirmation
    #[arg(long, short, requires = "apply")]
    yes: bool,
}

/// Formats the review as a policy section. The output is valid TOML for any learned names.
fn lines(review: &DomainReview) -> Vec<String> {
    let vmid = review.vmid;
    let mut advice = match review.overflow_finding() {
        Some(finding) => finding.lines(),
        None if !review.has_records => vec![review.no_records_message()],
        None => vec![
            "The container chose these names, and can send data to each. Review them.".into(),
            format!(
                "To allow only these, and those of [defaults] and its profile: agentguard domains {vmid} --apply"
            ),
        ],
    };
    advice.extend(review.other_nodes_hint());
    let mut lines: Vec<_> = advice.iter().map(|line| format!("# {line}")).collect();
    lines.extend([
        format!("[container.{vmid}]"),
        format!("egress = \"{}\"", review.egress),
        "domains = [".into(),
    ]);
    lines.extend(
        review
            .own_entries
            .iter()
            .map(|entry| format!("    \"{entry}\",")),
    );
    let names = review.learned.iter().map(policy_entry);
    lines.extend(
        names
            .clone()
            .take(review.capacity)
            .map(|name| format!("    \"{name}\", # learned")),
    );
    lines.extend(
        names
            .skip(review.capacity)
            .map(|name| format!("    # \"{name}\" does not fit")),
    );
    lines.push("]".into());
    lines
}

/// Prints the names that `--apply` is about to add.
fn print_learned(review: &DomainReview) {
    print(review.learned.iter().map(|name| format!("learned: {name}")));
    print(review.other_nodes_hint());
    if review.egress == Egress::Strict {
        print([format!(
            "In strict mode, allow a port other than 443 and 80 with: agentguard allow {} NAME:PORT",
            review.vmid
        )]);
    }
}

pub fn run(args: &DomainsArgs, out: OutputFormat) -> Result<Passed> {
    let review = DomainReview::of(&args.history.query())?;
    if !args.apply {
        out.show(&review.report(), lines(&review))?;
        return Ok(Passed(true));
    }
    let mode = ChangeMode {
        dry_run: args.dry_run,
        yes: args.yes,
    };
    let announce = || {
        if !out.json {
            print_learned(&review);
        }
    };
    change::run(mode, out, |steps| {
        policy::apply_domains(steps, &review, announce)
    })
}
