#!/bin/bash
# Checks that a trial enables the datacenter firewall on every node, and disables it again.
# needs: cluster
# shellcheck source=../lib/all.sh
. "$(dirname "$0")/../lib/all.sh"
# shellcheck source=../lib/admin.sh
. "$(dirname "$0")/../lib/admin.sh"
# shellcheck source=../lib/trial.sh
. "$(dirname "$0")/../lib/trial.sh"
# shellcheck source=../lib/two-nodes.sh
. "$(dirname "$0")/../lib/two-nodes.sh"

as_admin=(ip netns exec admin ssh)

# gets_into_pve2 HOST: over a new connection. Only a timeout counts as "no".
gets_into_pve2() {
    local said
    said=$(ip netns exec "$1" ssh -n -o ConnectTimeout=2 root@192.168.10.6 true 2>&1) && return
    [[ $said == *'port 22: Connection timed out'* ]] || return 2
    return 1
}

prepare_trial
ok on pve2 systemctl start pve-firewall
holds "a stranger gets into pve2" gets_into_pve2 far
ok agentguard datacenter allow 192.168.20.30
cp $cluster_fw /root/original.fw

step "datacenter enable refuses to lock the admin out of pve2"
printf '[RULES]\nIN DROP -source 192.168.20.0/24\n' >/etc/pve/nodes/pve2/host.fw
exits 1 "${as_admin[@]}" root@192.168.10.5 agentguard datacenter enable
says 'on node pve2, .*192.168.20.30'
rm /etc/pve/nodes/pve2/host.fw

step "The trial cannot be confirmed on or from pve2, and both nodes become reachable again"
ok "${as_admin[@]}" root@192.168.10.5 agentguard datacenter enable --timeout 60
eventually "pve2 shuts the stranger out" not gets_into_pve2 far
exits 1 on pve2 ssh pve1 agentguard datacenter confirm
says 'from the cluster itself'
ok "${as_admin[@]}" root@192.168.10.6 agentguard datacenter confirm
says 'not on trial on this node' 'confirm it there'
await_revert
eventually "pve2 lets the stranger in" gets_into_pve2 far

step "The trial ends even if the rules cause a loss of quorum"
printf '[RULES]\nIN DROP -p udp -dport 5405\n' >>$cluster_fw
cp $cluster_fw /root/original.fw
ok "${as_admin[@]}" root@192.168.10.5 agentguard datacenter enable --timeout 75
eventually "pve2 shuts the stranger out" not gets_into_pve2 far
# As after a pause, corosync's packets must belong to no known connection when they arrive.
for node in pve1 pve2; do ok on $node iptables -t raw -A PREROUTING -p udp --dport 5405 -j CT --notrack; done
eventually "pve1 has lost quorum" not is_quorate pve1
for node in pve1 pve2; do ok on $node iptables -t raw -F PREROUTING; done
patiently 200 "the trial is over" not is_on_trial
holds "cluster.fw is as it was" cmp $cluster_fw /root/original.fw
holds "pve1 has quorum" is_quorate pve1
eventually "pve2 lets the stranger in" gets_into_pve2 far
