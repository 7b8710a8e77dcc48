# shellcheck shell=bash
# Setup code that both nodes of tests/node/run-cluster share.
set -euo pipefail
[ -e /run/node-booting ] || { echo "$0: runs only inside a test node" >&2 && exit 125; }

# Status 125 means that the command was never run.
trap 'journalctl --no-pager --lines 30 --unit corosync --unit pve-cluster >&2; exit 125' ERR

# await WHAT COMMAND...
await() {
    local deadline=$((SECONDS + 600))
    until "${@:2}" >/dev/null 2>&1; do
        [ $SECONDS -lt $deadline ] || { echo "cluster: gave up waiting for $1" >&2 && return 1; }
        sleep 0.2
    done
}

# await_cable DEVICE
await_cable() {
    touch /run/node-awaits-cable
    await "the other node" ip link show "$1"
}

# pmxcfs leaves its local mode when it starts and finds this config.
join_cluster() {
    cp /opt/tests/node/cluster/corosync.conf /etc/corosync/corosync.conf
    systemctl restart pve-cluster corosync
    await quorum bash -c 'grep -q "\"quorate\": 1" /etc/pve/.members && touch /etc/pve/priv/joined.$$ && rm /etc/pve/priv/joined.$$'
}
