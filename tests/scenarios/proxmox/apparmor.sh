#!/bin/bash
# shellcheck disable=SC2154 # lib/ sets them
# Tests AppArmor. The container runs under Proxmox's profile, and the LXC hooks run under that of
# lxc-start.
# needs: vm
# shellcheck source=../lib/all.sh
. "$(dirname "$0")/../lib/all.sh"
# shellcheck source=../lib/service.sh
. "$(dirname "$0")/../lib/service.sh"

profile_of() { cat "/proc/$1/attr/current"; }

runs_under_its_profile() {
    local init
    init=$(init_of 101)
    holds "its init has Proxmox's profile" grep -E '^lxc-101_.*\(enforce\)$' <<<"$(profile_of "$init")"
    same "the profile of its monitor" "$(profile_of "$(ps -o ppid= "$init" | tr -d ' ')")" '/usr/bin/lxc-start (enforce)'
}

create 101 --net0 name=eth0,bridge=vmbr0,ip=dhcp
start 101
unconfined 101
reaches 101 internet 203.0.113.10:80
stop 101

step "A guarded start takes its snapshot, and the profile is enforced"
policy <<<$'[container.101]\negress = "allowlist"\ndomains = ["*.example.org"]'
guard 101
start 101
says 'CT 101 is confined'
same "its snapshots" "$(snapshots_of 101)" agentguard-base
runs_under_its_profile
# nsenter gives the container's root without its profile.
mount_devpts='mkdir -p /mnt && mount -t devpts devpts /mnt && umount /mnt'
ok nsenter --target "$(init_of 101)" --all sh -c "$mount_devpts"
inside 101 "$mount_devpts"
says 'permission denied|read-only'

step "The filter, the service's resolver and verify work"
fetches 101 https://www.example.org/
blocked 101 "${everyday_probes[@]}"
is_denied 101 www.example.com
cannot_reach 101 internet 203.0.113.10:80
verify 0 101

step "After a reboot from inside, LXC's hook alone loads the rules"
ok agentguard set 101 --reset
ok systemctl stop agentguard
delete_rules
reboot_inside 101
runs_under_its_profile
confined 101

step "AppArmor has denied agentguard nothing"
ok sh -c 'dmesg | grep apparmor='
says 'apparmor="DENIED".*devpts'
holds "no denial is of agentguard or nft" not grep -E 'apparmor="DENIED".*(agentguard|comm="nft")' <<<"$out"
