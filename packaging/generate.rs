//! Generates the manual pages and shell completions, and writes them to a directory.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::Command;
use clap_complete::Shell;

/// Writes the manual pages of `command` and, recursively, of its visible subcommands.
fn manual(command: &Command, directory: &Path) -> Result<()> {
    let source = concat!("agentguard ", env!("CARGO_PKG_VERSION"));
    let page = clap_mangen::Man::new(command.clone())
        .section("8")
        .source(source);
    page.render(&mut File::create(directory.join(page.get_filename()))?)?;
    command
        .get_subcommands()
        .filter(|sub| !sub.is_hide_set())
        .try_for_each(|sub| manual(sub, directory))
}

fn main() -> Result<()> {
    let directory = PathBuf::from(
        std::env::args_os()
            .nth(1)
            .context("usage: generate DIRECTORY")?,
    );
    fs::create_dir_all(&directory)?;
    let mut command = agentguard::command_line();
    for shell in [Shell::Bash, Shell::Zsh, Shell::Fish] {
        clap_complete::generate_to(shell, &mut command, "agentguard", &directory)?;
    }
    fs::rename(
        directory.join("agentguard.bash"),
        directory.join("agentguard"),
    )?;
    command.build();
    manual(&command, &directory)
}
