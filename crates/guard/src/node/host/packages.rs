//! Queries dpkg for installed packages.

use std::time::Duration;

use anyhow::Result;

use agentguard_sys::run;

/// Returns the first three components of a package's version, or `None` if it is not installed.
pub fn version(package: &str) -> Result<Option<[u32; 3]>> {
    let query = ["--show", "--showformat", "${Version}", package];
    let version = run::capture(
        run::system("dpkg-query").args(query),
        "",
        Duration::from_secs(10),
    )?
    .stdout;
    let mut numbers = version
        .split(|c: char| !c.is_ascii_digit())
        .map_while(|number| number.parse().ok());
    Ok(numbers.next().map(|major| {
        [
            major,
            numbers.next().unwrap_or(0),
            numbers.next().unwrap_or(0),
        ]
    }))
}
