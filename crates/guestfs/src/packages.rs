//! Finds the installed packages in a tree by reading the package managers' databases, which the
//! guest can forge.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::path::{Path, PathBuf};

use agentguard_plan::model::text::sanitize;
use agentguard_sys::dir::{Dir, read_up_to};

use crate::changes::PackageChange;

const MAX_DATABASE: u64 = 32 << 20;
const MAX_PACKAGES: usize = 20_000;
const MAX_PATHS: usize = 300_000;
const NPM: [&str; 2] = ["/usr/lib/node_modules", "/usr/local/lib/node_modules"];

/// Versions, by manager and name.
type Installed = BTreeMap<(&'static str, String), String>;

/// Reads a file as text. Returns an empty string if it is unreadable, so that the change is listed
/// as an ordinary file change.
fn text(root: &Dir, path: impl AsRef<Path>, limit: u64) -> String {
    let bytes = root
        .file_beneath(path)
        .and_then(|file| read_up_to(file, limit));
    String::from_utf8_lossy(&bytes.unwrap_or_default()).into_owned()
}

fn paths_in(root: &Dir, directory: impl AsRef<Path>) -> Vec<PathBuf> {
    let names = root
        .dir_beneath(&directory)
        .and_then(|dir| dir.names(1000))
        .unwrap_or_default();
    names
        .into_iter()
        .map(|name| directory.as_ref().join(name))
        .collect()
}

fn name_of(path: &Path) -> String {
    path.file_name()
        .unwrap_or_default()
        .to_string_lossy()
        .into_owned()
}

fn field<'a>(stanza: &'a str, key: &str) -> Option<&'a str> {
    stanza.lines().find_map(|line| line.strip_prefix(key))
}

fn installed(root: &Dir) -> Installed {
    let mut all = Installed::new();
    let databases = [
        ("dpkg", "/var/lib/dpkg/status", "Package: ", "Version: "),
        ("apk", "/lib/apk/db/installed", "P:", "V:"),
    ];
    for (manager, path, name, version) in databases {
        for stanza in text(root, path, MAX_DATABASE)
            .split("\n\n")
            .take(MAX_PACKAGES)
        {
            let is_gone = field(stanza, "Status: ").is_some_and(|status| {
                status.ends_with("config-files") || status.ends_with("not-installed")
            });
            if !is_gone
                && let Some((name, version)) = field(stanza, name).zip(field(stanza, version))
            {
                all.insert((manager, name.into()), version.into());
            }
        }
    }
    let unscoped = |path: PathBuf| {
        if name_of(&path).starts_with('@') {
            paths_in(root, path)
        } else {
            vec![path]
        }
    };
    for package in NPM
        .into_iter()
        .flat_map(|prefix| paths_in(root, prefix))
        .flat_map(unscoped)
        .take(1000)
    {
        let manifest = serde_json::from_str::<serde_json::Value>(&text(
            root,
            package.join("package.json"),
            1 << 20,
        ));
        let manifest = manifest.unwrap_or_default();
        if let Some((name, version)) = manifest["name"].as_str().zip(manifest["version"].as_str()) {
            all.insert(("npm", name.into()), version.into());
        }
    }
    let pythons = paths_in(root, "/usr/local/lib")
        .into_iter()
        .filter(|path| name_of(path).starts_with("python"));
    let sites = pythons
        .take(20)
        .flat_map(|python| ["dist-packages", "site-packages"].map(|site| python.join(site)));
    for entry in sites.flat_map(|site| paths_in(root, site)) {
        if let Some((name, version)) = name_of(&entry)
            .strip_suffix(".dist-info")
            .and_then(|it| it.split_once('-'))
        {
            all.insert(("pip", name.into()), version.into());
        }
    }
    all
}

/// Returns the packages that were installed, removed or changed between the two trees.
pub fn changed(roots: [&Dir; 2]) -> Vec<PackageChange> {
    let [old, new] = roots.map(installed);
    let keys: BTreeSet<_> = old
        .keys()
        .chain(new.keys())
        .filter(|key| old.get(key) != new.get(key))
        .collect();
    let change = |key: &(&'static str, String)| {
        let [from, to] = [&old, &new].map(|side| side.get(key).map(|version| sanitize(version)));
        PackageChange {
            manager: key.0.into(),
            name: sanitize(&key.1),
            from,
            to,
        }
    };
    keys.into_iter().map(change).collect()
}

/// Returns the directories in which the npm packages among `packages` may be installed.
pub fn npm_directories(packages: &[PackageChange]) -> Vec<PathBuf> {
    let names = packages.iter().filter(|package| {
        package.manager == "npm"
            && !package.name.is_empty()
            && !package.name.starts_with(['/', '.'])
    });
    names
        .flat_map(|package| NPM.map(|prefix| Path::new(prefix).join(&package.name)))
        .collect()
}

/// Returns the paths that dpkg lists for these packages.
pub fn files(roots: [&Dir; 2], packages: &[PackageChange]) -> HashSet<String> {
    let names: HashSet<_> = packages
        .iter()
        .filter(|it| it.manager == "dpkg")
        .map(|it| it.name.as_str())
        .collect();
    let mut paths = HashSet::new();
    if names.is_empty() {
        return paths;
    }
    for root in roots {
        let Ok(info) = root.dir_beneath("/var/lib/dpkg/info") else {
            continue;
        };
        for file in info.names(10 * MAX_PACKAGES).unwrap_or_default() {
            // NAME.list, or NAME:ARCHITECTURE.list.
            let package = file
                .to_str()
                .and_then(|file| file.strip_suffix(".list")?.split(':').next());
            if package.is_some_and(|package| names.contains(package)) {
                let list = text(&info, &file, MAX_DATABASE);
                let short = list.lines().filter(|path| path.len() < 256);
                paths.extend(short.take(MAX_PATHS - paths.len()).map(String::from));
            }
        }
    }
    paths
}
