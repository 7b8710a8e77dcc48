# shellcheck shell=bash disable=SC2154 # probes.sh has the MAC addresses
# For the scenarios that break things. Source it after all.sh.

# shellcheck source=service.sh
. "${BASH_SOURCE%/*}/service.sh"

counted() { [ "$(arrivals count "$1" flood)" -gt "$2" ]; }

# The internet's count shows that the flood runs in this life of the container.
flooding() { eventually "the flood reaches the internet" counted internet "$(arrivals count internet flood)"; }

# create_flooder VMID: a stopped container that pings the LAN and the internet from its first instruction.
# It is seen to reach the LAN, and then the count there starts from 0.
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

# nothing_left VMID: once no guarded container runs.
nothing_left() {
    eventually "no rule is left" no_rules
    eventually "no process is left" no_processes
    nothing_locked "$1"
}

# kill_in PHASE N, until `restore /usr/lib/agentguard/agentguard-hook`. The hook does each read, write and program on a thread
# of its own, so its Nth thread is its Nth step.
kill_in() {
    rm -f /tmp/trace
    replace /usr/lib/agentguard/agentguard-hook "[ \"\$2\" = $1 ] || exec \$(readlink -f \$0).real \"\$@\"
exec strace -o /tmp/trace -e trace=clone3 -e inject=clone3:signal=KILL:when=$2 /usr/lib/agentguard/agentguard-hook.real \"\$@\""
}

was_killed() { grep -q 'killed by SIGKILL' /tmp/trace; }

has_ended() { grep -qsE 'killed by|exited with' /tmp/trace; }
