#!/bin/bash
# Checks that killing the service at any moment grants no access, and results in the same rules.
# shellcheck source=lib/all.sh
. "$(dirname "$0")/lib/all.sh"
# shellcheck source=lib/service.sh
. "$(dirname "$0")/lib/service.sh"

with_door() { printf '[defaults]\nsnapshots = "off"\negress = "allowlist"\ndomains = ["www.example.org"]\nallow = ["10.0.0.20:%s"]\n' "$1"; }
with_door 1 | policy
create 101
create 102 --net0 name=eth0,bridge=vmbr0,ip=dhcp
start 101
unconfined 101
gets_through 101 public_host
guard 101
guard 102
restart 101
start 102
fetches 102 http://www.example.org/
rules=$(rule_lines)

step "Two guests flood the LAN and a denied address, while the policy changes and the service is killed"
arrivals watch lanhost flood icmp type echo-request
arrivals watch internet flood ip daddr 203.0.113.10
arrivals watch internet admitted ip daddr 198.51.100.10 icmp type echo-request
floods=()
for target in 192.168.10.20 203.0.113.10 198.51.100.10; do
    for vmid in 101 102; do
        in-netns-of $vmid ping -q -i 0.01 $target >/dev/null &
        floods+=($!)
    done
done
RANDOM=9
is_back() { [[ $(service_pid) != @(0|"$1") ]]; }
for round in {2..26}; do
    with_door "$round" >$policy_file
    pid=$(service_pid)
    sleep "0.$((RANDOM % 10))$((RANDOM % 10))"
    kill -KILL "$pid"
    eventually "systemd has started it again" is_back "$pid"
done
with_door 1 >$policy_file
eventually "the rules are what they were" rules_are "$rules"
kill "${floods[@]}"
holds "the floods ran" test "$(arrivals count internet admitted)" -gt 100
same "packets at the LAN host" "$(arrivals count lanhost flood)" 0
same "packets at the other address" "$(arrivals count internet flood)" 0
for vmid in 101 102; do
    await_confined $vmid
    fetches $vmid http://www.example.org/
    nothing_locked $vmid
done

step "The service's resolver process is killed"
pid=$(resolver_pid)
kill -KILL "$pid"
fetches 101 http://www.example.org/
holds "there is a new one" test "$(resolver_pid)" != "$pid"
