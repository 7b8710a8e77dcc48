#!/bin/bash
# Measures the service's resource use over one full sweep of 100 idle containers with egress by
# name.
# shellcheck source=lib.sh
. "$(dirname "$0")/lib.sh"
# shellcheck source=worlds.sh
. "$(dirname "$0")/worlds.sh"

policy <<<$'[defaults]\nsnapshots = "off"\negress = "allowlist"\ndomains = ["@claude", "@github"]'
crowd idle 100
watch_in idle
sleep 40
pids=("${holder[idle-service]}" "$(pgrep --parent "${holder[idle-service]}")")
same "sockets in containers" "$(find "/proc/${pids[1]}/fd" -lname 'socket:*' | wc -l)" 202

# This includes both the service and the programs that it ran.
ticks() { for pid in "${pids[@]}"; do cat "/proc/$pid/stat"; done | awk '{ sum += $14 + $15 + $16 + $17 } END { print sum }'; }
before=$(ticks)
sleep 300
result 'share of a core, %' "$(calculate "($(ticks) - $before) / $(getconf CLK_TCK) / 3")" '< 0.5'
peak=$(for pid in "${pids[@]}"; do cat "/proc/$pid/status"; done | awk '/^VmHWM/ { sum += $2 } END { print sum }')
result 'peak memory of both processes, MiB' "$(calculate "$peak / 1024" 1)" '< 30'
