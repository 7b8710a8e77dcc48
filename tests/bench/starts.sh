#!/bin/bash
# Measures the time that agentguard adds to `pct start`.
# shellcheck source=lib.sh
. "$(dirname "$0")/lib.sh"

hook=/var/lib/vz/snippets/agentguard
policy <<<$'[defaults]\nkeep = 1\n[container.102]\nsnapshots = "off"'
declare -A vmids=([bare]=101 [guarded]=102 [snapshot]=103)
for vmid in "${vmids[@]}"; do create "$vmid"; done
guard 102
guard 103
# Warm up until each start of CT 103 has an older snapshot to prune.
for vmid in 101 102 103 103 103; do
    start $vmid
    stop $vmid
done

once() {
    if [ "$1" = pct-snapshot ]; then
        timed "$1" pct snapshot 101 timed
        ok pct delsnapshot 101 timed
        return
    fi
    timed "$1" pct start "${vmids[$1]}"
    [ "$1" != snapshot ] || holds "it took one and pruned one" grep -q 'took snapshot.*deleted' /tmp/timed
    await_boot "${vmids[$1]}"
    lxc-stop --kill --name "${vmids[$1]}"
    eventually "it is down" is_down "${vmids[$1]}"
    sleep 0.3
}
interleave 15 once bare guarded snapshot pct-snapshot
# The difference between these two variants is small, so they need more rounds.
interleave 20 once bare guarded

ratio 'pct start, guarded against bare, ms' guarded bare '<= 1.03'
calculate "$(median bare) + $(median pct-snapshot)" | sample both
ratio 'with a snapshot and a prune, against bare + pct snapshot' snapshot both '<= 1'

# As in a real start, each pre-start follows a post-stop.
for _ in {1..25}; do
    timed pre-start $hook 102 pre-start
    $hook 102 post-stop >/dev/null
    sleep 0.1
done
result 'pre-start without a snapshot, ms' "$(calculate "$(median pre-start)" 1)" '< 30'
/usr/bin/time --format %M --output /tmp/peak $hook 102 pre-start
result 'its peak memory, nft included, MiB' "$(calculate "$(cat /tmp/peak) / 1024" 1)" '< 20'
