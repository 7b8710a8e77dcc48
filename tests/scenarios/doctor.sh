#!/bin/bash
# Checks that `doctor` finds each fault, and stops reporting it once it is fixed.
# shellcheck source=lib/all.sh
. "$(dirname "$0")/lib/all.sh"
# shellcheck source=lib/admin.sh
. "$(dirname "$0")/lib/admin.sh"
# shellcheck source=lib/cluster.sh
. "$(dirname "$0")/lib/cluster.sh"

# diagnoses ID...
diagnoses() {
    local id
    exits 1 agentguard doctor --json
    for id; do found "$id"; done
}

# follow_fix ID: runs the first command of each such finding in $report, as printed.
follow_fix() {
    local fix
    while read -r fix; do
        ok sh -c "$fix"
    done < <(jq --raw-output ".findings[] | select(.id == \"$1\") | .fix | sub(\".*then: \"; \"\")" <<<"$report")
}

# The service may still be catching up with the repair.
healthy() {
    eventually "doctor is content" quietly agentguard doctor
    ok agentguard doctor
    says 'no problem'
}

# spoil FILE: overwrites the file from standard input, until `mend FILE`.
spoil() {
    local text
    text=$(cat)
    cp "$1" "/tmp/${1##*/}.good"
    echo "$text" >"$1"
}

mend() { cat "/tmp/${1##*/}.good" >"$1"; }

step "A healthy node has only notes about the Proxmox firewall options"
create 101
guard 101
start 101
changes_nothing ok agentguard doctor --json
found datacenter-off '.severity == "note"'
found nic-firewall-off '.severity == "note"'
ok agentguard enable 101

step "Faults whose fix is a command"
rm /var/lib/vz/snippets/agentguard
ok systemctl disable agentguard-revert
ok pct set 101 --lock snapshot-delete
diagnoses snippet service stale-lock
report=$out
for id in snippet service stale-lock; do follow_fix $id; done
healthy

step "While the service is stopped, the guest's firewall is disabled and the rules are removed"
ok systemctl stop agentguard
rules=$(sed 's/^enable: 1/enable: 0/' /etc/pve/firewall/101.fw)
echo "$rules" >/etc/pve/firewall/101.fw
delete_rules
diagnoses guest-firewall-off unconfined service
report=$out
exits 1 agentguard status
says UNCONFINED
follow_fix unconfined
exits 1 agentguard doctor
says '^Found 1 problem' agentguard.service
follow_fix service
healthy

step "Faults in the node's files"
drop_in=/usr/share/lxc/config/common.conf.d/90-agentguard.conf
mv $drop_in /tmp/drop-in
printf '[RULES]\nIN ACCEPT -p TCP -dport 22\n' >$cluster_fw
sed 's/^192.168.10.5\b/192.168.99.5/' /etc/hosts | spoil /etc/hosts
spoil /etc/resolv.conf <<<'nameserver 127.0.0.53'
policy <<<$'[container.555]\nallow = ["10.0.0.20"]'
diagnoses lxc-hook firewall-line-skipped hosts orphaned-policy no-resolver
mv /tmp/drop-in $drop_in
rm $cluster_fw $policy_file
mend /etc/hosts
mend /etc/resolv.conf
healthy

step "Storage that is nearly full, or does not support snapshots"
fallocate --length "$(($(df --block-size=1 --output=avail /srv/pool | tail -n1) - 300 * 2 ** 20))" /srv/pool/ballast
sync --file-system /srv/pool
diagnoses storage-full
rm /srv/pool/ballast
sync --file-system /srv/pool
sed 's/^btrfs:/dir:/' /etc/pve/storage.cfg | spoil /etc/pve/storage.cfg
diagnoses no-snapshot-storage snapshot
mend /etc/pve/storage.cfg

step "A cluster whose nodes differ, and snapshots that keep HA from moving a container"
cluster_with same=192.168.10.21 older=192.168.10.22 bare=192.168.10.23 down
# A mock for the other nodes. Its last two arguments are the host and the command.
# shellcheck disable=SC2016 # the mock expands it
replace /usr/bin/ssh 'shift $(($# - 2))
case $1 in
root@192.168.10.21) $2 ;;
root@192.168.10.22) echo agentguard 0.0.1 ;;
root@192.168.10.23) exit 127 ;;
esac'
mkdir -p /etc/pve/ha
printf 'ct: 102\n\tstate started\n' >/etc/pve/ha/resources.cfg
printf '\nlvmthin: thin\n\tvgname pve\n\tthinpool data\n\tcontent rootdir\n\tdisable\n' >>/etc/pve/storage.cfg
plant_guest pve1/lxc/102.conf <<'CONFIG'
hookscript: local:snippets/agentguard
rootfs: thin:vm-102-disk-0,size=8G
unprivileged: 1

[agentguard-base]
rootfs: thin:vm-102-disk-0,size=8G
CONFIG
diagnoses migration
found migration '.message | test("CT 102.*HA")'
json '[.findings[] | select(.id | startswith("peer-")) | [.id, (.message | capture("node (?<name>\\w+)").name)]]
    == [["peer-missing", "bare"], ["peer-unknown", "down"], ["peer-version", "older"]]'
