//! The coding agents that `create` can install. Each is described by one TOML file.

use std::collections::BTreeMap;
use std::fs;
use std::io::ErrorKind;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use serde::Deserialize;

use agentguard_plan::model::text::{display_path, join};
use agentguard_plan::policy::arguments;
use agentguard_sys::files;

/// The directories of agent files. A file in a later directory replaces one of the same name.
const DIRECTORIES: [&str; 2] = ["/usr/share/agentguard/agents", "/etc/agentguard/agents"];

/// The description of one agent. `docs/agents.md` documents the keys.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Agent {
    /// The name of the file, without its extension.
    #[serde(skip)]
    pub name: String,
    pub title: String,
    /// The npm package, optionally with a version.
    pub package: String,
    pub command: String,
    /// The oldest major version of Node.js on which the agent runs.
    pub node: u32,
    /// The allowlist entries that the agent needs.
    pub domains: Vec<String>,
    /// The secret that holds the agent's API key.
    pub secret: Option<String>,
    /// A command that gives the agent a task.
    #[serde(default)]
    pub example: Vec<String>,
    /// A command with which a user signs in to a subscription.
    #[serde(default)]
    pub sign_in: Vec<String>,
    /// The agent's global instructions file, relative to the home directory.
    pub instructions: Option<String>,
    /// The line in `instructions` that refers the agent to the briefing.
    pub briefing: Option<String>,
    /// The directories that hold conversations, relative to the home directory.
    #[serde(default)]
    pub transcripts: Vec<String>,
    /// The files that may hold a refresh token, relative to the home directory.
    #[serde(default)]
    pub logins: Vec<String>,
    /// Shell code that runs whenever the agent is started, and may change its arguments.
    pub launcher: Option<String>,
    /// The files to write in the guest. A path is absolute or starts with `~/`. A file that starts
    /// with `#!` is made executable.
    #[serde(default)]
    pub files: BTreeMap<String, String>,
}

fn is_below_home(path: &str) -> bool {
    let mut components = Path::new(path).components();
    !path.is_empty()
        && !path.starts_with('~')
        && components.all(|component| matches!(component, Component::Normal(_)))
}

impl Agent {
    fn parse(name: &str, text: &str) -> Result<Self> {
        let mut agent: Self = toml_edit::de::from_str(text).map_err(|error| {
            let offset = error.span().map_or(0, |span| span.start);
            let line = text.bytes().take(offset).filter(|byte| *byte == b'\n');
            anyhow!("line {}: {}", line.count() + 1, error.message())
        })?;
        agent.name = name.into();
        for (key, value) in [("package", &agent.package), ("command", &agent.command)] {
            ensure!(
                !value.is_empty() && !value.starts_with('-') && !value.contains(' '),
                "`{key}` must be a single name, but is `{value}`"
            );
        }
        ensure!(
            !agent.command.contains('/'),
            "`command` must be a program's name, without a directory"
        );
        for domain in &mut agent.domains {
            *domain = arguments::domain(domain).map_err(|problem| anyhow!("domains: {problem}"))?;
        }
        let in_home = agent.transcripts.iter().chain(&agent.logins);
        for path in in_home.chain(&agent.instructions) {
            ensure!(
                is_below_home(path),
                "`{path}` must be relative to the home directory, as in .claude/projects"
            );
        }
        for path in agent.files.keys() {
            ensure!(
                path.starts_with('/') || path.strip_prefix("~/").is_some_and(is_below_home),
                "the path `{path}` in [files] must start with / or ~/"
            );
        }
        Ok(agent)
    }

    fn read(name: &str, path: &Path) -> Result<Self> {
        files::read_text(path)
            .and_then(|text| Self::parse(name, &text))
            .with_context(|| format!("cannot read the agent file {}", display_path(path)))
    }
}

/// The agent files on a node, by name.
pub struct AgentCatalog(BTreeMap<String, PathBuf>);

impl AgentCatalog {
    /// Lists the package's agent files and the administrator's.
    pub fn installed() -> Result<Self> {
        Self::in_directories(&DIRECTORIES.map(Path::new))
    }

    fn in_directories(directories: &[&Path]) -> Result<Self> {
        let mut paths = BTreeMap::new();
        for directory in directories {
            let entries = match fs::read_dir(directory) {
                Err(error) if error.kind() == ErrorKind::NotFound => continue,
                result => result.with_context(|| format!("cannot read {}", directory.display()))?,
            };
            for entry in entries {
                let entry = entry?;
                let file_name = entry.file_name().to_string_lossy().to_lowercase();
                // Editors keep their lock files and backups under hidden names.
                if let Some(name) = file_name.strip_suffix(".toml")
                    && !name.starts_with('.')
                {
                    paths.insert(name.to_owned(), entry.path());
                }
            }
        }
        Ok(Self(paths))
    }

    pub fn all(&self) -> Result<Vec<Agent>> {
        let files = self.0.iter();
        files.map(|(name, path)| Agent::read(name, path)).collect()
    }

    /// Reads the named agents, in order. Case, surrounding blanks and repetitions are ignored.
    pub fn select(&self, names: &[String]) -> Result<Vec<Agent>> {
        let mut agents: Vec<Agent> = Vec::new();
        for name in names.iter().map(|name| name.trim().to_lowercase()) {
            let path = self.0.get(&name).with_context(|| {
                format!(
                    "there is no agent `{name}`; choose from {}, or describe it in {}",
                    join(self.0.keys()),
                    DIRECTORIES[1]
                )
            })?;
            if agents.iter().all(|agent| agent.name != name) {
                agents.push(Agent::read(&name, path)?);
            }
        }
        Ok(agents)
    }
}

/// Returns the paths that `select` yields for every installed agent, without duplicates.
pub fn paths_of_all(select: fn(Agent) -> Vec<String>) -> Result<Vec<String>> {
    let agents = AgentCatalog::installed()?.all()?;
    let mut paths: Vec<_> = agents.into_iter().flat_map(select).collect();
    paths.sort();
    paths.dedup();
    Ok(paths)
}

#[cfg(test)]
mod tests {
    use agentguard_plan::model::secret::PLACEHOLDER;

    use super::*;

    const SHIPPED: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../packaging/agents");
    const MINIMAL: &str = "title = 'Mine'\npackage = 'mine'\ncommand = 'mine'\nnode = 20\ndomains = ['Example.org']\n";

    fn select(directories: &[&Path], names: &[&str]) -> Result<Vec<Agent>> {
        let names: Vec<_> = names.iter().map(ToString::to_string).collect();
        AgentCatalog::in_directories(directories)?.select(&names)
    }

    #[test]
    fn the_shipped_files_and_the_settings_in_them_are_valid() {
        let catalog = AgentCatalog::in_directories(&[SHIPPED.as_ref()]).unwrap();
        let agents = catalog.all().unwrap();
        assert_eq!(
            join(agents.iter().map(|agent| &agent.name)),
            "claude, codex, gemini"
        );
        for (path, content) in agents.iter().flat_map(|agent| &agent.files) {
            if path.ends_with(".json") {
                serde_json::from_str::<serde_json::Value>(content).expect(path);
            } else if path.ends_with(".toml") {
                content.parse::<toml_edit::DocumentMut>().expect(path);
            }
        }
        let approved = format!("[\"{}\"]", &PLACEHOLDER[PLACEHOLDER.len() - 20..]);
        assert!(agents[0].files["~/.claude.json"].contains(&approved));
    }

    #[test]
    fn the_administrators_files_add_and_replace_agents() {
        let own = tempfile::tempdir().unwrap();
        for name in ["codex.toml", "Mine.toml", ".#mine.toml", "notes.txt"] {
            fs::write(own.path().join(name), MINIMAL).unwrap();
        }
        let directories = [SHIPPED.as_ref(), own.path(), "/nonesuch".as_ref()];
        let agents = select(&directories, &["mine", " Claude", "codex", "claude"]).unwrap();
        assert_eq!(
            join(agents.iter().map(|agent| &agent.title)),
            "Mine, Claude Code, Mine"
        );
        assert_eq!(agents[0].domains, ["example.org"]);

        let error = select(&directories, &["claud"]).unwrap_err().to_string();
        assert!(error.contains("claude, codex, gemini, mine,"), "{error}");
    }

    #[test]
    fn a_file_saved_on_windows_is_the_same_agent() {
        let saved = format!("\u{feff}{}", MINIMAL.replace('\n', "\r\n"));
        assert_eq!(
            Agent::parse("mine", &saved).unwrap(),
            Agent::parse("mine", MINIMAL).unwrap()
        );
    }

    #[test]
    fn mistakes_are_named() {
        for (addition, expected) in [
            ("secrets = 'a'", "line 6: unknown field `secrets`"),
            ("logins = ['../x']", "`../x` must be relative"),
            ("transcripts = ['~/x']", "`~/x` must be relative"),
            ("[files]\n'x' = ''", "must start with / or ~/"),
        ] {
            let error = Agent::parse("mine", &format!("{MINIMAL}{addition}")).unwrap_err();
            assert!(error.to_string().contains(expected), "{error}");
        }
        let option = MINIMAL.replace("package = 'mine'", "package = '--force'");
        assert!(Agent::parse("mine", &option).is_err());
    }
}
