//! Generates firewall files and a matching node from a seed. The files mostly follow the web UI's
//! format, with frequent deviations.

use std::net::IpAddr;

use agentguard_pve::firewall::{Inputs, InterfaceAddress, InterfaceRoute};

pub const NOW: u64 = 1_800_000_000;

/// Lines of `/etc/services` that every Debian release has.
const SERVICES: &str = "ssh 22/tcp\ndomain 53/tcp\ndomain 53/udp\nhttp 80/tcp www\nntp 123/udp\n\
                        https 443/tcp\nhttps 443/udp\n";

// Choices are separated by `|`.
pub const PEERS: &str = "192.168.10.40|192.168.10.200|192.168.20.30|192.168.20.130|192.168.20.30|10.0.0.9|\
                         10.8.0.2|203.0.113.7|2001:db8:20::30|2001:db8:10::40";
const NETWORKS: &str = "192.168.10.0/24|192.168.20.0/24|192.168.20.0/25|192.168.20.128/25|192.168.0.0/16|\
                        192.168.20.30|192.168.20.30/32|192.168.10.40|10.0.0.0/8|10.8.0.0/24|203.0.113.7|\
                        2001:db8:20::/64|2001:db8::/32|2001:db8:20::30|192.168.10.5|10.0.0.5";
const ODD_NETWORKS: &str = "192.168.20.1/24|10.1.2.3/8|0.0.0.0/0|::/0|2001:DB8:20:0::/64|2001:db8:20::30/128|\
                            2001:db8:20::1/64|192.168.20|10/8|192.168/16|192.168.20.256|192.168.20.0/|\
                            192.168.20.1/255.255.255.0|128.0.0.0/1|::ffff:192.168.20.30|0|host.example";
const RANGES: &str = "192.168.20.10-192.168.20.50|192.168.20.50-192.168.20.10|192.168.20.30,10.8.0.2|\
                      192.168.10.0/24,192.168.20.0/24|10.0.0.9,2001:db8:20::30|10.0.0.9,|,10.0.0.9|\
                      10.0.0.1-10.0.0.20,192.168.20.30|2001:db8:20::1-2001:db8:20::ff|10.0.0.0-203.0.113.7";
const PORTS: &str =
    "22|8006|22,8006|8000:8010|1:65535|ssh|https,8006|80,443|2222|53|20:25,8006|0:1023";
const ODD_PORTS: &str = "0|8000-8010|8010:8000|22,|65536|SSH|www|ssh:https|:22|22:22|echo-request|8|\
                         1,2,3,4,5,6,7,8,9,10,11,12,13,14,22|1:2,3:4,5:6,7:8,9:10,11:12,13:14,21:22";
const MACROS: &str = "SSH|SSH|PMG|Web|DNS|Ping|HTTPS|VNC|ssh|Trcrt|SMB|GRE|DHCPv6|PBS|Nonesuch";

/// A small deterministic random number generator.
pub struct TestRng(u64);

impl TestRng {
    pub fn new(seed: u64) -> Self {
        Self(seed.wrapping_mul(0xd134_2543_de82_ef95))
    }

    /// Returns a number below `bound`, using SplitMix64.
    pub fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let z = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        ((z ^ (z >> 31)) % bound as u64) as usize
    }

    pub fn one_in(&mut self, count: usize) -> bool {
        self.below(count) == 0
    }

    pub fn pick<'a>(&mut self, choices: &'a str) -> &'a str {
        let choices: Vec<&str> = choices.split('|').collect();
        choices[self.below(choices.len())]
    }

    pub fn address(&mut self, choices: &str) -> IpAddr {
        self.pick(choices).parse().unwrap()
    }
}

#[derive(Clone, Copy, PartialEq)]
enum RuleLocation {
    Node,
    Group,
    Guest,
}

pub struct FirewallGenerator<'a> {
    rng: &'a mut TestRng,
    /// One in this many choices uses an unusual spelling.
    deviation_odds: usize,
    /// Whether to also generate lines that can make the whole ruleset fail to load.
    allow_fatal: bool,
}

impl<'a> FirewallGenerator<'a> {
    pub fn new(rng: &'a mut TestRng, allow_fatal: bool) -> Self {
        let deviation_odds = [6, 15, 60, 100_000][rng.below(4)];
        Self {
            rng,
            deviation_odds,
            allow_fatal,
        }
    }

    /// Picks one of the `usual` spellings, or occasionally one of the `odd` ones.
    fn spell(&mut self, usual: &'static str, odd: &'static str) -> &'static str {
        let choices = if self.rng.one_in(self.deviation_odds) {
            odd
        } else {
            usual
        };
        self.rng.pick(choices)
    }

    /// Occasionally picks a value that can make the ruleset fail to load, if `allow_fatal` is set.
    fn risk(&mut self, risky: &'static str) -> Option<&'static str> {
        (self.allow_fatal && self.rng.one_in(25)).then(|| self.rng.pick(risky))
    }

    fn alias(&mut self, location: RuleLocation) -> &'static str {
        self.risk("guest/office").unwrap_or_else(|| match location {
            RuleLocation::Group => {
                self.spell("office|dc/office|dc/vpn", "Office|nonesuch|local_network")
            }
            RuleLocation::Node => self.spell(
                "office|dc/office|dc/vpn",
                "Office|guest/office|nonesuch|local_network",
            ),
            RuleLocation::Guest => self.spell(
                "office|dc/office|guest/office|dc/vpn",
                "OFFICE|guest/vpn|nonesuch",
            ),
        })
    }

    fn operand(&mut self, location: RuleLocation) -> &'static str {
        let risky =
            "192.168.020.30|10.0.0.0/08|10.0.0.0/x|10.0.0.1-10.1|+sdn/vnet0-all|+guest/admins";
        self.risk(risky)
            .unwrap_or_else(|| match (self.rng.below(10), location) {
                (0..=3, _) => self.spell(NETWORKS, ODD_NETWORKS),
                (4, _) => self.rng.pick(RANGES),
                (5 | 6, _) => self.alias(location),
                (_, RuleLocation::Group) => {
                    self.spell("+admins|+dc/admins|+dc/management", "+Admins|+x|+nonesuch")
                }
                _ => self.spell(
                    "+admins|+dc/admins|+management",
                    "+Admins|+guest/admins|+sdn/admins|+|+blacklist",
                ),
            })
    }

    fn option(&mut self, line: &mut String, names: (&'static str, &'static str), value: &str) {
        let before = self.spell(" ", " | |  |\t");
        let name = self.spell(names.0, names.1);
        let between = self.spell(" ", " | | | | |  |\t|=");
        line.extend([before, name, between, value]);
    }

    fn interface(&mut self, line: &mut String, location: RuleLocation) {
        let name = match location {
            RuleLocation::Guest => self.spell("net0|net1", "eth0|net00|net7"),
            _ => self
                .risk("enx0123456789abcdef")
                .unwrap_or_else(|| self.spell("vmbr0|vmbr1", "vmbr+|vmbr*|vmbr0.20|0|VMBR0")),
        };
        self.option(line, ("-i", "-i|--i|-iface"), name);
    }

    fn service(&mut self, line: &mut String) {
        let protocol = self.spell(
            "tcp|tcp|tcp|tcp|udp|icmp",
            "6|17|TCP|ipv6|ip|0|1|icmpv6|58|gre|sctp|06|all",
        );
        if !self.rng.one_in(self.deviation_odds * 2) {
            self.option(line, ("-p", "--proto|-proto|--p"), protocol);
        }
        if protocol.contains("icmp") && self.rng.one_in(2) {
            let icmp_type = self.spell("echo-request|echo-reply", "any|8|packet-too-big");
            self.option(line, ("-icmp-type", "--icmp-type"), icmp_type);
        } else if !protocol.contains("icmp") && protocol != "sctp" && !self.rng.one_in(5) {
            let ports = self
                .risk("022|ntp|22:22,80")
                .unwrap_or_else(|| self.spell(PORTS, ODD_PORTS));
            // ssh is a TCP service only.
            let ports = if ports == "ssh" && protocol != "tcp" && !self.allow_fatal {
                "domain"
            } else {
                ports
            };
            self.option(line, ("-dport", "--dport|--dport|-dports"), ports);
        } else if let Some(ports) = self.risk("echo-request|8|0|80,443|300") {
            self.option(line, ("-dport", "--dport"), ports);
        }
        if self.rng.one_in(40) {
            let ports = self.rng.pick("1024:65535|1:65535|0:65535|53|0");
            self.option(line, ("-sport", "--sport"), ports);
        }
    }

    fn rule(&mut self, location: RuleLocation) -> String {
        let mut line = String::from(if self.rng.one_in(12) { "|" } else { "" });
        line += self.spell("", "||| ");
        if self.rng.one_in(if location == RuleLocation::Group {
            self.deviation_odds * 4
        } else {
            7
        }) {
            line.extend([
                self.spell("GROUP", "group|Group"),
                " ",
                self.spell("staff|web", "Staff|nonesuch"),
            ]);
        } else {
            let directions = if location == RuleLocation::Node {
                "IN|IN|IN|IN|IN|OUT"
            } else {
                "IN|IN|OUT"
            };
            line.extend([
                self.spell(directions, "in|In|out|FORWARD|INPUT"),
                self.spell(" ", "  |\t"),
            ]);
            let action = self.spell(
                "ACCEPT|ACCEPT|ACCEPT|DROP|DROP|REJECT",
                "accept|Drop|DENY|ACCEPT|DROP",
            );
            let has_macro = self.rng.one_in(4);
            line += &if has_macro {
                format!("{}({action})", self.rng.pick(MACROS))
            } else {
                action.into()
            };
            let has_service = if has_macro {
                self.rng.one_in(self.deviation_odds)
            } else {
                !self.rng.one_in(4)
            };
            if has_service {
                self.service(&mut line);
            }
            for (names, odds) in [
                (("-source", "--source|-s"), 2),
                (("-dest", "--dest"), 6),
                (("-source", "-src"), self.deviation_odds * 4),
            ] {
                if self.rng.one_in(odds) {
                    let operand = self.operand(location);
                    self.option(&mut line, names, operand);
                }
            }
            if self.rng.one_in(3) {
                let level = self.spell("nolog|info", "warning|warn|error|INFO");
                self.option(&mut line, ("-log", "--log"), level);
            }
        }
        if self.rng.one_in(if location == RuleLocation::Group {
            self.deviation_odds * 2
        } else {
            6
        }) {
            self.interface(&mut line, location);
        }
        line + self.spell("|| # why", "#| #|# -p udp|  |\r| # voilà| extra")
    }

    fn rules(&mut self, header: String, most: usize, location: RuleLocation) -> Vec<String> {
        let count = self.rng.below(most + 1);
        std::iter::once(header)
            .chain((0..count).map(|_| self.rule(location)))
            .collect()
    }

    fn member(&mut self) -> &'static str {
        let odd = "10|192.168.20|192.168.20.0/|2001:DB8:20:0::/64|2001:db8:20::30/128|10.9.9.9/16|\
                   10.0.0.1-10.0.0.20|10.0.0.9 10.8.0.2|203.0.113.9/28";
        self.risk("192.168.10.5/24|192.168.20.1/24|10.0.0.0/33|10.0.0.0/08|0.0.0.0/0")
            .unwrap_or_else(|| self.spell(NETWORKS, odd))
    }

    fn set(&mut self, name: &str) -> Vec<String> {
        let name = if self.rng.one_in(self.deviation_odds) {
            name.to_uppercase()
        } else {
            name.into()
        };
        let start = self.spell("[IPSET ", "[ipset |[IPSET\t |[IPSET");
        let end = self.spell("]|] # who", "]#]| ]|] x");
        let mut lines = vec![format!("{start}{name}{end}")];
        for _ in 0..self.rng.below(5) {
            let nomatch = if self.rng.one_in(5) {
                self.spell("!", "! |!!")
            } else {
                ""
            };
            let value = match self.rng.below(12) {
                0 | 1 => self.spell("dc/office|vpn", "Office|guest/office|nonesuch"),
                2 => self.spell("10.8.0.2", "0.0.0.0/0|::/00"),
                _ => self.member(),
            };
            lines.push(format!(
                "{nomatch}{value}{}",
                self.spell("| # desk", "#desk|\r")
            ));
        }
        lines
    }

    fn aliases(&mut self, names: &[&str]) -> Vec<String> {
        let mut lines = vec![
            self.spell("[ALIASES]", "[aliases]|[aliases]|[ALIASES] # x")
                .to_owned(),
        ];
        for name in names.iter().copied().chain(self.risk("office|Vpn")) {
            let gap = self.spell(" ", "\t|  ");
            let value = self.member();
            lines.push(format!(
                "{name}{gap}{value}{}",
                self.spell("| # note", "#note|\r")
            ));
        }
        lines
    }

    /// Generates an `[OPTIONS]` section. Each option has its usual spellings, its unusual
    /// spellings, and N for a 1-in-N chance of being written.
    fn options(&mut self, options: &[(&'static str, &'static str, usize)]) -> Vec<String> {
        let mut lines = vec![
            self.spell("[OPTIONS]", "[options]|[Options]|[OPTIONS] # x")
                .to_owned(),
        ];
        for &(usual, odd, odds) in options {
            if self.rng.one_in(odds) {
                lines.push(self.spell(usual, odd).into());
            }
        }
        lines
    }

    fn assemble(&mut self, mut sections: Vec<Vec<String>>) -> String {
        if self.rng.one_in(self.deviation_odds) {
            let one = self.rng.below(sections.len());
            let other = self.rng.below(sections.len());
            sections.swap(one, other);
        }
        let newline = if self.rng.one_in(self.deviation_odds * 8) {
            "\r\n"
        } else {
            "\n"
        };
        let mut text = String::from(if self.rng.one_in(self.deviation_odds * 8) {
            "\u{feff}"
        } else {
            ""
        });
        for line in sections.concat() {
            text.extend([self.spell("", " |\t|\n|# note\n"), &line, newline]);
        }
        if self.rng.one_in(self.deviation_odds) {
            text.pop();
        }
        text
    }

    pub fn cluster_fw(&mut self) -> String {
        let odd_switch = "ENABLE:1|enable: true|enable: 1 # on|enable : 1|enable: 01|enable: 2|\
                          enable: 1799999940|enable: 1799999939|enable: 1800000500";
        let mut sections = vec![self.options(&[
            ("enable: 1|enable: 1|enable: 0", odd_switch, 1),
            (
                "policy_in: DROP|policy_in: ACCEPT|policy_in: REJECT",
                "policy_in:accept|policy_in: ALLOW",
                2,
            ),
            (
                "ebtables: 1|log_ratelimit: enable=1,rate=5/second",
                "log_level_in: info|policy_in: Accept",
                5,
            ),
        ])];
        let names = if self.rng.one_in(5) {
            &["office", "vpn", "local_network"][..]
        } else {
            &["office", "vpn"]
        };
        sections.push(self.aliases(names));
        for (name, odds) in [
            ("admins", 1),
            ("management", 2),
            ("blacklist", 6),
            ("admins", self.deviation_odds * 2),
        ] {
            if self.rng.one_in(odds) {
                sections.push(self.set(name));
            }
        }
        let header = self.spell("[RULES]", "[rules]|[Rules]|[RULES] # x").into();
        sections.push(self.rules(header, 7, RuleLocation::Node));
        for name in ["staff", "web"] {
            let header = format!(
                "{}{name}{}",
                self.spell("[group ", "[GROUP |[group  "),
                self.spell("]|] # x", " ]")
            );
            sections.push(self.rules(header, 3, RuleLocation::Group));
        }
        self.assemble(sections)
    }

    pub fn host_fw(&mut self) -> String {
        let options = self.options(&[
            ("enable: 1|enable: 1|enable: 0", "enable: no|Enable:0", 5),
            (
                "nosmurfs: 0|tcpflags: 1|ndp: 0|log_level_in: info",
                "policy_in: ACCEPT|nftables: 1",
                3,
            ),
        ]);
        let mut sections = vec![options, self.rules("[RULES]".into(), 3, RuleLocation::Node)];
        if self.rng.one_in(self.deviation_odds) {
            sections.push(self.aliases(&["lab"]));
            sections.push(self.rules("IN ACCEPT -source lab".into(), 1, RuleLocation::Node));
            sections.push(vec!["[RULES]".into(), "IN DROP -source lab".into()]);
        }
        self.assemble(sections)
    }

    pub fn guest_fw(&mut self) -> String {
        let mut sections = vec![self.options(&[
            ("enable: 1", "enable: 0|ENABLE:1|enable: yes", 1),
            ("policy_in: ACCEPT|policy_in: REJECT", "policy_in:accept", 3),
            (
                "policy_out: DROP|policy_out: REJECT",
                "policy_out: drop # x",
                2,
            ),
            (
                "dhcp: 0|dhcp: 1|ndp: 0|radv: 1|macfilter: 0",
                "ips: 1|dhcp: off",
                2,
            ),
            ("ipfilter: 1", "ipfilter:0", 150),
        ])];
        if self.rng.one_in(2) {
            sections.extend([self.aliases(&["office"]), self.set("admins")]);
        }
        if self.rng.one_in(100) {
            sections.push(self.set("ipfilter-net0"));
        }
        sections.push(self.rules("[RULES]".into(), 8, RuleLocation::Guest));
        self.assemble(sections)
    }

    /// Generates a node. Its routes are in the order in which the kernel lists them.
    pub fn node(&mut self) -> Inputs {
        let interfaces = [
            ("vmbr0", "192.168.10.5/24"),
            ("vmbr0", "2001:db8:10::5/64"),
            ("vmbr1", "10.0.0.5/24"),
        ];
        let mut routes = vec![
            "0.0.0.0/0",
            "10.0.0.0/24",
            "192.168.10.0/24",
            "2001:db8:10::/64",
            "2001:db8::/32",
            "::/0",
        ];
        if self.rng.one_in(10) {
            routes.splice(2..2, ["192.0.0.0/4", "192.168.0.0/16"]);
        }
        let hostname = if self.rng.one_in(4) {
            "192.168.1.5|10.0.0.5|2001:db8:10::5"
        } else {
            "192.168.10.5"
        };
        Inputs {
            cluster_fw: (!self.rng.one_in(50)).then(|| self.cluster_fw().into()),
            host_fw: self.rng.one_in(2).then(|| self.host_fw().into()),
            host_fw_path: "/etc/pve/nodes/pve/host.fw".into(),
            services: SERVICES.into(),
            hostname_addresses: vec![self.rng.address(hostname)],
            interfaces: interfaces
                .map(|(name, address)| InterfaceAddress {
                    name: name.into(),
                    address: address.parse().unwrap(),
                })
                .into(),
            routes: routes
                .iter()
                .map(|net| InterfaceRoute {
                    network: net.parse().unwrap(),
                    interface: "vmbr0".into(),
                })
                .collect(),
            now: NOW,
            ..Inputs::default()
        }
    }
}
