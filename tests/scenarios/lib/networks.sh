# shellcheck shell=bash disable=SC2154 # checks.sh has $out
# Helpers for the scenarios that test `verify`, `allow` and `revoke`. Source this file after
# admin.sh.

# follow_fix ID: runs the commands in the fix of that finding, from the last command's JSON.
follow_fix() {
    local commands command
    commands=$(jq --raw-output --arg id "$1" '[.findings[] | select(.id == $id)][0].fix // ""' <<<"$out" |
        grep -E '^(agentguard|pct|pvesh|nft|iptables|systemctl) ') || abort "no finding $1 with a command"
    while read -r command; do
        ok bash -c "$command"
        [[ $command != 'pct reboot '* ]] || await_boot "${command##* }"
    done <<<"$commands"
}

# Docker's forwarding policy, which also applies to bridged packets.
drop_forwarded() {
    sysctl --quiet --write net.bridge.bridge-nf-call-iptables=1
    nft 'add table ip docker; add chain ip docker FORWARD { type filter hook forward priority 0; policy drop; }'
}

pass_forwarded() {
    sysctl --quiet --write net.bridge.bridge-nf-call-iptables=0
    nft 'add table ip docker; delete table ip docker'
}

# can_fetch VMID NAME: tests whether the guest's own curl and resolver can fetch a page from NAME.
can_fetch() {
    attempt lxc-attach --name "$1" -- curl -sS --max-time 3 "https://$2/"
    [[ $out == *'hello from internet'* ]]
}
