//! Imports run only down the layers, and never in a circle.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

const LAYERS: [&[&str]; 7] = [
    &["cli", "hook", "watch"],
    &["commands"],
    &["guard"],
    &["node"],
    &["judge"],
    &["render", "policy", "model", "pve"],
    &["sys"],
];

/// For each module, the modules that it imports from.
type Imports = BTreeMap<String, BTreeSet<String>>;

/// Each module's code, without its comments and tests.
fn read_modules(folder: &Path, name: &str, modules: &mut BTreeMap<String, String>) {
    for entry in fs::read_dir(folder).unwrap() {
        let path = entry.unwrap().path();
        let stem = path.file_stem().unwrap().to_str().unwrap();
        let module = if stem == "mod" {
            name.into()
        } else {
            format!("{name}::{stem}")
        };
        if ["tests", "lib", "main"].contains(&stem) {
            continue;
        } else if path.is_dir() {
            read_modules(&path, &module, modules);
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            let text = fs::read_to_string(&path).unwrap();
            let code = text.split("#[cfg(test)]").next().unwrap();
            modules.insert(
                module,
                code.lines()
                    .filter(|line| !line.trim().starts_with("//"))
                    .collect(),
            );
        }
    }
}

/// The path that `text` starts with, or all of them if it ends in braces.
fn paths_at(text: &str) -> Vec<String> {
    let end = text
        .find(|c: char| !c.is_alphanumeric() && !"_:".contains(c))
        .unwrap_or(text.len());
    let (head, rest) = text.split_at(end);
    match rest.strip_prefix('{') {
        Some(list) if head.ends_with("::") => {
            let (list, _) = list.split_once('}').unwrap();
            assert!(
                !list.contains('{'),
                "write nested imports on lines of their own: {head}"
            );
            let names = list
                .split(',')
                .filter_map(|name| name.split_whitespace().next());
            names.map(|name| format!("{head}{name}")).collect()
        }
        _ => vec![head.into()],
    }
}

fn parent(path: &str) -> &str {
    path.rsplit_once("::").map_or("", |(parent, _)| parent)
}

fn absolute(path: &str, module: &str) -> String {
    match path.split_once("::") {
        Some(("crate", _)) => path.into(),
        Some(("super", rest)) => absolute(rest, parent(module)),
        Some(("self", rest)) => absolute(rest, module),
        _ => format!("{module}::{path}"),
    }
}

fn imports() -> Imports {
    let mut modules = BTreeMap::new();
    read_modules(
        &Path::new(env!("CARGO_MANIFEST_DIR")).join("src"),
        "crate",
        &mut modules,
    );
    let mut imports = Imports::new();
    for (module, code) in &modules {
        let own = imports.entry(module.clone()).or_default();
        let starts = code
            .match_indices([' ', '(', '<', '&', '['])
            .map(|(at, _)| &code[at + 1..]);
        for path in starts.flat_map(paths_at).filter(|path| path.contains("::")) {
            let path = absolute(&path, module);
            let mut prefixes =
                std::iter::successors(Some(path.as_str()), |path| Some(parent(path))).take(9);
            let target = prefixes.find(|prefix| modules.contains_key(*prefix));
            own.extend(target.filter(|target| target != module).map(String::from));
        }
    }
    assert!(
        imports["crate::guard::apply"].contains("crate::node::filter::load"),
        "imports are not being found"
    );
    imports
}

/// What is left when everything that imports nothing, or that nothing imports, has been taken away.
fn circles(mut imports: Imports) -> Imports {
    loop {
        let before = imports.clone();
        imports
            .values_mut()
            .for_each(|targets| targets.retain(|target| before.contains_key(target)));
        imports.retain(|name, targets| {
            !targets.is_empty() && before.values().any(|all| all.contains(name))
        });
        if imports == before {
            return imports;
        }
    }
}

#[test]
fn imports_run_only_down_the_layers() {
    let layer = |module: &str| {
        let top = module.split("::").nth(1).unwrap();
        LAYERS
            .iter()
            .position(|layer| layer.contains(&top))
            .unwrap_or_else(|| panic!("{top} is in no layer"))
    };
    for (module, targets) in imports() {
        for target in targets {
            assert!(
                layer(&module) <= layer(&target),
                "{module} imports {target}"
            );
        }
    }
}

#[test]
fn no_files_import_each_other_in_a_circle() {
    assert_eq!(circles(imports()), Imports::new());
}

#[test]
fn no_folders_import_each_other_in_a_circle() {
    for depth in [2, 3] {
        let folder = |module: &String| {
            module
                .split("::")
                .take(depth)
                .collect::<Vec<_>>()
                .join("::")
        };
        let mut folders = Imports::new();
        for (module, targets) in imports() {
            let others = targets
                .iter()
                .map(folder)
                .filter(|target| *target != folder(&module));
            folders.entry(folder(&module)).or_default().extend(others);
        }
        assert_eq!(circles(folders), Imports::new());
    }
}

#[test]
fn only_apply_loads_rules() {
    let mut imports = imports();
    imports.retain(|_, targets| targets.contains("crate::node::filter::load"));
    assert_eq!(
        imports.into_keys().collect::<Vec<_>>(),
        ["crate::guard::apply"]
    );
}
