#!/bin/bash
# Checks whether many consecutive runs leak resources or slow down.
# shellcheck source=lib.sh
. "$(dirname "$0")/lib.sh"
# shellcheck source=../scenarios/lib/copies.sh
. "$(dirname "$0")/../scenarios/lib/copies.sh"

sandbox 101
ok agentguard run 101 -- true
take_stock
leases=$(wc -l </var/lib/node/leases)
for number in {1..200}; do
    series=middle
    [ "$number" -gt 15 ] || series=first
    [ "$number" -le 185 ] || series=last
    timed $series agentguard run 101 -- echo hello
done
nothing_is_left
same "the router's leases" "$(wc -l </var/lib/node/leases)" "$leases"
ratio 'the last 15 of 200 runs, against the first 15, ms' last first '<= 1.1'
result 'records in the history' "$(agentguard runs list --json | jq '.runs | length')" '<= 100'
result 'their size, MiB' "$(du --summarize --block-size=1M /var/lib/agentguard/runs | cut -f1)"
