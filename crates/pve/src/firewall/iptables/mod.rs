//! Parses firewall files as pve-firewall does: in one pass, skipping each invalid line.

mod address;
mod option;
mod rule;
mod service;
mod state;
mod syntax;

use std::collections::HashSet;

use super::context::Context;
use super::file::{
    FirewallFile, FirewallFileKind, FirewallSection, IpSet, IpSetMember, MemberValue, Problem,
    SourceLine,
};
use crate::value::is_space;
use state::{ParseState, undefined};
use syntax::{alias_name, is_name};

pub(super) use syntax::{header, lines};

struct Parser<'a> {
    state: ParseState<'a>,
    section: FirewallSection,
    /// The entries of the current set, as written.
    seen: HashSet<String>,
}

pub(super) fn parse(bytes: &[u8], context: Context<'_>) -> FirewallFile {
    let mut parser = Parser {
        state: ParseState::new(context),
        section: FirewallSection::None,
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

/// Detects a byte order mark or a carriage return. Both are invisible in an editor, so they are
/// reported instead of the error that they cause.
fn invisible_cause(text: &str) -> Option<Problem> {
    if text.starts_with('\u{feff}') {
        Some(Problem::skipped(
            "the file starts with a byte order mark",
            "save it as UTF-8 without one",
        ))
    } else if text.ends_with('\r') {
        Some(Problem::skipped(
            "the file has DOS line endings",
            "save it with Unix line endings",
        ))
    } else {
        None
    }
}

impl Parser<'_> {
    fn line(&mut self, line: &SourceLine) -> Result<(), Problem> {
        if let Some(section) = header(&line.text).filter(|section| self.accepts(section)) {
            return self.open(section, line);
        }
        let result = match self.section.clone() {
            FirewallSection::None => Err(Problem::skipped(
                "the line is outside any section",
                "put it under a header such as [OPTIONS] or [RULES]",
            )),
            FirewallSection::Options => {
                option::parse(&line.text, self.state.context.kind).map(|(key, value)| {
                    self.state.file.options.insert(key, (line.number, value));
                })
            }
            FirewallSection::Aliases => self.alias(line),
            FirewallSection::Set(name) => self.member(&name, line),
            FirewallSection::Rules => rule::parse(&mut self.state, line, false)
                .map(|rule| self.state.file.rules.extend(rule)),
            FirewallSection::Group(name) => rule::parse(&mut self.state, line, true)
                .map(|rule| self.state.file.groups.entry(name).or_default().extend(rule)),
        };
        if result.is_err() && line.text.starts_with('[') {
            return Err(Problem::skipped(
                "this file cannot have this section header, so the previous section continues",
                "write [OPTIONS] or [RULES] alone on its line; groups belong in cluster.fw, and host.fw \
                 has no aliases or sets",
            ));
        }
        result
    }

    /// Returns whether this file can contain the section.
    fn accepts(&self, section: &FirewallSection) -> bool {
        match section {
            FirewallSection::Aliases => self.state.accepts_aliases,
            FirewallSection::Set(_) => self.state.accepts_sets,
            FirewallSection::Group(_) => self.state.context.kind == FirewallFileKind::Cluster,
            _ => true,
        }
    }

    fn open(&mut self, section: FirewallSection, line: &SourceLine) -> Result<(), Problem> {
        self.section = FirewallSection::None;
        let check = |name: &str, limit: usize| {
            if is_name(name) && name.len() <= limit {
                return Ok(());
            }
            Err(Problem::skipped(
                format!("'{name}' is not a valid name"),
                format!("use 2 to {limit} letters, digits, - and _, starting with a letter"),
            ))
        };
        let replaced = match &section {
            FirewallSection::Set(name) => {
                check(name, 64)?;
                self.seen = HashSet::new();
                self.state
                    .file
                    .sets
                    .insert(
                        name.clone(),
                        IpSet {
                            header: line.number,
                            members: Vec::new(),
                        },
                    )
                    .is_some()
            }
            FirewallSection::Group(name) => {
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
            return Err(Problem::skipped(
                "this header discards the earlier section with the same name",
                "merge the two sections",
            ));
        }
        Ok(())
    }

    fn alias(&mut self, line: &SourceLine) -> Result<(), Problem> {
        let text = line
            .text
            .split_once('#')
            .map_or(&*line.text, |(text, _)| text.trim_end_matches(is_space));
        let (name, value) = text
            .split_once(is_space)
            .filter(|(name, value)| !name.is_empty() && !value.contains(is_space))
            .ok_or_else(|| {
                Problem::skipped(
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

    fn member(&mut self, set: &str, line: &SourceLine) -> Result<(), Problem> {
        let text = line.text.split('#').next().unwrap_or_default();
        let (nomatch, text) = text
            .strip_prefix('!')
            .map_or((false, text), |rest| (true, rest));
        let text = text.trim_matches(is_space);
        let (target, key) = match alias_name(text) {
            Some(name) => (MemberValue::Alias(name), text),
            None => {
                let cidr = address::cidr(text)?;
                let whole = if cidr.address.is_ipv4() {
                    "/32"
                } else {
                    "/128"
                };
                (
                    MemberValue::Cidr(cidr),
                    text.strip_suffix(whole).unwrap_or(text),
                )
            }
        };
        let repeated = !self.seen.insert(key.into());
        if matches!(&target, MemberValue::Alias(name) if self.state.find_alias(name).is_none()) {
            return Err(undefined("alias", text));
        }
        if repeated {
            return Err(Problem::skipped(
                format!("{key} is in this set already"),
                "remove one of the two",
            ));
        }
        if text
            .split_once('/')
            .is_some_and(|(_, length)| length.bytes().all(|digit| digit == b'0'))
        {
            return Err(Problem::skipped(
                "a set cannot hold a /0",
                "write its two /1 halves",
            ));
        }
        let member = IpSetMember {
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
