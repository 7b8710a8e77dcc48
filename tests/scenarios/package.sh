#!/bin/bash
# Tests the installation and removal of the package.
# shellcheck source=lib/all.sh
. "$(dirname "$0")/lib/all.sh"

snippet=/var/lib/vz/snippets/agentguard

step "The package links the snippet, and installs the manual pages and completions"
same "the snippet" "$(readlink -f $snippet)" /usr/lib/agentguard/agentguard-hook
ok dpkg --listfiles agentguard
says '/man[18]/agentguard\.[18]' '/man5/agentguard.*\.5' bash-completion
same "kernel rules" "$(kernel_rules)" ''

step "Removal lists the guarded containers, and the others still start"
create 101
create 102
start 102
unconfined 102
guard 101
start 101
ok systemctl stop agentguard
ok nft flush ruleset
apt_get remove agentguard
advice=$(grep -o "nft 'delete.*'" <<<"$out")
says '\b101\b'
omits '(CT|container) 102'
omits UNCONFINED
holds "the snippet is gone" test ! -L $snippet
confined 101
restart 102
unconfined 102
stop 101
fails pct start 101
ok pct set 101 --delete hookscript
start 101
ok sh -c "$advice"
unconfined 101
stop 101
apt_get purge agentguard
restart 102

step "Installing changes no firewall and no container"
before=$(node_state)
apt_get install /root/agentguard.deb
same "the node" "$(node_state)" "$before"
guard 101
start 101
confined 101
stop 101

step "Removal warns about a container that is guarded only by its mark"
ok pct set 101 --delete hookscript
apt_get remove agentguard
says 'CT 101 .*UNCONFINED'
apt_get install /root/agentguard.deb
guard 101

step "An unrelated file with the snippet's name is never replaced or removed"
apt_get purge agentguard
echo mine >$snippet
apt_get install /root/agentguard.deb
says "$snippet"
apt_get purge agentguard
same "the file" "$(cat $snippet)" mine
rm $snippet

step "The link follows content-dirs"
sed 's|^\tpath /var/lib/vz$|&\n\tcontent-dirs snippets=hooks|' /etc/pve/storage.cfg >/tmp/storage.cfg
cat /tmp/storage.cfg >/etc/pve/storage.cfg
apt_get install /root/agentguard.deb
same "the snippet" "$(readlink -f /var/lib/vz/hooks/agentguard)" /usr/lib/agentguard/agentguard-hook
start 101
confined 101
