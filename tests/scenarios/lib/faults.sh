# shellcheck shell=bash disable=SC2154 # probes.sh has the MAC addresses
# Helpers for the scenarios that inject faults. Source this file after all.sh.

# shellcheck source=service.sh
. "${BASH_SOURCE%/*}/service.sh"

counted() { [ "$(arrivals count "$1" flood)" -gt "$2" ]; }

# Waits for the internet host's count to rise, which shows that the container is currently flooding.
flooding() { eventually "the flood reaches the internet" counted internet "$(arrivals count internet flood)"; }

# create_flooder VMID: creates a stopped container that pings the LAN and the internet as soon as it
# starts. Checks that the pings reach the LAN, and then resets the LAN host's count.
create_flooder() {
    create "$1"
    start "$1"
    pct exec "$1" -- sh -c 'cat >/etc/rc.early; chmod +x /etc/rc.early' <<SCRIPT
#!/bin/sh
ip link set eth0 up
ip address add 192.168.10.$(($1 - 50))/24 dev eth0
ip route add default via 192.168.10.1
ip neighbour replace 192.168.10.20 lladdr $lanhost_mac dev eth0
ping -q -i 0.005 198.51.100.10 &
exec ping -q -i 0.005 192.168.10.20
SCRIPT
    arrivals watch lanhost flood icmp type echo-request
    arrivals watch internet flood icmp type echo-request
    restart "$1"
    flooding
    eventually "the flood reaches the LAN" counted lanhost 0
    stop "$1"
    arrivals watch lanhost flood icmp type echo-request
}

nothing_leaked() { same "packets at the LAN host" "$(arrivals count lanhost flood)" 0; }

no_rules() { [ -z "$(kernel_rules)" ]; }

no_processes() { ! pgrep --full 'agentguard [0-9]|agentguard/snapshot-helper|nft -f|internal (resolver|notes)'; }

# nothing_left VMID: asserts that no rules, processes or locks remain. No guarded container may be
# running.
nothing_left() {
    eventually "no rule is left" no_rules
    eventually "no process is left" no_processes
    nothing_locked "$1"
}

# kill_in PHASE N: kills the hook at the Nth step of that phase, until `restore
# /usr/lib/agentguard/agentguard-hook`. The hook runs each read, write and program on a new thread,
# so its Nth thread is its Nth step.
kill_in() {
    rm -f /tmp/trace
    replace /usr/lib/agentguard/agentguard-hook "[ \"\$2\" = $1 ] || exec \$(readlink -f \$0).real \"\$@\"
exec strace -o /tmp/trace -e trace=clone3 -e inject=clone3:signal=KILL:when=$2 /usr/lib/agentguard/agentguard-hook.real \"\$@\""
}

was_killed() { grep -q 'killed by SIGKILL' /tmp/trace; }

has_ended() { grep -qsE 'killed by|exited with' /tmp/trace; }
