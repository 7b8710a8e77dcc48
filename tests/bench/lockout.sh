#!/bin/bash
# Measures how the duration of the lockout check grows with the size of cluster.fw.
# shellcheck source=lib.sh
. "$(dirname "$0")/lib.sh"

# A typical file has 5 aliases, a set of 10 entries, a group of 5 rules, and 20 rules. No rule
# matches early.
cluster_fw() {
    local n
    echo $'[OPTIONS]\nenable: 0\n[ALIASES]'
    for ((n = 0; n < 5 * $1; n++)); do echo "host$n 10.1.$((n / 250)).$((n % 250))"; done
    for ((n = 0; n < $1; n++)); do
        echo "[IPSET set$n]"
        seq -f "10.2.$n.%g" 10
        echo "[group group$n]"
        seq -f "IN ACCEPT -source +set$n -p tcp -dport %g" 20 24
    done
    echo '[RULES]'
    for ((n = 0; n < 19 * $1; n++)); do echo "IN DROP -source host$((n % (5 * $1))) -p tcp -dport 22,$((1000 + n))"; done
    for ((n = 0; n < $1; n++)); do echo "GROUP group$n"; done
}
mkdir -p /etc/pve/firewall
for size in 0 1 10 100; do cluster_fw $size >/tmp/cluster.$size; done

once() {
    cat "/tmp/cluster.$1" >/etc/pve/firewall/cluster.fw
    timed "x$1" agentguard datacenter check --from 192.168.10.20
    holds "no line is skipped" not grep -qi skip /tmp/timed
}
interleave 41 once 0 1 10 100
ratio 'datacenter check, 10 times the usual file, ms' x10 x1 '<= 10'
ratio '100 times, against 10 times' x100 x10 '<= 10'
for size in 10 100; do calculate "$(median x$size) - $(median x0)" | sample net$size; done
ratio 'the same, each less the time for an empty file (10 is linear)' net100 net10
