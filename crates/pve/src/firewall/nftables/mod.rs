//! Parses firewall files as proxmox-firewall does: a single invalid line stops all ruleset updates.

mod option;
mod rule;
mod syntax;

use std::collections::HashSet;

use super::context::Context;
use super::file::{
    FirewallFile, FirewallFileKind, FirewallSection, IpSet, IpSetMember, MemberValue, Problem,
    SourceLine,
};
use syntax::{alias_name, header, is_comment_or_empty, name, network, repeated, word};

fn misplaced(what: &str) -> Problem {
    Problem::fatal(
        format!("this file cannot define {what}"),
        "move it to cluster.fw",
    )
}

pub(super) fn parse(bytes: &[u8], context: Context<'_>) -> FirewallFile {
    let mut file = FirewallFile {
        path: context.path.into(),
        ..FirewallFile::default()
    };
    let mut section = FirewallSection::None;
    let mut keys = HashSet::new();
    for (raw, number) in bytes.split(|&byte| byte == b'\n').zip(1..) {
        let line = SourceLine {
            number,
            text: String::from_utf8_lossy(raw).trim().into(),
        };
        let result =
            if str::from_utf8(raw).is_err() {
                Err(Problem::fatal(
                    "the line is not valid UTF-8",
                    "save the file as UTF-8",
                ))
            } else if is_comment_or_empty(&line.text) {
                Ok(())
            } else if line.text.starts_with('[') {
                open(&mut file, &line, context.kind).map(|opened| section = opened)
            } else {
                match &section {
                    FirewallSection::None => Err(Problem::fatal(
                        "the line is outside any section",
                        "start the file with a header such as [OPTIONS], and no byte order mark",
                    )),
                    FirewallSection::Options => {
                        option::parse(&mut file, &mut keys, &line, context.kind)
                    }
                    FirewallSection::Aliases => alias(&mut file, &line, context.kind),
                    FirewallSection::Set(name) => member(&line).map(|member| {
                        if let Some(set) = file.sets.get_mut(name) {
                            set.members.push(member);
                        }
                    }),
                    FirewallSection::Rules => rule::parse(&line, context, &mut file.skipped)
                        .map(|rule| file.rules.push(rule)),
                    FirewallSection::Group(name) => rule::parse(&line, context, &mut file.skipped)
                        .map(|rule| {
                            if let Some(group) = file.groups.get_mut(name) {
                                group.push(rule);
                            }
                        }),
                }
            };
        if let Err(problem) = result {
            file.skipped.push(problem.at(context.path, &line));
        }
    }
    file
}

fn open(
    file: &mut FirewallFile,
    line: &SourceLine,
    kind: FirewallFileKind,
) -> Result<FirewallSection, Problem> {
    // Limit the length, because the name is looked up for each line of its section. nft rejects
    // longer names too.
    let fits = |section: &FirewallSection| !matches!(section, FirewallSection::Set(name) | FirewallSection::Group(name) if name.len() > 255);
    let section = header(&line.text).filter(fits).ok_or_else(|| {
        let fix =
            "write [OPTIONS], [ALIASES] or [RULES] alone on its line, [IPSET name] or [group name]";
        Problem::fatal("the line is not a valid section header", fix)
    })?;
    match &section {
        FirewallSection::Set(_) if kind == FirewallFileKind::Host => {
            return Err(misplaced("a set"));
        }
        FirewallSection::Group(_) if kind != FirewallFileKind::Cluster => {
            return Err(misplaced("a group"));
        }
        FirewallSection::Set(name) if file.sets.contains_key(name) => return Err(repeated(name)),
        FirewallSection::Group(name) if file.groups.contains_key(name) => {
            return Err(repeated(name));
        }
        FirewallSection::Set(name) => {
            file.sets.insert(
                name.clone(),
                IpSet {
                    header: line.number,
                    members: Vec::new(),
                },
            );
        }
        FirewallSection::Group(name) => {
            file.groups.insert(name.clone(), Vec::new());
        }
        _ => {}
    }
    Ok(section)
}

fn alias(
    file: &mut FirewallFile,
    line: &SourceLine,
    kind: FirewallFileKind,
) -> Result<(), Problem> {
    if kind == FirewallFileKind::Host {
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
        Problem::fatal(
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

fn member(line: &SourceLine) -> Result<IpSetMember, Problem> {
    let (nomatch, text) = line
        .text
        .strip_prefix('!')
        .map_or((false, &*line.text), |rest| (true, rest));
    let value = word(text.trim_start()).filter(|(_, rest)| is_comment_or_empty(rest));
    let target = value.and_then(|(value, _)| {
        network(value)
            .map(|network| MemberValue::Cidr(network.into()))
            .or_else(|| alias_name(value).map(MemberValue::Alias))
    });
    let target = target.ok_or_else(|| {
        Problem::fatal(
            "the line is not a valid IP set entry",
            "write one address, network or alias on each line",
        )
    })?;
    Ok(IpSetMember {
        line: line.clone(),
        nomatch,
        target,
    })
}
