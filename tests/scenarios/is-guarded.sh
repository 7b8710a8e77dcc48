#!/bin/bash
# Checks that the start-host shell script and the binary agree on which containers are guarded.
# shellcheck source=lib/all.sh
. "$(dirname "$0")/lib/all.sh"
# shellcheck source=lib/cluster.sh
. "$(dirname "$0")/lib/cluster.sh"

ok systemctl stop agentguard
replace /usr/lib/agentguard/agentguard-hook 'echo yes'
mkdir -p /etc/pve/firewall
while IFS=$'\t' read -r expected config firewall; do
    plant_guest pve1/lxc/101.conf < <(printf '%b\n' "$config")
    printf '%b\n' "$firewall" >/etc/pve/firewall/101.fw
    shell=$(LXC_NAME=101 /usr/share/agentguard/start-host </dev/null)
    binary=$(agentguard internal guarded </dev/null | sed s/101/yes/)
    same "the shell's and the binary's answer to $config | $firewall" "${shell:-no} ${binary:-no}" "$expected $expected"
done < <(tail -n +2 /opt/tests/fixtures/guarded.tsv)
