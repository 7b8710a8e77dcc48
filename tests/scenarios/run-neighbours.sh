#!/bin/bash
# Checks that the copies made by runs follow their source's policy, and do not exhaust DHCP leases
# or storage.
# slow: 45 s
# shellcheck disable=SC2016 # the guest expands it
# shellcheck source=lib/all.sh
. "$(dirname "$0")/lib/all.sh"
# shellcheck source=lib/admin.sh
. "$(dirname "$0")/lib/admin.sh"
# shellcheck source=lib/service.sh
. "$(dirname "$0")/lib/service.sh"
# shellcheck source=lib/copies.sh
. "$(dirname "$0")/lib/copies.sh"
# shellcheck source=lib/runs.sh
. "$(dirname "$0")/lib/runs.sh"
# shellcheck source=lib/api.sh
. "$(dirname "$0")/lib/api.sh"

serve_apis
sandbox 101
set_secret anthropic made-up
ok agentguard set 101 --secrets anthropic --allow 192.168.10.20:11434
ok agentguard clone 101 110
start 110

step "allow, revoke and set apply to a run's copy immediately, but not to a clone"
begin --allow 192.168.10.20:80
reaches 100 lanhost 192.168.10.20:11434
reaches 100 lanhost 192.168.10.20:80
ok agentguard revoke 101 192.168.10.20:11434
says 'CT 100, the copy of run 1'
cannot_reach 100 lanhost 192.168.10.20:11434
reaches 110 lanhost 192.168.10.20:11434
ok agentguard allow 101 192.168.10.20:7
says 'CT 100'
reaches 100 lanhost 192.168.10.20:7
asks 100 https://api.anthropic.com/v1/messages
server_saw made-up
ok agentguard set 101 --secrets ''
says 'CT 100'
asks 100 https://api.anthropic.com/v1/messages
server_missed made-up

step "The run's own --allow lasts until it is revoked on the source"
reaches 100 lanhost 192.168.10.20:80
ok agentguard revoke 101 192.168.10.20:80
cannot_reach 100 lanhost 192.168.10.20:80

step "The service also applies a manual edit to the copy"
sed -i '/^\[container.101\]/,/^\[/s/192.168.10.20:7/192.168.10.20:8/' $policy_file
eventually "the copy has the edit" status_says 100 '.doors == ["192.168.10.20:8"]'
cannot_reach 100 lanhost 192.168.10.20:7

step "A quarantine applies to the copy, but a release does not"
reaches 100 internet 198.51.100.10:80
ok agentguard quarantine 101
says 'quarantine CT 100'
ended 125
cannot_reach 100 internet 198.51.100.10:80
ok agentguard release 101
says 'agentguard release 100'
ok agentguard release 100
ok agentguard destroy 100 --yes
ok agentguard destroy 110 --yes

leases() { wc -l </var/lib/node/leases; }

step "Copies reuse their leases, with dhclient and with systemd-networkd"
flavour=systemd create 120 --net0 name=eth0,bridge=vmbr0,ip=dhcp --features nesting=1 --hookscript local:snippets/agentguard
ok chmod 755 /srv/pool/images/120/*
ok agentguard snapshot 120 --base
ok agentguard run 120 -- true
before=$(leases)
for _ in 1 2; do ok agentguard run 120 -- true; done
holds "the router has no more leases than before" test "$(leases)" -le "$before"

step "A run waits until the guest has mounted /tmp and started its services"
guest_root=$(echo /srv/pool/images/120/*.subvol)
echo 'tmpfs /tmp tmpfs x-systemd.requires=slow.service' >>"$guest_root/etc/fstab"
printf '[Unit]\nDefaultDependencies=no\n[Service]\nType=oneshot\nExecStart=/bin/sleep 6\n' >"$guest_root/etc/systemd/system/slow.service"
printf '[Service]\nType=oneshot\nExecStart=/bin/sh -c "sleep 4; touch /run/database"\n' >"$guest_root/etc/systemd/system/database.service"
ln -s ../database.service "$guest_root/etc/systemd/system/multi-user.target.wants/"
new_base 120
mkdir /root/app
ok agentguard run 120 --copy /root/app:/tmp/app -- sh -c 'stat --file-system --format %T .; ls /run/database'
says '^tmpfs$' '^/run/database$'
omits 'not finished booting'
ok agentguard destroy 120 --yes

step "A killed run's lease is reused too"
begin
kill -KILL $runner
eventually "the service has removed the copy" no_run_is_active
before=$(leases)
for _ in 1 2; do ok agentguard run 101 -- true; done
holds "the router has no more leases than before" test "$(leases)" -le "$before"

mebibytes() { df --block-size=1M --output="$1" /srv/pool | tail -n 1; }

step "A copy needs free space in addition to the other copies, and a subvolume counts with its used size"
in_guest 101 'head -c 209715200 /dev/zero >/root/data; sync'
new_base 101
# The space of the destroyed copies must be free before it is measured.
for subject in filesystem subvolume filesystem; do btrfs --quiet $subject sync /srv/pool >/dev/null; done
fallocate --length "$(($(mebibytes avail) - $(mebibytes size) / 10 - 380))MiB" /srv/pool/ballast
begin --out /srv/work:/root/result
exits 125 agentguard run 101 -- true
says 'not enough free space for another copy.*CT 100'
one_line 'not enough free space for another copy' agentguard clone 101
fallocate --length 250MiB /srv/pool/more-ballast
btrfs --quiet filesystem sync /srv/pool
one_line 'not enough free space for a snapshot' agentguard snapshot 101

step "Destroying the source does not fail the run, and the copy keeps its policy"
ok agentguard destroy 101 --yes
holds "the copy keeps its entry" status_says 100 '.doors == ["192.168.10.20:8"]'
finish 0
same "the work" "$(cat /root/result/file)" hours
