#!/bin/bash
# Measures pre-start and `status` on a node with many guarded containers.
# shellcheck source=lib.sh
. "$(dirname "$0")/lib.sh"
# shellcheck source=worlds.sh
. "$(dirname "$0")/worlds.sh"

policy <<<$'[defaults]\nsnapshots = "off"'
for count in 0 100 500; do
    crowd w$count $count
    watch_in w$count
done
guest_config 1600
sleep 20

once() {
    timed "$1" within "$1" /var/lib/vz/snippets/agentguard 1600 pre-start
    within "$1" /var/lib/vz/snippets/agentguard 1600 post-stop
    sleep 0.3
}
interleave 25 once w0 w100 w500
ratio 'pre-start beside 100, against alone, ms' w100 w0 '<= 1.5'
ratio 'pre-start beside 500, against alone, ms' w500 w0 '<= 2.5'

for _ in {1..9}; do timed status within w500 agentguard status; done
same "confined containers" "$(grep -c ' running  *confined ' /tmp/timed)" 500
result 'status with 500 containers, ms' "$(calculate "$(median status)" 0)" '< 1000'
