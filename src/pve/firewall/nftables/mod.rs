//! Files as proxmox-firewall reads them: one line that it cannot take stops all of its updates.

mod option;
mod release;
mod rule;

use std::collections::HashSet;
use std::net::IpAddr;

use ipnetwork::IpNetwork;

use super::file::{Context, File, Kind, Line, Member, Name, Problem, Scope, Set, Target};
use super::iptables::Section;
use super::names::is_name_char;

pub(super) use release::Release;

/// A leading name, and what follows it directly.
fn name(text: &str) -> Option<(&str, &str)> {
    let end = text.find(|c| !is_name_char(c)).unwrap_or(text.len());
    text.starts_with(|c: char| c.is_ascii_alphabetic()).then(|| text.split_at(end))
}

/// A leading word, and what follows the blanks after it.
fn word(text: &str) -> Option<(&str, &str)> {
    let (word, rest) = text.split_once(|c: char| c.is_ascii_whitespace()).unwrap_or((text, ""));
    (!word.is_empty()).then(|| (word, rest.trim_start()))
}

fn is_comment_or_empty(text: &str) -> bool {
    text.is_empty() || text.starts_with('#')
}

fn network(text: &str) -> Option<IpNetwork> {
    match text.split_once('/') {
        Some((address, prefix)) => IpNetwork::new(address.parse().ok()?, prefix.parse().ok()?).ok(),
        None => text.parse::<IpAddr>().ok().map(Into::into),
    }
}

/// After a scope, anything passes for a name.
fn reference(text: &str) -> Option<Name> {
    let reference = Name::split(text);
    let valid = match reference.scope {
        Scope::Unscoped => matches!(name(text), Some((_, ""))),
        _ => !reference.name.is_empty(),
    };
    valid.then_some(reference)
}

fn alias_name(text: &str) -> Option<Name> {
    let Name { scope, name } = reference(text)?;
    (scope != Scope::Sdn).then(|| Name { scope, name: name.to_ascii_lowercase() })
}

fn header(text: &str) -> Option<Section> {
    let named = |keyword: &str| {
        let rest = text.strip_prefix(keyword)?.strip_prefix(|c: char| c.is_ascii_whitespace())?;
        let (name, rest) = name(rest.trim_start())?;
        is_comment_or_empty(rest.strip_prefix(']')?.trim_start()).then(|| name.to_owned())
    };
    match text.to_ascii_lowercase().as_str() {
        "[options]" => Some(Section::Options),
        "[aliases]" => Some(Section::Aliases),
        "[rules]" => Some(Section::Rules),
        _ => named("[IPSET").map(Section::Set).or_else(|| named("[group").map(Section::Group)),
    }
}

fn repeated(name: &str) -> Problem {
    Problem::stops(format!("'{name}' is defined twice"), "keep one of the two")
}

fn misplaced(what: &str) -> Problem {
    Problem::stops(format!("this file cannot define {what}"), "move it to cluster.fw")
}

pub(super) fn parse(bytes: &[u8], context: Context<'_>) -> File {
    let mut file = File { path: context.path.into(), ..File::default() };
    let mut section = Section::None;
    let mut keys = HashSet::new();
    for (raw, number) in bytes.split(|&byte| byte == b'\n').zip(1..) {
        let line = Line { number, text: String::from_utf8_lossy(raw).trim().into() };
        let result = if str::from_utf8(raw).is_err() {
            Err(Problem::stops("it is not UTF-8", "save the file as UTF-8"))
        } else if is_comment_or_empty(&line.text) {
            Ok(())
        } else if line.text.starts_with('[') {
            open(&mut file, &line, context.kind).map(|opened| section = opened)
        } else {
            match &section {
                Section::None => Err(Problem::stops(
                    "it is in no section",
                    "start the file with a header such as [OPTIONS], and no byte order mark",
                )),
                Section::Options => option::parse(&mut file, &mut keys, &line, context.kind),
                Section::Aliases => alias(&mut file, &line, context.kind),
                Section::Set(name) => member(&line)
                    .map(|member| file.sets.get_mut(name).map_or((), |set| set.members.push(member))),
                Section::Rules => {
                    rule::parse(&line, context, &mut file.skipped).map(|rule| file.rules.push(rule))
                }
                Section::Group(name) => rule::parse(&line, context, &mut file.skipped)
                    .map(|rule| file.groups.get_mut(name).map_or((), |group| group.push(rule))),
            }
        };
        if let Err(problem) = result {
            file.skipped.push(problem.at(context.path, &line));
        }
    }
    file
}

fn open(file: &mut File, line: &Line, kind: Kind) -> Result<Section, Problem> {
    // A name is looked up for each line of its section, and nft takes no longer ones.
    let fits =
        |section: &Section| !matches!(section, Section::Set(name) | Section::Group(name) if name.len() > 255);
    let section = header(&line.text).filter(fits).ok_or_else(|| {
        let fix = "write [OPTIONS], [ALIASES] or [RULES] alone on its line, [IPSET name] or [group name]";
        Problem::stops("it is not a section header", fix)
    })?;
    match &section {
        Section::Set(_) if kind == Kind::Host => return Err(misplaced("a set")),
        Section::Group(_) if kind != Kind::Cluster => return Err(misplaced("a group")),
        Section::Set(name) if file.sets.contains_key(name) => return Err(repeated(name)),
        Section::Group(name) if file.groups.contains_key(name) => return Err(repeated(name)),
        Section::Set(name) => {
            file.sets.insert(name.clone(), Set { header: line.number, members: Vec::new() });
        }
        Section::Group(name) => {
            file.groups.insert(name.clone(), Vec::new());
        }
        _ => {}
    }
    Ok(section)
}

fn alias(file: &mut File, line: &Line, kind: Kind) -> Result<(), Problem> {
    if kind == Kind::Host {
        return Err(misplaced("an alias"));
    }
    let parsed = name(&line.text).and_then(|(name, rest)| {
        let (value, rest) = word(rest.trim_start())?;
        Some((name, network(value).filter(|_| is_comment_or_empty(rest))?))
    });
    let (name, value) =
        parsed.ok_or_else(|| Problem::stops("it is not an alias", "write it like 'office 192.0.2.0/24'"))?;
    match file.aliases.insert(name.to_ascii_lowercase(), (line.clone(), value.into())) {
        Some(_) => Err(repeated(name)),
        None => Ok(()),
    }
}

fn member(line: &Line) -> Result<Member, Problem> {
    let (nomatch, text) = line.text.strip_prefix('!').map_or((false, &*line.text), |rest| (true, rest));
    let value = word(text.trim_start()).filter(|(_, rest)| is_comment_or_empty(rest));
    let target = value.and_then(|(value, _)| {
        network(value)
            .map(|network| Target::Cidr(network.into()))
            .or_else(|| alias_name(value).map(Target::Alias))
    });
    let target = target.ok_or_else(|| {
        Problem::stops("it is not an entry of a set", "write one address, network or alias on each line")
    })?;
    Ok(Member { line: line.clone(), nomatch, target })
}
