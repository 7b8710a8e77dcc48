use std::process::ExitCode;

use agentguard::{cli, hook};

fn main() -> ExitCode {
    let mut words = std::env::args_os().skip(1).map(|word| word.to_string_lossy().into_owned());
    match (words.next().and_then(|word| word.parse().ok()), words.next()) {
        (Some(vmid), Some(phase)) => hook::run(vmid, &phase),
        _ => cli::run(),
    }
}
