//! Files as pve-firewall reads them: in one pass, skipping each line that it cannot take.

mod address;
mod option;
mod rule;
mod service;

use std::collections::HashSet;

use super::file::{Cidr, Context, File, Kind, Line, Member, Name, Problem, Scope, Set, Target};
use super::names::is_name_char;

/// Perl's `\s`, which unlike Rust's ASCII whitespace includes the vertical tab.
fn is_space(c: char) -> bool {
    c.is_ascii_whitespace() || c == '\x0b'
}

fn is_name(text: &str) -> bool {
    text.len() >= 2 && text.starts_with(|c: char| c.is_ascii_alphabetic()) && text.chars().all(is_name_char)
}

/// The next word, and what follows it directly.
fn word(text: &str) -> Option<(&str, &str)> {
    let end = text.find(is_space).unwrap_or(text.len());
    (end > 0).then(|| text.split_at(end))
}

fn alias_name(text: &str) -> Option<Name> {
    let Name { scope, name } = Name::split(text);
    (scope != Scope::Sdn && is_name(&name)).then(|| Name { scope, name: name.to_ascii_lowercase() })
}

/// The lines that count. Blanks around them go, Latin-1's no-break space included; a carriage return stays.
pub(super) fn lines(bytes: &[u8]) -> impl Iterator<Item = Line> {
    bytes.split(|&byte| byte == b'\n').zip(1..).filter_map(|(line, number)| {
        let is_text = |byte: &u8| !matches!(byte, b' ' | b'\t' | 0xa0);
        let trimmed = &line[line.iter().position(is_text)?..=line.iter().rposition(is_text)?];
        let text = String::from_utf8_lossy(trimmed).into_owned();
        (!text.starts_with('#') && !text.chars().all(is_space)).then_some(Line { number, text })
    })
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Section {
    None,
    Options,
    Aliases,
    Rules,
    Set(String),
    Group(String),
}

/// The section that this line opens in `cluster.fw`. Its name is not yet checked.
pub(super) fn header(text: &str) -> Option<Section> {
    if !text.starts_with('[') {
        return None;
    }
    let text = text.to_ascii_lowercase();
    let named = |keyword: &str| {
        let rest = text.strip_prefix(keyword)?.strip_prefix(is_space)?.trim_start_matches(is_space);
        word(rest)?.0.rmatch_indices(']').find_map(|(end, _)| {
            let tail = rest[end + 1..].trim_start_matches(is_space);
            (end > 0 && (tail.is_empty() || tail.starts_with('#'))).then(|| rest[..end].to_owned())
        })
    };
    match text.as_str() {
        "[options]" => Some(Section::Options),
        "[aliases]" => Some(Section::Aliases),
        "[rules]" => Some(Section::Rules),
        _ => named("[ipset").map(Section::Set).or_else(|| named("[group").map(Section::Group)),
    }
}

struct Parser<'a> {
    context: Context<'a>,
    file: File,
    section: Section,
    /// The entries of the current set, as written.
    seen: HashSet<String>,
    /// `host.fw` has neither section, until looking up a name there creates its table as a side effect.
    takes_aliases: bool,
    takes_sets: bool,
}

pub(super) fn parse(bytes: &[u8], context: Context<'_>) -> File {
    let mut parser = Parser {
        context,
        file: File { path: context.path.into(), ..File::default() },
        section: Section::None,
        seen: HashSet::new(),
        takes_aliases: context.kind != Kind::Host,
        takes_sets: context.kind != Kind::Host,
    };
    for line in lines(bytes) {
        if let Err(problem) = parser.line(&line) {
            let problem = invisible_cause(&line.text).unwrap_or(problem);
            parser.file.skipped.push(problem.at(context.path, &line));
        }
    }
    parser.file
}

/// What an editor does not show is a better explanation than whatever went wrong because of it.
fn invisible_cause(text: &str) -> Option<Problem> {
    if text.starts_with('\u{feff}') {
        Some(Problem::skips("the file starts with a byte order mark", "save it as UTF-8 without one"))
    } else if text.ends_with('\r') {
        Some(Problem::skips("the file has DOS line endings", "save it with Unix line endings"))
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
                "it is in no section",
                "put it under a header such as [OPTIONS] or [RULES]",
            )),
            Section::Options => option::parse(&line.text, self.context.kind).map(|(key, value)| {
                self.file.options.insert(key, (line.number, value));
            }),
            Section::Aliases => self.alias(line),
            Section::Set(name) => self.member(&name, line),
            Section::Rules => self.rule(line, false).map(|rule| self.file.rules.extend(rule)),
            Section::Group(name) => {
                self.rule(line, true).map(|rule| self.file.groups.entry(name).or_default().extend(rule))
            }
        };
        result.map_err(|problem| match line.text.starts_with('[') {
            true => Problem::skips(
                "it is no section header that this file can have, so the section before it goes on",
                "write [OPTIONS] or [RULES] alone on its line; groups belong in cluster.fw, and host.fw \
                 has no aliases or sets",
            ),
            false => problem,
        })
    }

    fn takes(&self, section: &Section) -> bool {
        match section {
            Section::Aliases => self.takes_aliases,
            Section::Set(_) => self.takes_sets,
            Section::Group(_) => self.context.kind == Kind::Cluster,
            _ => true,
        }
    }

    fn open(&mut self, section: Section, line: &Line) -> Result<(), Problem> {
        self.section = Section::None;
        let check = |name: &str, limit: usize| match is_name(name) && name.len() <= limit {
            true => Ok(()),
            false => Err(Problem::skips(
                format!("'{name}' is not a valid name"),
                format!("use 2 to {limit} letters, digits, - and _, starting with a letter"),
            )),
        };
        let replaced = match &section {
            Section::Set(name) => {
                check(name, 64)?;
                self.seen = HashSet::new();
                self.file
                    .sets
                    .insert(name.clone(), Set { header: line.number, members: Vec::new() })
                    .is_some()
            }
            Section::Group(name) => {
                check(name, 18)?;
                self.file.groups.insert(name.clone(), Vec::new()).is_some()
            }
            _ => false,
        };
        self.section = section;
        match replaced {
            true => Err(Problem::skips("it discards the earlier section of that name", "merge the two")),
            false => Ok(()),
        }
    }

    fn alias(&mut self, line: &Line) -> Result<(), Problem> {
        let text = line.text.split_once('#').map_or(&*line.text, |(text, _)| text.trim_end_matches(is_space));
        let (name, value) = text
            .split_once(is_space)
            .filter(|(name, value)| !name.is_empty() && !value.contains(is_space))
            .ok_or_else(|| {
                Problem::skips(
                    "it is not a name, one blank and an address",
                    "write it like 'office 192.0.2.0/24'",
                )
            })?;
        self.file.aliases.insert(name.to_ascii_lowercase(), (line.clone(), address::cidr(value)?));
        Ok(())
    }

    fn member(&mut self, set: &str, line: &Line) -> Result<(), Problem> {
        let text = line.text.split('#').next().unwrap_or_default();
        let (nomatch, text) = text.strip_prefix('!').map_or((false, text), |rest| (true, rest));
        let text = text.trim_matches(is_space);
        let (target, key) = match alias_name(text) {
            Some(name) => (Target::Alias(name), text),
            None => {
                let cidr = address::cidr(text)?;
                let whole = if cidr.address.is_ipv4() { "/32" } else { "/128" };
                (Target::Cidr(cidr), text.strip_suffix(whole).unwrap_or(text))
            }
        };
        let repeated = !self.seen.insert(key.into());
        if matches!(&target, Target::Alias(name) if self.find_alias(name).is_none()) {
            return Err(undefined("alias", text));
        }
        if repeated {
            return Err(Problem::skips(format!("{key} is in this set already"), "remove one of the two"));
        }
        if text.split_once('/').is_some_and(|(_, length)| length.bytes().all(|digit| digit == b'0')) {
            return Err(Problem::skips("a set cannot hold a /0", "write its two /1 halves"));
        }
        let member = Member { line: line.clone(), nomatch, target };
        self.file.sets.entry(set.into()).or_default().members.push(member);
        Ok(())
    }

    /// While `cluster.fw` is being read, that is the part of it above the current line.
    fn cluster(&self) -> &File {
        self.context.cluster.unwrap_or(&self.file)
    }

    fn find_alias(&self, alias: &Name) -> Option<Cidr> {
        let own = self.file.aliases.get(&alias.name).filter(|_| alias.scope != Scope::Datacenter);
        let shared = self.cluster().aliases.get(&alias.name).filter(|_| alias.scope != Scope::Guest);
        own.or(shared).map(|&(_, cidr)| cidr)
    }
}

fn undefined(what: &str, name: &str) -> Problem {
    let fix = match name.bytes().any(|byte| byte.is_ascii_uppercase()) && what == "set" {
        true => "write its name in lower case, and define it above the line that uses it",
        false => "define it above the line that uses it",
    };
    Problem::skips(format!("no {what} '{name}' is known at this point"), fix)
}
