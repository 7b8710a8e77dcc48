#!/bin/bash
# Probes for leaks from a container that uses DHCP.
# shellcheck source=lib/all.sh
. "$(dirname "$0")/lib/all.sh"

close_every_leak name=eth0,bridge=vmbr0,ip=dhcp

step "The container renews its lease, and stays confined"
address=$(address_of 101)
arrivals watch router renewal "ip saddr $address ip daddr 192.168.10.1 udp dport 67"
arrivals watch 101 renewed "ip daddr $address udp dport 68"
renewed() { [ "$(arrivals count router renewal)" -gt 0 ] && [ "$(arrivals count 101 renewed)" -gt 0 ]; }
eventually "a renewal was sent and answered" renewed
same "the address" "$(address_of 101)" "$address"
confined 101

step "verify waits for the lease"
stop 101
ok pct start 101
verify 0 101

step "verify waits for the resolver, which a DHCP client writes after the route"
restart 101
resolv_conf=/proc/$(lxc-info --pid --no-humanize --name 101)/root/etc/resolv.conf
resolvers=$(cat "$resolv_conf")
: >"$resolv_conf"
{ sleep 1.5 && echo "$resolvers" >"$resolv_conf"; } &
verify 0 101
wait $!

step "The container gets a lease again after a reboot from inside"
reboot_inside 101
confined 101
