//! Parses firewall files as proxmox-firewall does: a single invalid line stops all ruleset updates.

mod option;
mod rule;
mod syntax;

use std::collections::HashSet;

use super::context::Context;
use super::file::{File, Kind, Line, Member, Problem, Section, Set, Target};
use syntax::{alias_name, header, is_comment_or_empty, name, network, repeated, word};

fn misplaced(what: &str) -> Problem {
    Problem::stops(
        format!("this file cannot define {what}"),
        "move it to cluster.fw",
    )
}

pub(super) fn parse(bytes: &[u8], context: Context<'_>) -> File {
    let mut file = File {
        path: context.path.into(),
        ..File::default()
    };
    let mut section = Section::None;
    let mut keys = HashSet::new();
    for (raw, number) in bytes.split(|&byte| byte == b'\n').zip(1..) {
        let line = Line {
            number,
            text: String::from_utf8_lossy(raw).trim().into(),
        };
        let result = if str::from_utf8(raw).is_err() {
            Err(Problem::stops(
                "the line is not valid UTF-8",
                "save the file as UTF-8",
            ))
        } else if is_comment_or_empty(&line.text) {
            Ok(())
        } else if line.text.starts_with('[') {
            open(&mut file, &line, context.kind).map(|opened| section = opened)
        } else {
            match &section {
                Section::None => Err(Problem::stops(
                    "the line is outside any section",
                    "start the file with a header such as [OPTIONS], and no byte order mark",
                )),
                Section::Options => option::parse(&mut file, &mut keys, &line, context.kind),
                Section::Aliases => alias(&mut file, &line, context.kind),
                Section::Set(name) => member(&line).map(|member| {
                    if let Some(set) = file.sets.get_mut(name) {
                        set.members.push(member);
                    }
                }),
                Section::Rules => {
                    rule::parse(&line, context, &mut file.skipped).map(|rule| file.rules.push(rule))
                }
                Section::Group(name) => {
                    rule::parse(&line, context, &mut file.skipped).map(|rule| {
                        if let Some(group) = file.groups.get_mut(name) {
                            group.push(rule);
                        }
                    })
                }
            }
        };
        if let Err(problem) = result {
            file.skipped.push(problem.at(context.path, &line));
        }
    }
    file
}

fn open(file: &mut File, line: &Line, kind: Kind) -> Result<Section, Problem> {
    // Limit the length, because the name is looked up for each line of its section. nft rejects
    // longer names too.
    let fits = |section: &Section| !matches!(section, Section::Set(name) | Section::Group(name) if name.len() > 255);
    let section = header(&line.text).filter(fits).ok_or_else(|| {
        let fix =
            "write [OPTIONS], [ALIASES] or [RULES] alone on its line, [IPSET name] or [group name]";
        Problem::stops("the line is not a valid section header", fix)
    })?;
    match &section {
        Section::Set(_) if kind == Kind::Host => return Err(misplaced("a set")),
        Section::Group(_) if kind != Kind::Cluster => return Err(misplaced("a group")),
        Section::Set(name) if file.sets.contains_key(name) => return Err(repeated(name)),
        Section::Group(name) if file.groups.contains_key(name) => return Err(repeated(name)),
        Section::Set(name) => {
            file.sets.insert(
                name.clone(),
                Set {
                    header: line.number,
                    members: Vec::new(),
                },
            );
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
        if !is_comment_or_empty(rest) {
            return None;
        }
        Some((name, network(value)?))
    });
    let (name, value) = parsed.ok_or_else(|| {
        Problem::stops(
            "the line is not a valid alias",
            "write it like 'office 192.0.2.0/24'",
        )
    })?;
    match file
        .aliases
        .insert(name.to_ascii_lowercase(), (line.clone(), value.into()))
    {
        Some(_) => Err(repeated(name)),
        None => Ok(()),
    }
}

fn member(line: &Line) -> Result<Member, Problem> {
    let (nomatch, text) = line
        .text
        .strip_prefix('!')
        .map_or((false, &*line.text), |rest| (true, rest));
    let value = word(text.trim_start()).filter(|(_, rest)| is_comment_or_empty(rest));
    let target = value.and_then(|(value, _)| {
        network(value)
            .map(|network| Target::Cidr(network.into()))
            .or_else(|| alias_name(value).map(Target::Alias))
    });
    let target = target.ok_or_else(|| {
        Problem::stops(
            "the line is not a valid IP set entry",
            "write one address, network or alias on each line",
        )
    })?;
    Ok(Member {
        line: line.clone(),
        nomatch,
        target,
    })
}
