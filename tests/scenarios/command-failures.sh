#!/bin/bash
# Checks that a change that fails partway is rolled back, or reports what remains.
# shellcheck source=lib/all.sh
. "$(dirname "$0")/lib/all.sh"
# shellcheck source=lib/admin.sh
. "$(dirname "$0")/lib/admin.sh"

pct=/usr/sbin/pct
cp $pct /tmp/pct
# break_pct COMMAND...: makes these pct commands fail. Proxmox's pct depends on its file name, so
# the original keeps that name.
break_pct() { replace $pct "case ' $* ' in *\" \$1 \"*) echo 'out of luck' >&2; exit 255 ;; esac; exec /tmp/pct \"\$@\""; }

no_volumes() { same "the volumes of CT $1" "$(find /srv/pool/images -mindepth 2 -maxdepth 2 -path "*/$1/*")" ''; }

step "create validates its input before it creates anything"
changes_nothing one_line 'no public SSH key' "${create_sandbox[@]}" --ssh-key /etc/hostname
authorize_admin
changes_nothing one_line 'cannot snapshot' "${create_sandbox[@]}" --storage local
changes_nothing one_line 'no bridge vmbr9' "${create_sandbox[@]}" --bridge vmbr9
changes_nothing one_line 'name it with --gw' "${create_sandbox[@]}" --ip 10.9.9.9/24

step "A container that is refused, or does not start, is destroyed again"
changes_nothing exits 1 "${create_sandbox[@]}" --features mknod=1
says mknod 'destroy the new container' 'does not exist'
no_volumes 100
break_pct start
changes_nothing one_line 'out of luck; CT 100 was destroyed again' "${create_sandbox[@]}"
no_volumes 100
break_pct start destroy
one_line 'CT 100 remains, until .pct destroy 100' "${create_sandbox[@]}"
restore $pct
ok pct destroy 100

step "A new container does not inherit the ports of an earlier container with its VMID"
policy <<<$'[container.100]\nallow = ["10.0.0.20"]'
ok "${create_sandbox[@]}" --dry-run --json
json '.vmid == 101'
ok "${create_sandbox[@]}" 100 --dry-run --json
found inherited-policy
rm $policy_file

if [ "$NODE_KIND" = stand-in ]; then
    step "A missing template is downloaded"
    rm /var/lib/vz/template/cache/*
    ok "${create_sandbox[@]}" --no-verify
    says 'done: download debian-12-standard' '^ssh root@'
    omits probes

    step "A failed update of the template list is an error, although pveam exits with status 0"
    rm /var/lib/vz/template/cache/*
    # shellcheck disable=SC2016 # the mock expands it
    replace /usr/bin/pveam '[ "$1" = update ] || exec "$0.real" "$@"; echo "update failed - see its log" >&2'
    ok "${create_sandbox[@]}" --no-verify --hostname second 200
    says 'could not update the list of templates' 'update failed' 'done: download debian-12-standard'
    omits 'done: update the list'
    restore /usr/bin/pveam
fi

step "An enable that fails partway leaves the container confined, reports its progress, and can be repeated"
create 101
start 101
unconfined 101
break_pct snapshot
one_line 'cannot take snapshot agentguard-base: .*out of luck.*done and stay: confine the running container' agentguard enable 101
confined 101

step "A quarantine blocks traffic even if its other steps fail"
gets_through 101 public_host
ok agentguard quarantine 101
says 'warning: could not take snapshot'
blocked 101 public_host
restore $pct
one_line 'agentguard release 101' agentguard disable 101

step "A quarantined state never becomes the base"
ok agentguard enable 101
one_line 'agentguard release 101' agentguard snapshot 101 --base
same "its snapshots" "$(snapshots_of 101)" ''
holds "it is frozen" is_frozen 101

step "A thawed container is frozen again, even if it was thawed while the service was stopped"
ok systemctl stop agentguard
thaw 101
holds "it is thawed" not is_frozen 101
ok systemctl start agentguard
eventually "it is frozen again" is_frozen 101
ok agentguard release 101
sleep 2
holds "it is thawed" not is_frozen 101
ok agentguard enable 101
same "its snapshots" "$(snapshots_of 101)" agentguard-base

if [ "$NODE_KIND" = stand-in ]; then
    step "A quarantine works without quorum, and persists when quorum returns"
    ok mount --internal-only --options remount,ro /etc/pve
    ok agentguard quarantine 101
    blocked 101 public_host
    one_line quorum agentguard release 101
    ok mount --internal-only --options remount,rw /etc/pve
    restart 101
    blocked 101 public_host
    ok agentguard release 101
    gets_through 101 public_host
    ok agentguard snapshots 101 --clear --yes
    ok agentguard snapshot 101 --base
fi

step "The old base is deleted only after the storage has proved that it can take a new snapshot"
break_pct snapshot
changes_nothing one_line 'out of luck' agentguard snapshot 101 --base --yes
restore $pct

step "On ZFS, a rollback deletes newer snapshots only if all of them are agentguard's"
stop 101
ok agentguard snapshot 101
ours=$(snapshots_of 101 | grep -o 'agentguard-manual-[0-9-]*')
ok pct snapshot 101 theirs
# A mock: the base gains a volume on ZFS, which `zfs` lists and which is gone before pct would need it.
printf '\nzfspool: tank\n\tpool tank/guests\n\tcontent rootdir\n' >>/etc/pve/storage.cfg
config=$(sed '/^\[agentguard-base\]/,$ { 0,/^rootfs:/ s|^rootfs:|mp0: tank:subvol-101-disk-1,mp=/data\n&| }' /etc/pve/lxc/101.conf)
echo "$config" >/etc/pve/lxc/101.conf
cat >/usr/sbin/zfs <<'MOCK'
#!/bin/bash
[ "${*: -1}" = tank/guests/subvol-101-disk-1 ] && sed 's|^|tank/guests/subvol-101-disk-1@|' /tmp/zfs-snapshots
MOCK
chmod +x /usr/sbin/zfs
printf '%s\n' older agentguard-base "$ours" theirs autosnap_daily __replicate_101-0_1__ >/tmp/zfs-snapshots
changes_nothing exits 1 agentguard rollback 101 --yes
says 'these are newer: autosnap_daily, theirs$' 'pct delsnapshot 101' 'zfs destroy'
printf '%s\n' older agentguard-base "$ours" __replicate_101-0_1__ >/tmp/zfs-snapshots
changes_nothing one_line "newer snapshots deleted: $ours.*add --yes" agentguard rollback 101
# shellcheck disable=SC2016 # the mock expands it
replace $pct 'config=$(grep -v "^mp0: tank" /etc/pve/lxc/101.conf); echo "$config" >/etc/pve/lxc/101.conf; exec /tmp/pct "$@"'
ok agentguard rollback 101 --yes
says "done: delete snapshot $ours" 'is back at agentguard-base'
restore $pct
same "its snapshots" "$(snapshots_of 101)" 'agentguard-base theirs'
