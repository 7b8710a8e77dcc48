//! `agentguard verify`

use anyhow::Result;
use serde_json::json;

use super::args;
use super::output::{Output, Passed, coloured, table, word};
use crate::guard::verify::{Targets, Trial, verify};
use crate::pve::id::Vmid;

impl From<args::Targets> for Targets {
    fn from(
        args::Targets { ping, name, https_port, resolver, router, lan, node, ipv6 }: args::Targets,
    ) -> Self {
        Self { ping, name, https_port: https_port.get(), resolver, router, lan, node, ipv6 }
    }
}

pub fn lines(vmid: Vmid, trials: &[Trial]) -> Vec<String> {
    let row = |trial: &Trial| {
        [
            trial.probe.into(),
            trial.target.clone(),
            word(trial.expected),
            word(trial.result),
            trial.detail.clone(),
        ]
    };
    let mut lines = table(["PROBE", "TARGET", "EXPECTED", "RESULT", "DETAIL"], trials.iter().map(row));
    for (line, trial) in lines.iter_mut().skip(1).zip(trials) {
        *line = coloured(std::mem::take(line), trial.passed());
    }
    lines.push(match trials.iter().filter(|trial| !trial.passed()).count() {
        0 => format!("CT {vmid} passed all {} probes", trials.len()),
        failed => {
            format!("CT {vmid} failed {failed} of {} probes; see `agentguard check {vmid}`", trials.len())
        }
    });
    lines
}

pub fn run(vmid: Vmid, targets: args::Targets, out: Output) -> Result<Passed> {
    let trials = verify(vmid, &targets.into())?;
    let passed = trials.iter().all(Trial::passed);
    out.show(json!({ "vmid": vmid, "passed": passed, "probes": trials }), lines(vmid, &trials))?;
    Ok(Passed(passed))
}
