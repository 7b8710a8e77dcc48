#!/bin/bash
# Checks that damaged files produce a clear error and change nothing.
# shellcheck source=lib/all.sh
. "$(dirname "$0")/lib/all.sh"

config=/etc/pve/lxc/101.conf firewall=/etc/pve/firewall/101.fw cluster_fw=/etc/pve/firewall/cluster.fw

cleanly_refused() {
    local before
    before=$(node_state)
    refused 101 "$@"
    same "the node" "$(node_state)" "$before"
}

# pmxcfs limits files to 1 MiB, so a larger file has to be bind-mounted.
oversized() {
    head -c 1100000 <(yes '# padding') >/tmp/oversized
    : >>"$1"
    mount --bind /tmp/oversized "$1"
    cleanly_refused "${1##*/}" 'MiB|too (large|big)'
    unmount "$1"
    rm "$1"
}

create 101
start 101
unconfined 101
stop 101
guard 101

step "The policy file: malformed, misspelt, not UTF-8, oversized"
printf '[defaults]\nkeep = \n' >$policy_file
cleanly_refused agentguard.toml:2
printf '[defaults]\n\nalow = []\n' >$policy_file
cleanly_refused agentguard.toml:3 alow
printf '[defaults]\n# caf\xe9\n' >$policy_file
cleanly_refused agentguard.toml UTF-8
oversized $policy_file

step "Oversized firewall files"
oversized $firewall
policy <<<'admins = ["192.168.10.20"]'
oversized $cluster_fw

step "An empty policy file is accepted, as is one with a BOM and CRLF line endings"
: >$policy_file
start 101
printf '\xef\xbb\xbf[container.101]\r\nallow = ["192.168.10.20:11434"]\r\n' >$policy_file
restart 101
gets_through 101 lan_ollama
stop 101

step "Notes in any encoding are accepted, and do not affect the policy"
cp $config /tmp/good.conf
printf '#caf\xe9 \xff\xfe %%E2%%82\n#unprivileged: 0\n' | cat - /tmp/good.conf >$config
ok agentguard check 101
start 101
confined 101
stop 101

step "An empty VMID.fw is populated, and unrelated bytes in the file are preserved"
: >$firewall
start 101
ok grep agentguard $firewall
stop 101
printf '[RULES]\nOUT DROP -dest 203.0.113.11 # caf\xe9\nnonsense\n' >$firewall
start 101
confined 101
ok env LC_ALL=C grep -ac -e $'# caf\xe9$' -e '^nonsense$' $firewall
says '^2$'
stop 101

step "A line of cluster.fw that Proxmox skips is reported"
printf '[RULES]\nIN ACCEPT -p TCP -dport 22 # caf\xe9\n' >$cluster_fw
exits 1 agentguard datacenter check --from 192.168.20.30
says cluster.fw:2
rm $cluster_fw

step "A container config that is empty, invalid or missing"
: >$config
fails agentguard 101 pre-start
says 101.conf
printf '\xff\xfe\x01 rubbish\n' >$config
fails agentguard 101 pre-start
says '101.conf|unprivileged'
rm $config
fails agentguard 101 pre-start
says 101
exits 2 agentguard check 101
says 101
ok agentguard 101 post-stop
holds "CT 101 has no rules" not has_rules 101
