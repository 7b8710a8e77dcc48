#!/bin/bash
# Tests the checks of `datacenter enable`, and the connections that `confirm` accepts as proof.
# shellcheck source=lib/all.sh
. "$(dirname "$0")/lib/all.sh"
# shellcheck source=lib/admin.sh
. "$(dirname "$0")/lib/admin.sh"
# shellcheck source=lib/connections.sh
. "$(dirname "$0")/lib/connections.sh"
# shellcheck source=lib/cluster.sh
. "$(dirname "$0")/lib/cluster.sh"
# shellcheck source=lib/trial.sh
. "$(dirname "$0")/lib/trial.sh"

as_admin=(ip netns exec admin ssh root@192.168.10.5)
prepare_trial

step "datacenter enable refuses to lock the admin out of this node"
changes_nothing exits 1 "${as_admin[@]}" agentguard datacenter enable
says 'stays off' 'agentguard datacenter allow 192.168.20.30'
ok agentguard datacenter allow 192.168.20.30
cp $cluster_fw /tmp/allowed.fw

step "datacenter enable refuses to lock the admin out of another node"
cluster_with pve2=192.168.10.20
printf '[RULES]\nIN DROP -source 192.168.20.0/24\n' >/etc/pve/nodes/pve2/host.fw
changes_nothing exits 1 "${as_admin[@]}" agentguard datacenter enable
says 'on node pve2, .*192.168.20.30' /etc/pve/nodes/pve2/host.fw
rm /etc/pve/nodes/pve2/host.fw

step "datacenter enable warns about Ceph, NFS and manually configured NAT"
echo '[global]' >/etc/pve/ceph.conf
echo '/srv 192.168.10.0/24(ro)' >/etc/exports
changes_nothing ok "${as_admin[@]}" agentguard datacenter enable --dry-run --json
found ceph
found nfs
found nat
rm /etc/pve/ceph.conf /etc/exports
leave_cluster

step "A trial does not start unless the firewall can be applied and reverted"
ok systemctl stop pve-firewall
changes_nothing one_line 'systemctl start pve-firewall' agentguard datacenter enable
start_firewall
ok systemctl disable agentguard-revert
changes_nothing one_line 'systemctl enable agentguard-revert' agentguard datacenter enable
ok systemctl enable agentguard-revert
exits 1 agentguard datacenter confirm
says 'not on trial'

step "A trial cannot be confirmed from an old connection, the console or the node itself"
holds "a stranger gets in" gets_in far
connect old admin ssh root@192.168.10.5 sh
ok "${as_admin[@]}" agentguard datacenter enable
says 'is on' 'NEW connection'
holds "the stranger is shut out" not gets_in far
one_line 'on trial already' agentguard datacenter enable
say_over old 'agentguard datacenter confirm; echo "status $?"'
eventually "the old shell is refused" has_said old '^status 1$'
holds "it is told why" has_said old 'older than the rules'
exits 1 agentguard datacenter confirm
says 'no network connection'
exits 1 ssh root@192.168.10.5 agentguard datacenter confirm
says 'from the cluster itself'

step "A new connection confirms the trial, and the firewall stays enabled"
ok "${as_admin[@]}" agentguard datacenter confirm --dry-run
holds "a dry run leaves the trial" is_on_trial
ok "${as_admin[@]}" agentguard datacenter confirm
eventually "the trial is over" not is_on_trial
holds "only the switch has changed" cmp $cluster_fw <(sed 's/^enable: 0/enable: 1/' /tmp/allowed.fw)
holds "the stranger stays out" not gets_in far
changes_nothing ok agentguard datacenter enable
says 'on already'
