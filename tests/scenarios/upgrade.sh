#!/bin/bash
# Upgrades, removes, purges and reinstalls the package while containers are running.
# shellcheck source=lib/all.sh
. "$(dirname "$0")/lib/all.sh"
# shellcheck source=lib/faults.sh
. "$(dirname "$0")/lib/faults.sh"
# shellcheck source=lib/connections.sh
. "$(dirname "$0")/lib/connections.sh"

dpkg-deb --raw-extract /root/agentguard.deb /tmp/next
sed -i '/^Version:/s/$/+next/' /tmp/next/DEBIAN/control
dpkg-deb -Znone --build /tmp/next /tmp/next.deb

policy <<<$'[container.103]\negress = "allowlist"\ndomains = ["www.example.org"]'
create_flooder 101
create 102
create 103
for vmid in 101 103; do guard $vmid; done
for vmid in 101 102 103; do start $vmid; done
reaches 102 internet 203.0.113.10:80
fetches 103 http://www.example.org/
connect unguarded 102 socat - TCP:192.168.10.20:7
connect guarded 101 socat - TCP:198.51.100.10:7
connect by_name 103 socat - TCP:198.51.100.10:7
rules=$(rule_lines)

all_is_well() {
    holds "the rules are the same" rules_are "$rules"
    flooding
    nothing_leaked
    cannot_reach 103 internet 203.0.113.10:80
    for name in unguarded guarded by_name; do carries $name; done
}

step "An upgrade restarts the service"
pid=$(service_pid)
# Simulate an old release that wrote different rules.
sed -i 's/"text":[0-9]*/"text":1/' /run/agentguard/101.json
apt_get install /tmp/next.deb
eventually "it loads its own rules" not grep -q '"text":1,' /run/agentguard/101.json
holds "it is a new process" test "$(service_pid)" != "$pid" -a "$(service_pid)" != 0
all_is_well
fetches 103 http://www.example.org/

for action in remove purge; do
    step "apt-get $action"
    apt_get $action agentguard
    eventually "no process is left" not pgrep --full 'agentguard (watch|internal)'
    all_is_well
done

step "A new installation takes over"
apt_get install /root/agentguard.deb
all_is_well
fetches 103 http://www.example.org/
holds "root got no mail" test ! -s /var/log/node/mail
for vmid in 101 103; do stop $vmid; done
nothing_left 101
