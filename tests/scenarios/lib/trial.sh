# shellcheck shell=bash disable=SC2034,SC2154 # scenarios use the names; admin.sh has $cluster_fw
# Helpers for the scenarios that test `datacenter enable`. Source this file after admin.sh.

# Proxmox's firewall daemon reads the enable option every 10 s, and the stand-in reads it every
# second.
trial_seconds=20
[ "$NODE_KIND" = stand-in ] || trial_seconds=35

start_firewall() { ok systemctl start pve-firewall; }

is_on() { grep -qx 'enable: 1' "$cluster_fw"; }

is_on_trial() { [[ $(systemctl is-active agentguard-revert) =~ ^(active|activating)$ ]]; }

# gets_in HOST: tests whether HOST can open a new connection to the node. Only a timeout counts as
# "no".
gets_in() {
    local said
    said=$(ip netns exec "$1" ssh -n -o ConnectTimeout=2 root@192.168.10.5 true 2>&1) && return
    [[ $said == *'port 22: Connection timed out'* ]] || return 2
    return 1
}

prepare_trial() {
    mkdir -p "${cluster_fw%/*}"
    printf '# by hand\n[OPTIONS]\nenable: 0\n\n[RULES]\nIN ACCEPT -source 192.168.10.20 -p tcp -dport 631\n' >"$cluster_fw"
    # Avoid /tmp, because a reboot empties it.
    cp "$cluster_fw" /root/original.fw
    start_firewall
    holds "the admin gets in" gets_in admin
}

await_revert() {
    local deadline=$((SECONDS + 3 * trial_seconds))
    while is_on_trial && [ $SECONDS -lt $deadline ]; do sleep 0.5; done
    holds "the trial is over" not is_on_trial
    eventually "the admin gets in" gets_in admin
    holds "cluster.fw is as it was" cmp "$cluster_fw" /root/original.fw
}
