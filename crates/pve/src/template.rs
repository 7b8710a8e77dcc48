//! Parses the names of Proxmox's container templates.

/// Returns the release and revision numbers in a name such as
/// `local:vztmpl/debian-12-standard_12.7-1_amd64.tar.zst`.
fn debian_version(name: &str, architecture: &str) -> Option<Vec<u32>> {
    let (_, rest) = name
        .rsplit('/')
        .next()?
        .strip_prefix("debian-")?
        .split_once("-standard_")?;
    let (version, _) = rest.split_once(&format!("_{architecture}.tar."))?;
    version
        .split(['.', '-'])
        .map(|number| number.parse().ok())
        .collect()
}

/// Returns the newest Debian template that `pve_container` supports. If two have the same version,
/// the later one in `names` wins.
pub fn newest_debian<'a>(
    names: impl IntoIterator<Item = &'a String>,
    architecture: &str,
    pve_container: Option<[u32; 3]>,
) -> Option<&'a String> {
    // These versions of pve-container list Debian 13 templates, but cannot use them.
    let is_old = matches!(pve_container, Some([5, ..=2, _] | [5, 3, 0] | [6, 0, ..=9]));
    let debians = names
        .into_iter()
        .filter_map(|name| Some((debian_version(name, architecture)?, name)));
    let accepted = debians.filter(|(version, _)| !is_old || version.first() < Some(&13));
    accepted.max_by(|a, b| a.0.cmp(&b.0)).map(|(_, name)| name)
}

#[cfg(test)]
mod tests {
    #[test]
    fn versions_compare_as_numbers() {
        let names = [
            "debian-12-standard_12.12-1_amd64.tar.zst",
            "debian-12-standard_12.7-1_amd64.tar.zst",
            "local:vztmpl/debian-12-standard_12.12-1_amd64.tar.zst",
            "debian-13-standard_13.1-2_arm64.tar.zst",
            "debian-13-turnkey-core_19.0-1_amd64.tar.gz",
            "ubuntu-24.04-standard_24.04-2_amd64.tar.zst",
        ]
        .map(String::from);
        assert_eq!(super::newest_debian(&names, "amd64", None), Some(&names[2]));
    }

    #[test]
    fn debian_13_needs_a_pve_container_that_accepts_it() {
        let names = [
            "debian-12-standard_12.12-1_amd64.tar.zst",
            "debian-13-standard_13.1-2_amd64.tar.zst",
        ]
        .map(String::from);
        for (version, index) in [
            ([5, 2, 7], 0),
            ([5, 3, 1], 1),
            ([6, 0, 9], 0),
            ([6, 0, 10], 1),
        ] {
            assert_eq!(
                super::newest_debian(&names, "amd64", Some(version)),
                Some(&names[index])
            );
        }
    }
}
