#!/bin/bash
# Checks that every command suggested by a finding about the node resolves that finding.
# slow: 55 s
# shellcheck disable=SC2016,SC2034 # `advice` expands its setup
# shellcheck source=lib/all.sh
. "$(dirname "$0")/lib/all.sh"
# shellcheck source=lib/admin.sh
. "$(dirname "$0")/lib/admin.sh"
# shellcheck source=lib/advice.sh
. "$(dirname "$0")/lib/advice.sh"
# shellcheck source=lib/cluster.sh
. "$(dirname "$0")/lib/cluster.sh"

create 101
ok agentguard enable 101
save_files
snippet=/var/lib/vz/snippets/agentguard

# Mock: after its snapshot, the container gains a nonexistent volume on LVM-thin.
on_lvm_thin() {
    ok agentguard snapshot 101 --base --yes
    printf '\nlvmthin: thin\n\tvgname pve\n\tthinpool data\n\tdisable\n' >>/etc/pve/storage.cfg
    has 'mp0: thin:vm-101-disk-1,mp=/data'
}

# Mock: the base gains a volume on ZFS, with the snapshots that the config lists.
on_zfs() {
    printf '\nzfspool: tank\n\tpool tank\n' >>/etc/pve/storage.cfg
    edit $config '/^\[agentguard-base\]/a mp0: tank:subvol-101-disk-1,mp=/data'
    printf '#!/bin/sh\nsed -n "s/^\\[\\(.*\\)]/tank@\\1/p" %s\n' $config | install /dev/stdin /usr/sbin/zfs
}

advice snippet 'rm $snippet' doctor
advice snippet 'rm $snippet; echo mine >$snippet' doctor
advice service 'ok systemctl disable agentguard-revert' doctor
advice stale-lock 'has "lock: snapshot-delete"' doctor
advice stale-lock 'mkdir -p /etc/pve/priv/lock/firewall-vm-555; touch -d -5min /etc/pve/priv/lock/firewall-vm-555' doctor
advice orphaned-policy 'policy <<<"[container.555]"' doctor
advice inherited-policy 'policy <<<"[container.555]"' \
    "${create_sandbox[@]:1}" 555 --ip 192.168.10.99/24 --ssh-key /etc/node/keys/admin.pub --dry-run
advice no-snapshot-storage 'edit /etc/pve/storage.cfg s/^btrfs:/dir:/' doctor
advice other-snapshots 'ok pct snapshot 101 one; ok pct snapshot 101 two' snapshots 101 --clear --dry-run
only=delsnapshot advice newer-snapshots 'ok pct snapshot 101 mine; on_zfs' rollback 101 --dry-run
advice layer-not-loaded 'printf "[OPTIONS]\nenable: 1\n" >$cluster_fw; ok systemctl stop pve-firewall' doctor

# These commands delete the container's snapshots, so the saved config must not restore them.
ok agentguard snapshots 101 --clear --yes
save_files
cluster_with down
advice migration on_lvm_thin doctor
leave_cluster

advice gateway-unknown 'ok systemctl stop agentguard; has "net0: name=eth0,bridge=vmbr1,hwaddr=BC:24:11:00:01:01,ip=dhcp"'

start 101
save_files
advice service-down 'ok systemctl stop agentguard; section "egress = \"learn\""'
advice unconfined 'ok systemctl stop agentguard; delete_rules' doctor
advice outdated 'section "egress = \"none\""' doctor
advice service : doctor
advice datacenter-off : doctor
