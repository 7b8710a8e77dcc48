//! Parses firewall files as pve-firewall does: in one pass, skipping each invalid line.

mod address;
mod option;
mod rule;
mod service;
mod state;
mod syntax;

use std::collections::HashSet;

use super::context::Context;
use super::file::{File, Kind, Line, Member, Problem, Section, Set, Target};
use crate::value::is_space;
use state::{ParseState, undefined};
use syntax::{alias_name, is_name};

pub(super) use syntax::{header, lines};

struct Parser<'a> {
    state: ParseState<'a>,
    section: Section,
    /// The entries of the current set, as written.
    seen: HashSet<String>,
}

pub(super) fn parse(bytes: &[u8], context: Context<'_>) -> File {
    let mut parser = Parser {
        state: ParseState::new(context),
        section: Section::None,
        seen: HashSet::new(),
    };
    for line in lines(bytes) {
        if let Err(problem) = parser.line(&line) {
            let problem = invisible_cause(&line.text).unwrap_or(problem);
            parser
                .state
                .file
                .skipped
                .push(problem.at(context.path, &line));
        }
    }
    parser.state.file
}

/// A byte order mark or a carriage return is invisible in an editor, so report it instead of its effect.
fn invisible_cause(text: &str) -> Option<Problem> {
    if text.starts_with('\u{feff}') {
        Some(Problem::skips(
            "the file starts with a byte order mark",
            "save it as UTF-8 without one",
        ))
    } else if text.ends_with('\r') {
        Some(Problem::skips(
            "the file has DOS line endings",
            "save it with Unix line endings",
        ))
    } else {
        None
    }
}

impl Parser<'_> {
    fn line(&mut self, line: &Line) -> Result<(), Problem> {
        if let Some(section) = header(&line.text).filter(|section| self.takes(section)) {
            return self.open(section, line);
        }
        let result = match self.section.clone() {
            Section::None => Err(Problem::skips(
                "the line is outside any section",
                "put it under a header such as [OPTIONS] or [RULES]",
            )),
            Section::Options => {
                option::parse(&line.text, self.state.context.kind).map(|(key, value)| {
                    self.state.file.options.insert(key, (line.number, value));
                })
            }
            Section::Aliases => self.alias(line),
            Section::Set(name) => self.member(&name, line),
            Section::Rules => rule::parse(&mut self.state, line, false)
                .map(|rule| self.state.file.rules.extend(rule)),
            Section::Group(name) => rule::parse(&mut self.state, line, true)
                .map(|rule| self.state.file.groups.entry(name).or_default().extend(rule)),
        };
        if result.is_err() && line.text.starts_with('[') {
            return Err(Problem::skips(
                "this file cannot have this section header, so the previous section continues",
                "write [OPTIONS] or [RULES] alone on its line; groups belong in cluster.fw, and host.fw \
                 has no aliases or sets",
            ));
        }
        result
    }

    /// Returns whether this file can contain the section.
    fn takes(&self, section: &Section) -> bool {
        match section {
            Section::Aliases => self.state.takes_aliases,
            Section::Set(_) => self.state.takes_sets,
            Section::Group(_) => self.state.context.kind == Kind::Cluster,
            _ => true,
        }
    }

    fn open(&mut self, section: Section, line: &Line) -> Result<(), Problem> {
        self.section = Section::None;
        let check = |name: &str, limit: usize| {
            if is_name(name) && name.len() <= limit {
                return Ok(());
            }
            Err(Problem::skips(
                format!("'{name}' is not a valid name"),
                format!("use 2 to {limit} letters, digits, - and _, starting with a letter"),
            ))
        };
        let replaced = match &section {
            Section::Set(name) => {
                check(name, 64)?;
                self.seen = HashSet::new();
                self.state
                    .file
                    .sets
                    .insert(
                        name.clone(),
                        Set {
                            header: line.number,
                            members: Vec::new(),
                        },
                    )
                    .is_some()
            }
            Section::Group(name) => {
                check(name, 18)?;
                self.state
                    .file
                    .groups
                    .insert(name.clone(), Vec::new())
                    .is_some()
            }
            _ => false,
        };
        self.section = section;
        if replaced {
            return Err(Problem::skips(
                "this header discards the earlier section with the same name",
                "merge the two sections",
            ));
        }
        Ok(())
    }

    fn alias(&mut self, line: &Line) -> Result<(), Problem> {
        let text = line
            .text
            .split_once('#')
            .map_or(&*line.text, |(text, _)| text.trim_end_matches(is_space));
        let (name, value) = text
            .split_once(is_space)
            .filter(|(name, value)| !name.is_empty() && !value.contains(is_space))
            .ok_or_else(|| {
                Problem::skips(
                    "an alias must be a name, one space and an address",
                    "write it like 'office 192.0.2.0/24'",
                )
            })?;
        self.state.file.aliases.insert(
            name.to_ascii_lowercase(),
            (line.clone(), address::cidr(value)?),
        );
        Ok(())
    }

    fn member(&mut self, set: &str, line: &Line) -> Result<(), Problem> {
        let text = line.text.split('#').next().unwrap_or_default();
        let (nomatch, text) = text
            .strip_prefix('!')
            .map_or((false, text), |rest| (true, rest));
        let text = text.trim_matches(is_space);
        let (target, key) = match alias_name(text) {
            Some(name) => (Target::Alias(name), text),
            None => {
                let cidr = address::cidr(text)?;
                let whole = if cidr.address.is_ipv4() {
                    "/32"
                } else {
                    "/128"
                };
                (Target::Cidr(cidr), text.strip_suffix(whole).unwrap_or(text))
            }
        };
        let repeated = !self.seen.insert(key.into());
        if matches!(&target, Target::Alias(name) if self.state.find_alias(name).is_none()) {
            return Err(undefined("alias", text));
        }
        if repeated {
            return Err(Problem::skips(
                format!("{key} is in this set already"),
                "remove one of the two",
            ));
        }
        if text
            .split_once('/')
            .is_some_and(|(_, length)| length.bytes().all(|digit| digit == b'0'))
        {
            return Err(Problem::skips(
                "a set cannot hold a /0",
                "write its two /1 halves",
            ));
        }
        let member = Member {
            line: line.clone(),
            nomatch,
            target,
        };
        self.state
            .file
            .sets
            .entry(set.into())
            .or_default()
            .members
            .push(member);
        Ok(())
    }
}
