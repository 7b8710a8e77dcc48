//! Runs an oracle written in Perl.

use std::io::Write;
use std::process::{Command, Stdio};

use serde_json::Value;

/// Runs `script`, which reads one JSON question per line of `DATA` and prints one JSON answer for
/// each. The script and the questions are both sent on stdin, so the command may be a `chroot` or
/// an `ssh`.
pub fn ask(script: &str, questions: &[Value]) -> Vec<Value> {
    let command = std::env::var("AGENTGUARD_PERL").unwrap_or_else(|_| "perl".into());
    let mut words = command.split_whitespace();
    let mut child = Command::new(words.next().expect("AGENTGUARD_PERL is empty"))
        .args(words)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap_or_else(|error| panic!("cannot run '{command}': {error}"));

    let lines: Vec<String> = questions.iter().map(Value::to_string).collect();
    let input = format!("{script}\n__DATA__\n{}\n", lines.join("\n"));
    let mut stdin = child.stdin.take().unwrap();
    // If Perl stops reading, its exit status is more informative than the broken pipe.
    let feeder = std::thread::spawn(move || stdin.write_all(input.as_bytes()).is_ok());
    let output = child.wait_with_output().unwrap();
    assert!(
        output.status.success() && feeder.join().unwrap(),
        "'{command}' failed; this test needs root and Proxmox's Perl modules"
    );

    let answers: Vec<Value> = serde_json::Deserializer::from_slice(&output.stdout)
        .into_iter()
        .map(Result::unwrap)
        .collect();
    assert_eq!(
        answers.len(),
        questions.len(),
        "the oracle left questions unanswered"
    );
    answers
}

/// Returns the number of cases to run. `AGENTGUARD_CASES` overrides the default.
pub fn case_count(default: u64) -> u64 {
    let count = std::env::var("AGENTGUARD_CASES").map_or(default, |count| count.parse().unwrap());
    assert!(count > 0, "AGENTGUARD_CASES=0 would compare nothing");
    count
}
