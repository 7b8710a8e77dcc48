#!/bin/bash
# Upgrades release 0.1.0 while guarded and quarantined containers are running.
# needs: release-0.1.0
# slow: 35 s
# shellcheck source=lib/all.sh
. "$(dirname "$0")/lib/all.sh"
# shellcheck source=lib/admin.sh
. "$(dirname "$0")/lib/admin.sh"
# shellcheck source=lib/faults.sh
. "$(dirname "$0")/lib/faults.sh"
# shellcheck source=lib/connections.sh
. "$(dirname "$0")/lib/connections.sh"
# shellcheck source=lib/upgrade.sh
. "$(dirname "$0")/lib/upgrade.sh"

create_flooder 101
install_old 0.1.0
policy <<<$'[container.102]\negress = "allowlist"\ndomains = ["www.example.org"]'
create 102 --net0 name=eth0,bridge=vmbr0,ip=dhcp
create 103
start 103
gets_through 103 ten_net public_host
ok agentguard enable 101 102 103
for vmid in 101 102; do start $vmid; done
ok agentguard allow 101 10.0.0.20
ok agentguard quarantine 103
fetches 102 http://www.example.org/
is_denied 102 www.example.com
log_shows 102 'lookup +www.example.com'
connect allowed 101 socat - TCP:10.0.0.20:7
connect by_name 102 socat - TCP:198.51.100.10:7
connect login admin ssh root@192.168.10.51 sh
record_state 101 102 103

step "The upgrade loses nothing"
apt_get install /root/agentguard.deb
for vmid in 101 102 103; do eventually "CT $vmid has an id" quietly id_of $vmid; done
for vmid in 101 102; do await_confined $vmid; done
ok agentguard status --json
json '.containers | map(.kernel) == ["confined", "confined", "cut-off"]'
for name in allowed by_name login; do carries $name; done
fetches 102 http://www.example.org/
blocked 102 public_host
blocked 103 public_host
holds "CT 103 is still frozen" is_frozen 103
thaw 103
eventually "CT 103 is frozen again after a thaw" is_frozen 103
state_is_intact 101 102 103
ok agentguard log 102
says 'lookup +www.example.com' 'took snapshot'
ok agentguard release 103
gets_through 103 public_host
flooding
nothing_leaked

step "A command binds a section to its container"
ok agentguard allow 102 api.example.org
holds "the section has its id" grep -q "$(id_of 102)" $policy_file
ok agentguard quarantine 103
for vmid in 101 102 103; do stop $vmid; done
ok pct clone 102 104 --full 1

step "After a downgrade, no container starts with more access than intended"
install_old 0.1.0
refused 102 'policy key .id.'
refused 104 'copy of CT 102'
start 103
blocked 103 public_host
start 101
gets_through 101 ten_net
flooding
nothing_leaked

step "If the old release drops an id from a mark, this release recovers it"
id=$(id_of 102)
ok agentguard quarantine 102
holds "the mark has no id" not id_of 102
apt_get install /root/agentguard.deb
ok agentguard release 102
same "its id" "$(id_of 102)" "$id"
start 102
fetches 102 http://api.example.org/
blocked 102 public_host
