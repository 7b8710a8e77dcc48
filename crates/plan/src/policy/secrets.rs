//! Builds a secret's routes from the options of `secret set`. Built-in secret names have predefined
//! routes.

mod builtin;
pub mod clash;
mod forge;
pub mod migration;
mod value;

use std::net::Ipv4Addr;

use agentguard_proxy_protocol::{GitAccess, RequestRule};

use crate::model::secret::{Secret, SecretHost, SecretName, SecretRoute};
use builtin::{MODEL_APIS, ModelApi, github_rules};
pub use value::value;

const MAX_ENTRIES: usize = 64;
const MAX_TEXT: usize = 200;

/// The options of `secret set`. Errors never quote an option, since it may be a key that was pasted
/// in the wrong place.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SecretOptions {
    pub hosts: Vec<String>,
    pub address: Option<Ipv4Addr>,
    pub header: Option<String>,
    pub basic_user: Option<String>,
    pub variables: Vec<String>,
    pub paths: Vec<String>,
    pub methods: Vec<String>,
    pub repositories: Vec<String>,
    pub branches: Vec<String>,
}

fn to_strings(all: &[&str]) -> Vec<String> {
    all.iter().map(|text| (*text).into()).collect()
}

fn is_word(text: &str, others: &[u8]) -> bool {
    !text.is_empty()
        && text
            .bytes()
            .all(|b| b.is_ascii_alphanumeric() || others.contains(&b))
}

fn host(text: &str, address: Option<Ipv4Addr>) -> Result<SecretHost, String> {
    if text.starts_with("http://") {
        return Err("a secret is sent only over HTTPS".into());
    }
    let text = text
        .trim()
        .trim_start_matches("https://")
        .trim_end_matches('/');
    let (name, port) = text.split_once(':').unwrap_or((text, "443"));
    if name.parse::<Ipv4Addr>().is_ok() {
        return Err(format!(
            "--host takes the name in the server's certificate; give {name} with --address"
        ));
    }
    let port = port.parse().ok().filter(|port| ![0, 53, 80].contains(port));
    match (name.parse(), port) {
        (Ok(name), Some(port)) => Ok(SecretHost { name, port, address }),
        _ => {
            Err("write --host as NAME or NAME:PORT, such as api.example.org, with a port that speaks HTTPS; \
                  paths go in --path"
                .into())
        }
    }
}

/// Parses `--header` into a name and a template. The error does not quote the input, which may
/// contain the secret instead of `{}`.
fn header(text: &str) -> Result<(String, String), String> {
    let parts = text
        .split_once(':')
        .map(|(name, template)| (name.trim().to_lowercase(), template.trim().to_owned()));
    let is_valid = |(name, template): &(String, String)| {
        let is_reserved = [
            "host",
            "connection",
            "upgrade",
            "content-length",
            "transfer-encoding",
        ]
        .contains(&&**name);
        let is_printable = template.bytes().all(|b| b == b' ' || b.is_ascii_graphic());
        is_word(name, b"-_") && !is_reserved && is_printable && template.matches("{}").count() == 1
    };
    parts
        .filter(is_valid)
        .ok_or("write --header as 'Authorization: Bearer {}', with {} where the value goes".into())
}

/// Parses `--repo`. A first segment counts as a host only if it is one of `hosts`, because the name
/// of a GitLab group may contain dots too.
fn repository(text: &str, hosts: &[SecretHost]) -> Result<String, String> {
    let path = text
        .split_once("://")
        .and_then(|(_, rest)| rest.split_once('/'))
        .map_or(text, |(_, path)| path);
    let path = path.trim().trim_matches('/');
    let path = path.strip_suffix(".git").unwrap_or(path);
    let is_host = |segment: &str| {
        let name = segment
            .split(':')
            .next()
            .unwrap_or(segment)
            .to_ascii_lowercase();
        hosts
            .iter()
            .any(|host| [&name, name.trim_start_matches("www.")].contains(&host.name.as_str()))
    };
    let path = match path.split_once('/') {
        Some((first, rest)) if is_host(first) && rest.contains('/') && !text.contains("://") => {
            rest
        }
        _ => path,
    };
    if !path.contains('/')
        || !path
            .split('/')
            .all(|part| is_word(part, b"-_.*") && part != "..")
    {
        return Err("write --repo as OWNER/NAME, or OWNER/* for all of that owner's".into());
    }
    Ok(path.into())
}

impl SecretOptions {
    fn git(&self, hosts: &[String]) -> Result<GitAccess, String> {
        let hosts = hosts
            .iter()
            .map(|text| host(text, None))
            .collect::<Result<Vec<_>, _>>()?;
        let mut repositories = self
            .repositories
            .iter()
            .map(|text| repository(text, &hosts))
            .collect::<Result<Vec<_>, _>>()?;
        let is_limited = !repositories.is_empty() || !self.branches.is_empty();
        if repositories.is_empty() {
            repositories.push("*".into());
        }
        let branches: Vec<_> = self
            .branches
            .iter()
            .map(|branch| branch.trim().trim_start_matches("refs/heads/").to_owned())
            .collect();
        if !branches.iter().all(|branch| is_word(branch, b"-_./*+")) {
            return Err(
                "write --branches as names or patterns in quotes, such as 'agent/*'".into(),
            );
        }
        Ok(GitAccess {
            repositories,
            branches: is_limited.then_some(branches),
        })
    }

    fn is_for_git(&self) -> bool {
        !self.repositories.is_empty() || !self.branches.is_empty()
    }

    fn methods(&self) -> Result<Vec<String>, String> {
        let methods: Vec<_> = self
            .methods
            .iter()
            .map(|method| method.trim().to_uppercase())
            .collect();
        if !methods.iter().all(|method| is_word(method, b"")) {
            return Err("write --method as GET, POST or the like".into());
        }
        Ok(methods)
    }

    fn rules(&self, default: &[&str]) -> Result<Vec<RequestRule>, String> {
        let methods = self.methods()?;
        let paths = if self.paths.is_empty() {
            to_strings(default)
        } else {
            self.paths.clone()
        };
        if !paths.iter().all(|path| {
            path.starts_with('/') && path.bytes().all(|b| b.is_ascii_graphic() && b != b'?')
        }) {
            return Err(
                "write --path in quotes, from its first / and without a query, as in '/api/v1/*'"
                    .into(),
            );
        }
        Ok(paths
            .into_iter()
            .map(|path| RequestRule {
                methods: methods.clone(),
                path,
            })
            .collect())
    }

    /// Returns the rules that `--path` adds to a git secret. Fails if they would bypass its limits.
    fn extra_git_rules(&self, git: &GitAccess) -> Result<Vec<RequestRule>, String> {
        if self.paths.is_empty() && !self.methods.is_empty() {
            return Err(
                "for a git secret, --method applies only to the paths of --path; \
                        for read-only access, give --repo without --branches"
                    .into(),
            );
        }
        let rules = self.rules(&[])?;
        match rules
            .iter()
            .position(|rule| !forge::is_within_limits(git, rule))
        {
            None => Ok(rules),
            Some(index) => Err(format!(
                "--path number {} would bypass --repo and --branches; name a path inside one of the \
                 repositories, such as '/repos/OWNER/NAME/issues*', and add --method GET unless it is for \
                 issues, comments, reviews, labels, milestones or statuses",
                index + 1
            )),
        }
    }

    fn model_api(&self, api: &ModelApi) -> Result<SecretRoute, String> {
        let rules = if self.paths.is_empty() {
            api.rules(&self.methods()?)
        } else {
            self.rules(&[])?
        };
        if rules.is_empty() {
            return Err(
                "the built-in paths use only GET and POST; name the paths for other methods with --path"
                    .into(),
            );
        }
        self.route(api.host, api.header, rules)
    }

    fn route(
        &self,
        name: &str,
        header_line: &str,
        rules: Vec<RequestRule>,
    ) -> Result<SecretRoute, String> {
        let (header, template) = header(header_line)?;
        Ok(SecretRoute {
            host: host(name, self.address)?,
            header,
            template,
            basic_user: None,
            rules,
            git: None,
        })
    }

    fn github(&self) -> Result<Vec<SecretRoute>, String> {
        let mut git = self.git(&to_strings(&["github.com"]))?;
        if git
            .repositories
            .iter()
            .any(|name| name.matches('/').count() > 1)
        {
            return Err("a repository on GitHub has two parts; write --repo as OWNER/NAME".into());
        }
        git.repositories
            .iter_mut()
            .for_each(|name| name.make_ascii_lowercase());
        let rules = [self.extra_git_rules(&git)?, github_rules(&git)].concat();
        let web = self.route("github.com", "Authorization: Basic {}", Vec::new())?;
        Ok(vec![
            SecretRoute {
                basic_user: Some("x-access-token".into()),
                git: Some(git),
                ..web
            },
            self.route("api.github.com", "Authorization: Bearer {}", rules)?,
        ])
    }

    fn custom(&self) -> Result<Vec<SecretRoute>, String> {
        let header_line = match (&self.header, &self.basic_user) {
            (Some(line), None) => line.as_str(),
            (None, Some(user)) if is_word(user, b"-_.@") => "Authorization: Basic {}",
            _ => {
                return Err(
                    "specify how the secret is sent: either --header 'Authorization: Bearer {}', or --basic USER".into(),
                );
            }
        };
        let git = self
            .is_for_git()
            .then(|| self.git(&self.hosts))
            .transpose()?;
        let rules = match &git {
            Some(git) => self.extra_git_rules(git)?,
            None => self.rules(&["/*"])?,
        };
        let route = |name: &String| {
            let route = self.route(name, header_line, rules.clone())?;
            Ok(SecretRoute {
                basic_user: self.basic_user.clone(),
                git: git.clone(),
                ..route
            })
        };
        self.hosts.iter().map(route).collect()
    }

    fn check_sizes(&self) -> Result<(), String> {
        let lists = [
            &self.hosts,
            &self.variables,
            &self.paths,
            &self.methods,
            &self.repositories,
            &self.branches,
        ];
        let mut all = lists
            .into_iter()
            .flatten()
            .chain(&self.header)
            .chain(&self.basic_user);
        if all.clone().count() > MAX_ENTRIES || all.any(|text| text.len() > MAX_TEXT) {
            return Err(format!(
                "a secret takes at most {MAX_ENTRIES} options, of {MAX_TEXT} characters each"
            ));
        }
        Ok(())
    }

    /// Validates the options and builds the secret's definition.
    pub fn secret(&self, name: &SecretName) -> Result<Secret, String> {
        self.check_sizes()?;
        let name = name.to_string();
        let known = MODEL_APIS.iter().find(|known| known.name == name);
        let (routes, default_variables) = match known {
            _ if !self.hosts.is_empty() => (self.custom()?, &[][..]),
            _ if self.header.is_some() || self.basic_user.is_some() || self.address.is_some() => {
                return Err("--header, --basic and --address need --host".into());
            }
            None if name == "github" => (self.github()?, &["GH_TOKEN", "GITHUB_TOKEN"][..]),
            Some(_) if self.is_for_git() => {
                return Err("--repo and --branches are for `github`, or need --host".into());
            }
            Some(known) => (vec![self.model_api(known)?], known.variables),
            None => {
                return Err("only anthropic, openai, gemini and github have built-in hosts; \
                            any other needs all of its options each time: --host NAME --header 'Authorization: Bearer {}' --env NAME"
                    .into());
            }
        };
        let variables = if self.variables.is_empty() {
            to_strings(default_variables)
        } else {
            self.variables.clone()
        };
        if !variables
            .iter()
            .all(|name| is_word(name, b"_") && !name.starts_with(|c: char| c.is_ascii_digit()))
        {
            return Err(
                "--env takes only the name of a variable; the value comes from standard input"
                    .into(),
            );
        }
        Ok(Secret {
            routes,
            variables,
            ca: None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_repository_is_accepted_as_a_path_or_url() {
        let hosts = [host("github.com", None).unwrap()];
        for text in ["my.group/app", "my.group/sub.group/app.js"] {
            assert_eq!(repository(text, &hosts).unwrap(), text);
            assert_eq!(
                repository(&format!("github.com/{text}"), &hosts).unwrap(),
                text
            );
        }
        for text in [
            "me/app",
            "www.GitHub.com:443/me/app",
            "github.com/me/app",
            "https://github.com/me/app.git/",
        ] {
            assert_eq!(repository(text, &hosts).unwrap(), "me/app");
        }
        let page = SecretOptions {
            repositories: to_strings(&["https://github.com/me/app/tree/main"]),
            ..SecretOptions::default()
        };
        assert!(page.github().unwrap_err().contains("OWNER/NAME"));
    }

    #[test]
    fn a_repository_without_branches_is_read_only() {
        let github = |repositories: &[&str], branches: &[&str]| {
            let description = SecretOptions {
                repositories: to_strings(repositories),
                branches: to_strings(branches),
                ..SecretOptions::default()
            };
            description
                .secret(&"github".parse().unwrap())
                .unwrap()
                .routes
        };
        let routes = github(&["https://github.com/Me/App.git"], &[]);
        assert_eq!(
            routes[0].git,
            Some(GitAccess {
                repositories: to_strings(&["me/app"]),
                branches: Some(Vec::new())
            })
        );
        assert!(routes[1].rules.iter().all(|rule| rule.methods == ["GET"]));
        assert_eq!(github(&[], &[])[0].git.as_ref().unwrap().branches, None);
    }

    #[test]
    fn an_unenforceable_limit_is_refused() {
        let problem = |name: &str, description: SecretOptions| {
            description.secret(&name.parse().unwrap()).unwrap_err()
        };
        let method = |method| SecretOptions {
            methods: to_strings(&[method]),
            ..SecretOptions::default()
        };
        assert!(problem("github", method("GET")).contains("only to the paths of --path"));
        assert!(problem("openai", method("DELETE")).contains("only GET and POST"));
        let graphql = SecretOptions {
            paths: to_strings(&["/graphql"]),
            ..SecretOptions::default()
        };
        assert!(graphql.secret(&"github".parse().unwrap()).is_ok());
        let limited = SecretOptions {
            branches: to_strings(&["agent/*"]),
            ..graphql
        };
        assert!(problem("github", limited.clone()).contains("would bypass"));
        let forge = SecretOptions {
            hosts: to_strings(&["git.example.org"]),
            basic_user: Some("agent".into()),
            ..limited
        };
        assert!(problem("forge", forge).contains("would bypass"));
    }

    #[test]
    fn no_error_quotes_what_may_be_a_key() {
        let setters: [fn(&mut SecretOptions, String); 8] = [
            |options, text| options.hosts = vec![text],
            |options, text| options.header = Some(text),
            |options, text| options.basic_user = Some(text),
            |options, text| options.variables = vec![text],
            |options, text| options.paths = vec![text],
            |options, text| options.methods = vec![text],
            |options, text| options.repositories = vec![text],
            |options, text| options.branches = vec![text],
        ];
        let custom = SecretOptions {
            hosts: to_strings(&["api.example.org"]),
            header: Some("A: {}".into()),
            ..SecretOptions::default()
        };
        let limited = SecretOptions {
            repositories: to_strings(&["me/app"]),
            ..SecretOptions::default()
        };
        for (name, base) in [
            ("own", custom),
            ("github", limited),
            ("openai", SecretOptions::default()),
        ] {
            for set in setters {
                let problems: Vec<_> = [
                    "K3Y=",
                    "a:K3Y",
                    "a/K3Y/b",
                    "/K3Y",
                    "https://me:K3Y@a.example",
                    "A: K3Y",
                ]
                .into_iter()
                .filter_map(|text| {
                    let mut description = base.clone();
                    set(&mut description, text.into());
                    description.secret(&name.parse().unwrap()).err()
                })
                .collect();
                assert!(!problems.is_empty());
                assert!(
                    !problems.concat().to_uppercase().contains("K3Y"),
                    "{problems:?}"
                );
            }
        }
    }
}
