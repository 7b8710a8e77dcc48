# shellcheck shell=bash disable=SC2154 # checks.sh has $out
# Helpers for the scenarios with `# needs: cluster`, which run on pve1 with pve2 as the second node.
# Source this file after all.sh.

# shellcheck source=service.sh
. "${BASH_SOURCE%/*}/service.sh"

[ -e /etc/pve/corosync.conf ] || abort "this scenario needs a cluster: use tests/node/run-cluster"

# on NODE COMMAND...: runs the command on a node, preserving each argument. It is a program so that
# `ok` can run it.
install /dev/stdin /usr/local/bin/on <<'SCRIPT'
#!/bin/bash
[ "$1" != pve1 ] || exec "${@:2}"
exec ssh "$1" "PATH=$PATH; $(printf '%q ' "${@:2}")"
SCRIPT

node_of() { jq --raw-output ".ids[\"$1\"].node" /etc/pve/.vmlist; }

# These overrides run on the node that currently hosts the container, so the probes do too.
in-netns-of() { on "$(node_of "$1")" in-netns-of "$@"; }

init_of() { on "$(node_of "$1")" lxc-info --name "$1" --pid --no-humanize 2>/dev/null; }

has_booted() {
    local pid
    pid=$(init_of "$1") && [ -n "$pid" ] && [ "$pid" != "${2:-}" ] && on "$(node_of "$1")" test -e "/proc/$pid/root/run/booted"
}

is_stopped() { [ -z "$(init_of "$1")" ]; }

inside() { attempt on "$(node_of "$1")" lxc-attach --name "$1" --clear-env -- sh -c "PATH=/usr/sbin:/usr/bin; $2"; }

online() { fetches "$1" https://www.example.org/; }

# has_rules_on NODE VMID
has_rules_on() {
    local rules
    rules=$(on "$1" nft list ruleset) || return 2
    grep -q "veth$2i0" <<<"$rules"
}

# is_open VMID TARGET: tests whether the rules that are loaded on the container's node allow TARGET.
is_open() { on "$(node_of "$1")" agentguard explain "$@" >/dev/null; }

is_quorate() { on "$1" grep -q '"quorate": 1' /etc/pve/.members; }

split_cluster() {
    ip -n switch link set pve2 down
    eventually "pve1 has lost quorum" not is_quorate pve1
}

mend_cluster() {
    ip -n switch link set pve2 up
    eventually "pve1 has quorum" is_quorate pve1
    eventually "pve2 has quorum" is_quorate pve2
    eventually "/etc/pve is writable" touch /etc/pve/priv/mended
}

# patiently SECONDS CLAIM COMMAND...: like `eventually`, for conditions that take several rounds of
# the HA manager.
patiently() {
    local deadline=$((SECONDS + $1))
    until "${@:3}"; do
        [ $SECONDS -lt $deadline ] || abort "never became true: $2"
        sleep 1
    done
    pass
}
