#!/bin/bash
# Measures how long `verify` takes, and how long an edit of the policy file takes to apply.
# shellcheck source=lib.sh
. "$(dirname "$0")/lib.sh"

defaults=$'[defaults]\nsnapshots = "off"'
policy <<<"$defaults"
create 101
guard 101
start 101

slowest() { calculate "$(sort --general-numeric-sort "/tmp/series.$1" | tail -n 1)" 0; }

for _ in {1..9}; do timed verify agentguard verify 101 "${verify_targets[@]}"; done
result 'verify, the slowest of 9, ms' "$(slowest verify)" '< 3000'

has_door() { nft list chain netdev agentguard c101_0_sent | grep -c "dport $1 "; }
edit() {
    echo "$defaults"$'\n'"allow = [\"192.168.10.20:$1\"]" >"$policy_file"
    eventually "the kernel has the door" has_door "$1"
}
for port in {9001..9015}; do
    # Edit at a random point in the service's polling interval.
    sleep "0.$((RANDOM % 10))"
    timed edit edit "$port"
done
result 'an edit of the policy file is in the kernel, the slowest of 15, ms' "$(slowest edit)" '< 3000'
