//! The state of pve-firewall's parser. A line can only use names that are defined above it.

use crate::firewall::context::Context;
use crate::firewall::file::{Cidr, File, Kind, Name, Problem, Scope};

pub(super) struct ParseState<'a> {
    pub context: Context<'a>,
    pub file: File,
    /// Whether `[ALIASES]` is accepted, and likewise `[IPSET]` below. `host.fw` accepts neither
    /// until a name lookup creates the corresponding table as a side effect.
    pub takes_aliases: bool,
    pub takes_sets: bool,
}

impl<'a> ParseState<'a> {
    pub fn new(context: Context<'a>) -> Self {
        Self {
            context,
            file: File {
                path: context.path.into(),
                ..File::default()
            },
            takes_aliases: context.kind != Kind::Host,
            takes_sets: context.kind != Kind::Host,
        }
    }

    /// Returns `cluster.fw`. While that file is being parsed, this is the part above the current
    /// line.
    pub fn cluster(&self) -> &File {
        self.context.cluster.unwrap_or(&self.file)
    }

    pub fn find_alias(&self, alias: &Name) -> Option<Cidr> {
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
    Problem::skips(
        format!("no {what} '{name}' is defined before this line"),
        fix,
    )
}
