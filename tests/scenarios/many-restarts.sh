#!/bin/bash
# Starts and stops one container 200 times.
# slow: 150 s
# shellcheck source=lib/all.sh
. "$(dirname "$0")/lib/all.sh"
# shellcheck source=lib/faults.sh
. "$(dirname "$0")/lib/faults.sh"

policy <<<$'[defaults]\nsnapshots = "off"\negress = "allowlist"\ndomains = ["www.example.org"]\nallow = ["198.51.100.10"]'
create_flooder 101
guard 101
start 101
stop 101
nothing_left 101

footprint() { echo "descriptors $(find "/proc/$(service_pid)/fd/" -lname 'socket:*' -o -lname '*pidfd*' | wc -l), files $(find /run/agentguard | wc -l)"; }
has_footprint() { [ "$(footprint)" = "$1" ]; }
sleep 1
before=$(footprint) pid=$(service_pid) file=$(sha256sum /etc/pve/firewall/101.fw)

for round in {1..200}; do
    ok pct start 101 >/dev/null
    says 'is confined'
    omits warn
    [ $((round % 50)) != 0 ] || { await_boot 101 && fetches 101 http://www.example.org/ && flooding; }
    stop 101
done

nothing_leaked
nothing_left 101
same "the service" "$(service_pid)" "$pid"
eventually "it holds what it held before: $before" has_footprint "$before"
same "the firewall file" "$(sha256sum /etc/pve/firewall/101.fw)" "$file"
same "starts in the log" "$(agentguard log 101 --json | jq '[.events[] | select(.kind == "start")] | length')" 201
holds "root got no mail" test ! -s /var/log/node/mail
