//! Generates container configs from a seed. Some are as `pct` writes them, and most look
//! hand-edited.

use super::firewall_files::TestRng;

// Choices are separated by `|`.
const BOOLEANS: &str = "1|1|1|0|0|on|off|yes|no|true|false|YES|True|oFF";
const ODD_BOOLEANS: &str = "2|01|00|0.0|y|enabled| 1|1 |-1|1 # yes|\"1\"|";
const HEADERS: &str = "[pve:pending]|[pve:pending]|[pve:pending]|[before]|[agentguard-base]|[a_1]";
const ODD_HEADERS: &str = "[PVE:Pending]|[pending]|[PENDING]|[x]|[1st]|[a b]|[a.b]| [before]|[before] # old|\
                           [pve:other]|[special:cloudinit]|[before|[]|[Before]|[pve:pending ]";
const PLAIN: &str = "arch: amd64|cores: 2|memory: 512|hostname: agent|ostype: debian|onboot: 1|tags: a;b|\
                     hookscript: local:snippets/agentguard|nameserver: 192.168.1.1 9.9.9.9|lock: backup|\
                     parent: before|snaptime: 1700000000|dev0: /dev/dri/renderD128,gid=44|\
                     entrypoint: /bin/sh -c true|unused0: pool:101/vm-101-disk-7.raw";
const ODD_PLAIN: &str = "cores: 007|cores: many|memory:|hostname:  |nonesuch: 1|net0x: 1|a_b9: c|a-b: c|\
                         snapstate: prepare|snapstate: other|tags: x snapstate: delete|description: a%0Ab|\
                         description:  |delete: mp0|delete:  |hostname: a: b|hostname: caf\u{e9}|=|:|text";
const DELETES: &str =
    "mp0|!mp0|net0|net1,mp1|features;dev0|hookscript cores|unprivileged|nonesuch|,mp0,|!!mp0";
const NOTES: &str =
    "#notes|# two words|#|#100%25 a%3Ab|#%zz%4|#caf%C3%A9|#%E9|#unprivileged: 1|#[before]";
const RAW_KEYS: &str = "lxc.idmap|lxc.apparmor.profile|lxc.cgroup2.devices.allow|lxc.cgroup.devices.allow|\
                        lxc.mount.entry|lxc.cap.drop|lxc.net.0.type|lxc.hook.pre-start|lxc.include|\
                        lxc.environment|lxc.environment.runtime|lxc.init.cwd|lxc.signal.halt|lxc.prlimit.nofile";
const ODD_RAW_KEYS: &str = "lxc.nonesuch|lxc.aa_profile|lxc.id_map|lxc.network.type|lxc.rootfs|lxc.|lxc..|\
                            lxc.Idmap|LXC.idmap|lxc.cgroup2.hugetlb.2MB.max|lxc.limit.nofile";
const RAW_VALUES: &str =
    "u 0 100000 65536|g 0 0 1|unconfined|c 10:200 rwm|/srv srv none bind 0 0|A=b|a: b|";

/// A property's key, its frequency out of ten, its usual values and its unusual values.
type Property = (&'static str, usize, &'static str, &'static str);

const NIC: &[Property] = &[
    ("name", 10, "eth0|eth1", "eth 0|a/b"),
    ("bridge", 10, "vmbr0|vmbr1|vnet.7", "vmbr0 |vm/br|0"),
    (
        "hwaddr",
        10,
        "BC:24:11:00:01:0F|bc:24:11:aa:bb:cc",
        "01:24:11:00:01:0F|00:00:00:00:00:00|BC-24-11-00-01-0F|BC:24:11:0:1:F|BC:24:11:00:01|0",
    ),
    (
        "ip",
        8,
        "dhcp|manual|192.168.1.51/24|10.0.0.9/8|203.0.113.7/32",
        "DHCP|auto|192.168.1.51|192.168.1.051/24|192.168.1.51/024|192.168.1.51/0024|192.168.1.51/7|\
         192.168.1.51/33|192.168.1.51/255.255.255.0|192.168.1.51/+24|10.9/8|2001:db8::1/64",
    ),
    (
        "gw",
        4,
        "192.168.1.1|10.0.0.1",
        "192.168.1.01|192.168.1.1/24|router|0.0.0.0|0",
    ),
    (
        "ip6",
        3,
        "auto|dhcp|manual|2001:db8::51/64",
        "Manual|2001:db8::51|none",
    ),
    ("gw6", 1, "2001:db8::1", "fe80::1%eth0"),
    ("firewall", 5, BOOLEANS, ODD_BOOLEANS),
    ("link_down", 2, BOOLEANS, ODD_BOOLEANS),
    ("tag", 2, "1|20|4094", "0|4095|020|+20|x"),
    ("trunks", 1, "10;20", "10-20"),
    ("mtu", 1, "1400", "1|big"),
    ("rate", 1, "12.5", "fast"),
    ("type", 8, "veth", "VETH|macvlan|phys"),
];
const VOLUMES: &str = "pool:101/vm-101-disk-0.raw|local-lvm:vm-101-disk-1|tank:subvol-101-disk-0|/srv/share|/dev/sdb1|/";
const ODD_VOLUMES: &str =
    " /srv/share|srv/share|//srv|/srv/../etc|/srv/a:b|pool:/srv|:x|pool:|pool|0|/srv/a b";
const MOUNT: &[Property] = &[
    ("size", 6, "8G|512M", "8 G|big"),
    ("ro", 2, BOOLEANS, ODD_BOOLEANS),
    ("acl", 1, BOOLEANS, ODD_BOOLEANS),
    ("mountoptions", 1, "noatime;nosuid", "bind"),
];
const MOUNT_POINT: Property = ("mp", 10, "/mnt/a|/srv", "mnt|/mnt/..|/a=b");
const FEATURES: &[Property] = &[
    ("nesting", 7, BOOLEANS, ODD_BOOLEANS),
    ("keyctl", 4, BOOLEANS, ODD_BOOLEANS),
    ("fuse", 2, BOOLEANS, ODD_BOOLEANS),
    ("mknod", 2, BOOLEANS, ODD_BOOLEANS),
    ("force_rw_sys", 2, BOOLEANS, ODD_BOOLEANS),
    ("mount", 2, "nfs|nfs;cifs", "0|off|nfs cifs|a/b"),
];

struct ConfigGenerator {
    rng: TestRng,
    /// One in this many choices uses an unusual spelling.
    deviation_odds: usize,
}

pub fn config(seed: u64) -> Vec<u8> {
    let mut rng = TestRng::new(seed);
    let deviation_odds = [usize::MAX, 60, 25, 25, 8][rng.below(5)];
    ConfigGenerator {
        rng,
        deviation_odds,
    }
    .file()
}

impl ConfigGenerator {
    fn should_deviate(&mut self) -> bool {
        self.rng.one_in(self.deviation_odds)
    }

    fn either(&mut self, usual: &'static str, odd: &'static str) -> &'static str {
        let choices = if self.should_deviate() { odd } else { usual };
        self.rng.pick(choices)
    }

    fn file(&mut self) -> Vec<u8> {
        let mut lines = self.section(12, false);
        for _ in 0..self.rng.below(4) {
            let header = self.either(HEADERS, ODD_HEADERS);
            lines.extend([String::new(), header.into()]);
            lines.extend(self.section(5, header.to_lowercase().contains("pending")));
        }
        let ending = self.either("\n", "\r\n");
        let mut bytes = Vec::from(self.either("", "\u{feff}|\n"));
        for line in lines {
            bytes.extend(
                line.bytes().chain(
                    self.either(ending, " \n|\t\n|\r\n|\x0b\n|\x0c\n|\u{a0}\n|\r")
                        .bytes(),
                ),
            );
        }
        if self.should_deviate() {
            bytes.pop();
        }
        for _ in 0..8 {
            if self.should_deviate() && !bytes.is_empty() {
                let at = self.rng.below(bytes.len());
                let noise = b"\0\t\r\n ,:=#[]%0A\x85\xa0\xff";
                bytes[at] = noise[self.rng.below(noise.len())];
            }
        }
        bytes
    }

    fn section(&mut self, most: usize, pending: bool) -> Vec<String> {
        (0..=self.rng.below(most))
            .map(|_| self.line(pending))
            .collect()
    }

    fn line(&mut self, pending: bool) -> String {
        let (key, value) = match self.rng.below(if pending { 14 } else { 12 }) {
            0 => return self.rng.pick(NOTES).into(),
            1 | 2 => return self.either(PLAIN, ODD_PLAIN).into(),
            3 => {
                let key = self.either(RAW_KEYS, ODD_RAW_KEYS);
                let between = self.either(": | = ", ":|=| : |\t=\t| ");
                return format!("{key}{between}{}", self.rng.pick(RAW_VALUES));
            }
            4 | 5 => ("unprivileged", self.either(BOOLEANS, ODD_BOOLEANS).into()),
            6..=8 => (
                self.either("net0|net0|net1|net31", "net32|net01|net256|net"),
                self.list(Vec::new(), NIC),
            ),
            9 => ("rootfs", self.mount(MOUNT)),
            10 => (
                self.either("mp0|mp1|mp255", "mp256|mp00|mp"),
                self.mount(&[MOUNT, &[MOUNT_POINT]].concat()),
            ),
            11 => ("features", self.list(Vec::new(), FEATURES)),
            _ => ("delete", self.rng.pick(DELETES).into()),
        };
        let key = if self.should_deviate() && self.rng.one_in(2) {
            key.to_uppercase()
        } else {
            key.into()
        };
        format!(
            "{}{key}{}{value}",
            self.either("", " |\t|"),
            self.either(": ", ":|:\t|:   | : | = |=|:\r")
        )
    }

    fn mount(&mut self, properties: &[Property]) -> String {
        let mut volume = || {
            format!(
                "{}{}",
                self.rng.pick("||volume="),
                self.either(VOLUMES, ODD_VOLUMES)
            )
        };
        let first = volume();
        let second = volume();
        let parts = if self.should_deviate() {
            vec![first, second]
        } else {
            vec![first]
        };
        self.list(parts, properties)
    }

    fn list(&mut self, mut parts: Vec<String>, properties: &[Property]) -> String {
        for &(key, share, usual, odd) in properties {
            if self.rng.below(10) < share && !self.should_deviate() {
                parts.push(format!("{key}={}", self.either(usual, odd)));
            }
        }
        if self.should_deviate() {
            parts.push(
                self.rng
                    .pick("| |\u{a0}|word|=1|a=|a=b|Firewall=1| ro=1|host-managed=1|volume=0")
                    .into(),
            );
        }
        if self.should_deviate() && !parts.is_empty() {
            parts.push(parts[self.rng.below(parts.len())].clone());
        }
        for at in 1..parts.len() {
            parts.swap(at, self.rng.below(at + 1));
        }
        parts.join(self.either(",", ", |,,|;| ,"))
    }
}
