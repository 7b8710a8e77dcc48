#!/bin/bash
# Starts and stops thirty containers concurrently.
# shellcheck source=lib/all.sh
. "$(dirname "$0")/lib/all.sh"
# shellcheck source=lib/faults.sh
. "$(dirname "$0")/lib/faults.sh"

policy <<<$'[defaults]\nsnapshots = "off"\n[container.102]\negress = "learn"\n[container.103]\nsnapshots = "required"'
create_flooder 101
vmids=({101..130})
# They share CT 101's script, which adds its address; each also has its own.
for vmid in "${vmids[@]:1}"; do
    ok pct clone 101 "$vmid"
    ok pct set "$vmid" --net0 "$(on_lan "$vmid")" --hookscript local:snippets/agentguard
done
guard 101

# all_at_once COMMAND
all_at_once() {
    local vmid
    local -A tasks=()
    for vmid in "${vmids[@]}"; do
        pct "$1" "$vmid" </dev/null >"/tmp/task.$vmid" 2>&1 &
        tasks[$vmid]=$!
    done
    for vmid in "${vmids[@]}"; do
        if wait "${tasks[$vmid]}"; then pass; else fail "pct $1 $vmid: $(cat "/tmp/task.$vmid")"; fi
    done
}

all_confined() { agentguard status --json | quietly jq --exit-status '[.containers[] | select(.kernel == "confined")] | length == 30'; }

all_at_once start
same "task logs that say so" "$(grep -l 'is confined' /tmp/task.* | wc -l)" 30
holds "the kernel confines all of them" all_confined
flooding
holds "nothing was taken for a repair" not in_syslog 'have been restored'
nothing_leaked

step "A flush with thirty running containers"
delete_rules
eventually "the kernel confines all of them" all_confined
arrivals watch lanhost flood icmp type echo-request
flooding

all_at_once stop
nothing_leaked
for vmid in "${vmids[@]}"; do nothing_left "$vmid"; done
