//! What pve-firewall has read so far. A line can only use names that are defined above it.

use crate::firewall::context::Context;
use crate::firewall::file::{Cidr, File, Kind, Name, Problem, Scope};

pub(super) struct ParseState<'a> {
    pub context: Context<'a>,
    pub file: File,
    /// `host.fw` has neither section, until looking up a name there creates its table as a side effect.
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

    /// While `cluster.fw` is being read, that is the part of it above the current line.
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
