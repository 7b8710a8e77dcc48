//! The state of pve-firewall's parser. A line can only use names that are defined above it.

use crate::firewall::context::Context;
use crate::firewall::file::{Cidr, FirewallFile, FirewallFileKind, Problem, Scope, ScopedName};

pub(super) struct ParseState<'a> {
    pub context: Context<'a>,
    pub file: FirewallFile,
    /// Whether `[ALIASES]` is accepted. `accepts_sets` is the same for `[IPSET]`. `host.fw` accepts
    /// neither until a name lookup creates the corresponding table as a side effect.
    pub accepts_aliases: bool,
    pub accepts_sets: bool,
}

impl<'a> ParseState<'a> {
    pub fn new(context: Context<'a>) -> Self {
        Self {
            context,
            file: FirewallFile {
                path: context.path.into(),
                ..FirewallFile::default()
            },
            accepts_aliases: context.kind != FirewallFileKind::Host,
            accepts_sets: context.kind != FirewallFileKind::Host,
        }
    }

    /// Returns `cluster.fw`. While that file is being parsed, this is the part above the current
    /// line.
    pub fn cluster(&self) -> &FirewallFile {
        self.context.cluster.unwrap_or(&self.file)
    }

    pub fn find_alias(&self, alias: &ScopedName) -> Option<Cidr> {
        let own = if alias.scope == Scope::Datacenter {
            None
        } else {
            self.file.aliases.get(&alias.name)
        };
        let shared = if alias.scope == Scope::Guest {
            None
        } else {
            self.cluster().aliases.get(&alias.name)
        };
        own.or(shared).map(|&(_, cidr)| cidr)
    }
}

pub(super) fn undefined(what: &str, name: &str) -> Problem {
    let fix = if name.bytes().any(|byte| byte.is_ascii_uppercase()) && what == "set" {
        "write its name in lower case, and define it above the line that uses it"
    } else {
        "define it above the line that uses it"
    };
    Problem::skipped(
        format!("no {what} '{name}' is defined before this line"),
        fix,
    )
}
