# shellcheck shell=bash
# Maintains several independent rulesets ("worlds") on one node, so that they can be measured
# alternately.
#
# Each world has its own network namespace, /run/agentguard and BPF pins. Its guests are not LXC
# containers. Each is an idle process in a user and a network namespace, behind a veth that the real
# start-host hook has confined.

declare -A holder=()

within() { nsenter --target "${holder[$1]}" --net --mount "${@:2}"; }

# hold NAME COMMAND-PREFIX...: starts an idle process in the namespaces that the command creates.
hold() {
    "${@:2}" sleep infinity &
    holder[$1]=$!
    until [ "$(cat "/proc/$!/comm")" = sleep ]; do sleep 0.001; done
}

on_network_of() { nsenter --target "${holder[$1]}" --net "${@:2}"; }

# world NAME: creates a world with a bridge and the host NAME-gateway, which also acts as the
# internet.
world() {
    hold "$1" unshare --net --mount
    hold "$1-gateway" unshare --net
    mkdir -p /run/agentguard
    within "$1" mount -t tmpfs -o mode=700 "$1" /run/agentguard
    within "$1" mount -t bpf "$1" /sys/fs/bpf
    within "$1" sysctl --quiet --ignore --write net.bridge.bridge-nf-call-{ip,ip6,arp}tables=0 net.ipv6.conf.default.disable_ipv6=1
    within "$1" ip -batch - <<COMMANDS
link add vmbr0 up type bridge
address add 10.80.0.5/16 dev vmbr0
link add uplink up master vmbr0 type veth peer name eth0 netns ${holder[$1-gateway]}
COMMANDS
    on_network_of "$1-gateway" ip -batch - <<<$'link set eth0 up\naddress add 10.80.0.1/16 dev eth0\naddress add 198.51.100.10 dev eth0'
}

guest_address() { echo "10.80.$(($1 / 250)).$(($1 % 250 + 1))"; }

guest_mac() { printf 'BC:24:11:00:%02X:%02X' $(($1 / 256)) $(($1 % 256)); }

guest_config() {
    [ -e "/etc/pve/lxc/$1.conf" ] || cat >"/etc/pve/lxc/$1.conf" <<CONFIG
hookscript: local:snippets/agentguard
hostname: ct$1
net0: name=eth0,bridge=vmbr0,hwaddr=$(guest_mac "$1"),ip=$(guest_address "$1")/16,gw=10.80.0.1,type=veth
rootfs: pool:$1/subvol-$1-disk-0.subvol
unprivileged: 1
CONFIG
}

# guest WORLD VMID guarded|bare: creates a guest named WORLD-VMID.
guest() {
    local name=$1-$2 map
    hold "$name" unshare --user --net
    for map in uid_map gid_map; do echo '0 100000 65536' >"/proc/${holder[$name]}/$map"; done
    on_network_of "$name" sysctl --quiet --write net.ipv6.conf.default.disable_ipv6=1
    within "$1" ip link add "veth$2i0" up master vmbr0 type veth peer name eth0 address "$(guest_mac "$2")" netns "${holder[$name]}"
    if [ "$3" = guarded ]; then
        guest_config "$2"
        within "$1" env LXC_PID="${holder[$name]}" agentguard "$2" start-host || abort "start-host refused $name"
    fi
    on_network_of "$name" ip -batch - <<COMMANDS
link set lo up
link set eth0 up
address add $(guest_address "$2")/16 dev eth0
route add default via 10.80.0.1
COMMANDS
}

# crowd WORLD COUNT [RELEASE]: creates a world with COUNT guarded guests, starting at VMID 1000.
# With RELEASE, the filter uses the layout for that version of Linux.
crowd() {
    local vmid
    world "$1"
    if [ -n "${3:-}" ]; then
        echo "$3" >"/run/osrelease-$1"
        within "$1" mount --bind "/run/osrelease-$1" /proc/sys/kernel/osrelease
    fi
    for ((vmid = 1000; vmid < 1000 + $2; vmid++)); do guest "$1" $vmid guarded; done
    # shellcheck disable=SC2153 # the node sets it
    [ "$NODE_KIND" != stand-in ] || perl -MPVE::Cluster -e 'PVE::Cluster::write_vmlist()'
}

# Stop the node's own service, which would only compete for the CPU.
systemctl stop agentguard

# watch_in WORLD: starts the service in that world, under the name WORLD-service.
watch_in() {
    nsenter --target "${holder[$1]}" --net --mount env MALLOC_ARENA_MAX=2 agentguard watch &
    holder[$1-service]=$!
}
