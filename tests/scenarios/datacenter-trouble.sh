#!/bin/bash
# Checks that a trial of the datacenter firewall ends safely even if parts of Proxmox fail.
# slow: 70 s
# shellcheck source=lib/all.sh
. "$(dirname "$0")/lib/all.sh"
# shellcheck source=lib/admin.sh
. "$(dirname "$0")/lib/admin.sh"
# shellcheck source=lib/trial.sh
. "$(dirname "$0")/lib/trial.sh"

# On a single node, pmxcfs cannot lose quorum, but it can be stopped.
if [ "$NODE_KIND" = proxmox ]; then
    lose=(systemctl stop pve-cluster) regain=(systemctl start pve-cluster)
else
    lose=(mount --internal-only --options 'remount,ro' /etc/pve) regain=(mount --internal-only --options 'remount,rw' /etc/pve)
fi

prepare_trial
policy <<<'admins = ["192.168.10.20"]'

step "If cluster.fw is unavailable, the rules are still removed, and the option is reset later"
ok agentguard datacenter enable --timeout "$trial_seconds"
holds "the admin is cut off" not gets_in admin
ok "${lose[@]}"
eventually "the daemon is stopped" not quietly pgrep --exact pve-firewall
eventually "the admin gets in" gets_in admin
holds "the trial goes on" is_on_trial
ok "${regain[@]}"
await_revert
ok systemctl is-active pve-firewall

step "Removing the package ends the trial"
ok agentguard datacenter enable --timeout 600
holds "the admin is cut off" not gets_in admin
apt_get purge agentguard
says 'disabling the firewall again'
await_revert
apt_get install /root/agentguard.deb

step "With a mock proxmox-firewall, empty tables do not count as loaded rules"
ok systemctl stop pve-firewall
ok systemd-run --unit proxmox-firewall sleep infinity
ok nft 'add table inet proxmox-firewall; add chain inet proxmox-firewall cluster-in'
exits 1 agentguard datacenter enable --timeout 20
says 'before it could be confirmed'
await_revert
ok nft add rule inet proxmox-firewall cluster-in drop
ok agentguard datacenter enable --timeout 20
says 'NEW connection'
await_revert
ok nft delete table inet proxmox-firewall
ok systemctl stop proxmox-firewall
start_firewall

# The stand-in's firewall loads whatever it is given.
[ "$NODE_KIND" = proxmox ] || exit 0

step "Rules that Proxmox fails to load cannot be confirmed"
printf '\n[IPSET management]\n192.168.10.5/24\n' | tee --append $cluster_fw /root/original.fw
exits 1 agentguard datacenter enable --timeout "$trial_seconds"
says 'off again' 'before it could be confirmed'
await_revert
