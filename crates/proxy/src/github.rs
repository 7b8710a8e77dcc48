//! Adaptations that let `gh` work within a secret's paths. This module does no I/O.

use hyper::header::{HeaderMap, HeaderValue, LINK};

pub const API_HOST: &str = "api.github.com";

/// Returns advice for a refused request, if there is another way to do the same.
pub fn advice(host: &str, path: &str) -> Option<&'static str> {
    (host == API_HOST && path == "/graphql").then_some(
        "GraphQL can write to any branch, so use `gh api`; to open a pull request: \
         gh api repos/OWNER/NAME/pulls -f head=BRANCH -f base=main -f title=TITLE",
    )
}

/// Rewrites the pagination links in the response to a request for `path`. GitHub names the
/// repository in them by its number, which a secret's paths cannot match.
pub fn rewrite_links(host: &str, path: &str, headers: &mut HeaderMap) {
    // GitHub Enterprise Server has the same API under a prefix.
    let prefix = if host == API_HOST { "" } else { "/api/v3" };
    let Some(rest) = path.strip_prefix(&format!("{prefix}/repos/")) else {
        return;
    };
    let [owner, name, ..] = rest.split('/').collect::<Vec<_>>()[..] else {
        return;
    };
    let rewrite = |links: &str| {
        let mut parts = links.split('<');
        let mut rewritten = parts.next().unwrap_or_default().to_owned();
        for link in parts {
            let numbered = link
                .split_once(&format!("{prefix}/repositories/"))
                .filter(|(origin, _)| origin.matches('/').count() == 2);
            rewritten += &match numbered {
                Some((origin, rest)) => {
                    let rest = rest.trim_start_matches(|c: char| c.is_ascii_digit());
                    format!("<{origin}{prefix}/repos/{owner}/{name}{rest}")
                }
                None => format!("<{link}"),
            };
        }
        HeaderValue::try_from(rewritten).ok()
    };
    for (_, value) in headers.iter_mut().filter(|(header, _)| *header == LINK) {
        if let Some(rewritten) = value.to_str().ok().and_then(rewrite) {
            *value = rewritten;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rewritten(host: &str, path: &str, links: &str) -> HeaderValue {
        let mut headers = HeaderMap::from_iter([(LINK, links.parse().unwrap())]);
        rewrite_links(host, path, &mut headers);
        headers[LINK].clone()
    }

    #[test]
    fn pagination_links_name_the_requested_repository() {
        for (host, prefix) in [(API_HOST, ""), ("git.example.org", "/api/v3")] {
            let links = |repository| {
                let url = format!("https://{host}{prefix}/{repository}/issues");
                format!("<{url}?page=2>; rel=\"next\", <{url}?page=9>; rel=\"last\"")
            };
            let path = format!("{prefix}/repos/me/app/issues");
            assert_eq!(
                rewritten(host, &path, &links("repositories/42")),
                links("repos/me/app")
            );
            let other = links("repos/me/app/contents/repositories/42");
            assert_eq!(rewritten(host, &path, &other), other);
            let numbered = links("repositories/42");
            assert_eq!(rewritten(host, "/user", &numbered), numbered);
        }
    }
}
