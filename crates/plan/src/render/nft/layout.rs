//! Selects the netfilter hooks that hold the filter, according to what the kernel supports.

/// Where the chains and sets of a container are attached. Their rules are the same in every layout.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layout {
    /// The filter runs in the bridge hooks, which all containers share.
    ///
    /// Before Linux 6.7, the netdev egress hook miscalculates the offset of the transport header.
    /// Most of those kernels also lack tcx, which the interlock needs.
    Bridge,
    /// The filter runs in the netdev hooks of each veth.
    ///
    /// The bridge hooks remain, and drop the frames that those hooks have not seen. A hot-plugged
    /// veth has no chains yet, and a guest can make a frame skip the ingress hook by sending it
    /// through an `ifb` device.
    Netdev,
}

impl Layout {
    /// Returns the layout for a kernel release such as `6.8.12-9-pve`, or `None` if it has no
    /// version number.
    pub fn for_release(release: &str) -> Option<Self> {
        let mut numbers = release
            .split(|c: char| !c.is_ascii_digit())
            .map(str::parse::<u32>);
        let version = (numbers.next()?.ok()?, numbers.next()?.ok()?);
        Some(if version >= (6, 7) {
            Self::Netdev
        } else {
            Self::Bridge
        })
    }

    /// Returns the nftables family of the table that holds the containers' chains and sets.
    pub fn family(self) -> &'static str {
        match self {
            Self::Bridge => "bridge",
            Self::Netdev => "netdev",
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_proxmox_kernel_gets_the_best_layout_that_it_supports() {
        for (release, layout) in [
            ("6.2.16-3-pve", Some(Layout::Bridge)),
            ("6.5.13-6-pve", Some(Layout::Bridge)),
            ("6.8.12-9-pve", Some(Layout::Netdev)),
            ("6.14.8-2-pve\n", Some(Layout::Netdev)),
            ("6.17.2-1-pve", Some(Layout::Netdev)),
            ("7.0-rc1", Some(Layout::Netdev)),
            ("", None),
            ("pve", None),
        ] {
            assert_eq!(Layout::for_release(release), layout, "{release}");
        }
    }
}
