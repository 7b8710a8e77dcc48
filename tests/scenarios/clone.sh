#!/bin/bash
# Tests `clone` and `destroy`.
# shellcheck disable=SC2016 # the guest expands it
# shellcheck source=lib/all.sh
. "$(dirname "$0")/lib/all.sh"
# shellcheck source=lib/admin.sh
. "$(dirname "$0")/lib/admin.sh"
# shellcheck source=lib/service.sh
. "$(dirname "$0")/lib/service.sh"
# shellcheck source=lib/copies.sh
. "$(dirname "$0")/lib/copies.sh"

create 101 --hostname source --onboot 1
start 101
unconfined 101
gets_through 101 lan_ollama public_host
ok agentguard enable 101
ok agentguard set 101 --egress allowlist --domains www.example.org --allow 192.168.10.20:11434
in_guest 101 'mkdir -p /etc/ssh; echo old | tee /etc/ssh/ssh_host_{ed25519,rsa}_key /var/lib/dhcp/dhclient.eth0.leases /root/state
    echo 0123456789abcdef0123456789abcdef >/etc/machine-id'
new_base 101
in_guest 101 'echo later >/root/state'
ok pct set 101 --protection 1
take_stock

step "A copy has the base and policy of its source, and its own identity"
changes_nothing ok agentguard clone source --dry-run
ok agentguard clone source --json
json '.vmid == 100 and .hostname == "source-100" and .linked and any(.findings[]; .id == "copy-address")'
same "its onboot" "$(setting 100 onboot)" ''
start 100
in_guest source-100 'cat /root/state; ls /etc/ssh'
says '^old$' ssh_host_ed25519_key.pub
omits rsa
in_guest 100 '! grep -E "^old|0123456789" /etc/ssh/* /etc/machine-id /var/lib/dhcp/*'
holds "its id is its own" test "$(id_of 100)" != "$(id_of 101)"
fetches 100 http://www.example.org/
gets_through 100 lan_ollama
blocked 100 public_host lan_http
in_guest source 'grep later /root/state'

step "Static addresses"
ok agentguard clone source 110 --hostname second --ip 192.168.10.51-192.168.10.52/24
holds "it has the first free one" grep -q ip=192.168.10.52/24 <<<"$(setting 110 net0)"
changes_nothing one_line 'every address of --ip is in use' agentguard clone source --ip 192.168.10.51-192.168.10.52/24
changes_nothing one_line 'gateway in that subnet' agentguard clone source --ip 10.1.1.5/24
changes_nothing one_line 'VMID 110 is in use' agentguard clone source 110

step "create also checks the address"
authorize_admin
changes_nothing one_line 'address of this node' "${create_sandbox[@]}" --ip 192.168.10.5/24
changes_nothing ok "${create_sandbox[@]}" --ip 192.168.10.52/24 --gw 192.168.1.1 --dry-run
says 'CT 110 has the address' 'outside the subnet'

step "A NIC that has changed since the base is reported"
ok pct set 101 --net0 "$(setting 101 net0),mtu=1400"
ok agentguard clone source --dry-run
says 'different .net0. than its base' 'agentguard snapshot 101 --base'
new_base 101
ok agentguard clone source --dry-run
omits 'than its base'

step "destroy checks its preconditions before it changes anything"
create 120
changes_nothing one_line 'not guarded' agentguard destroy 120 --yes
ok pct destroy 120
changes_nothing one_line 'protected' agentguard destroy source --yes
changes_nothing one_line 'add --yes' agentguard destroy second
changes_nothing ok agentguard destroy second --dry-run
ok agentguard quarantine 100
changes_nothing one_line quarantined agentguard destroy 100 --yes
changes_nothing one_line quarantined agentguard clone 100
ok agentguard release 100

step "destroy removes the policy section and the rules"
ok agentguard destroy source-100 --yes
ok agentguard destroy second --yes
nothing_is_left

step "A template can be copied, and a container without a base cannot"
ok pct set 101 --delete protection
stop 101
ok agentguard snapshots 101 --clear --yes
one_line 'agentguard snapshot 101 --base' agentguard clone 101
ok pct template 101
ok agentguard clone source 110
says 'copy of the template CT 101'
ok agentguard run source -- sh -c 'cat /root/state; touch /opt'
says '^later$' 'added +/opt'
