# shellcheck shell=bash disable=SC2154 # containers.sh sets $policy_file
# Helpers for the scenarios that upgrade an earlier release. Source this file after all.sh.

snippet=/var/lib/vz/snippets/agentguard
declare -A old_marks=() old_snapshots=() old_event_counts=()

# install_old VERSION: installs the release that the scenario's "# needs:" line names.
install_old() {
    apt_get install --allow-downgrades /root/old.deb
    ok agentguard --version
    says "^agentguard $1"
    same "the snippet's target" "$(readlink $snippet)" /usr/sbin/agentguard
}

# marks_of VMID: prints the container's marks without its id, which release 0.1.0 did not assign.
marks_of() { grep -oP '\[agentguard\] v\d.*' "/etc/pve/firewall/$1.fw" | sed -E 's/ id=\S+//'; }

event_count_of() { wc -l <"/var/log/agentguard/$1.events"; }

# record_state VMID...: saves the stored state that state_is_intact compares with.
record_state() {
    local vmid
    cp "$policy_file" /tmp/old-policy
    for vmid; do
        old_marks[$vmid]=$(marks_of "$vmid")
        old_snapshots[$vmid]=$(snapshots_of "$vmid")
        old_event_counts[$vmid]=$(event_count_of "$vmid")
        holds "CT $vmid has a snapshot" test -n "${old_snapshots[$vmid]}"
        holds "CT $vmid has events" test "${old_event_counts[$vmid]}" -gt 0
    done
}

# state_is_intact VMID...: the upgrade relinked the snippet, and kept the policy, marks, snapshots and logs.
state_is_intact() {
    local vmid
    same "the snippet's target" "$(readlink $snippet)" /usr/lib/agentguard/agentguard-hook
    holds "the policy is unchanged" cmp /tmp/old-policy "$policy_file"
    for vmid; do
        same "the marks of CT $vmid" "$(marks_of "$vmid")" "${old_marks[$vmid]}"
        same "the snapshots of CT $vmid" "$(snapshots_of "$vmid")" "${old_snapshots[$vmid]}"
        holds "CT $vmid has lost no events" test "$(event_count_of "$vmid")" -ge "${old_event_counts[$vmid]}"
    done
    holds "root received no mail" test ! -s /var/log/node/mail
}
