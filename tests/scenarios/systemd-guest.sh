#!/bin/bash
# Checks that a Debian guest with systemd-networkd and systemd-resolved is online, confined, and
# causes no log noise.
# slow: 45 s
# shellcheck source=lib/all.sh
. "$(dirname "$0")/lib/all.sh"
# shellcheck source=lib/service.sh
. "$(dirname "$0")/lib/service.sh"

# Only resolved's stub knows the name _gateway.
is_online_through_resolved() {
    inside 101 'cat /etc/resolv.conf; getent hosts _gateway'
    says 'nameserver 127.0.0.53' '^192.168.10.1 '
    fetches 101 https://www.example.org/
    inside 101 'resolvectl query www.example.org'
    says 198.51.100.10
}

# Checks the log after the guest's own background traffic, and the lookups that sudo, sshd and apt
# make.
log_is_quiet() {
    # shellcheck disable=SC2016 # the guest expands it
    inside 101 'getent hosts $(hostname) 192.168.10.20 198.51.100.10; resolvectl query --type SRV _https._tcp.www.example.org'
    sleep 8
    ok agentguard log 101
    says ' start '
    omits '^\S+ \S+ +(lookup|flood|resolver) '
    omits '^\S+ \S+ +blocked '
}

policy <<<$'[container.101]\nsnapshots = "off"'
flavour=systemd create 101 --net0 name=eth0,bridge=vmbr0,ip=dhcp --features nesting=1
# On Proxmox's own code, the services that do not run as root could not enter /.
ok chmod 755 /srv/pool/images/101/*
guard 101

step "The guest is online, and its log has no noise"
start 101
is_online_through_resolved
log_is_quiet
stop 101
policy <<<$'[container.101]\nsnapshots = "off"\negress = "allowlist"\ndomains = ["www.example.org"]'
start 101
is_online_through_resolved
log_is_quiet

step "The queries that systemd-resolved forwards are filtered"
inside 101 'resolvectl query api.example.org'
says 'not found'
log_shows 101 'lookup +api.example.org .*allow 101 api.example.org'
holds "the name did not leave the node" not upstream_saw api.example.org

step "The LAN is open only without the guard"
ok agentguard disable 101
reaches 101 lanhost 192.168.10.20:80
for egress in internet allowlist; do
    policy <<<$'[container.101]\nsnapshots = "off"\ndomains = ["www.example.org"]\n'"egress = \"$egress\""
    stop 101
    guard 101
    start 101
    fetches 101 http://www.example.org/
    cannot_reach 101 lanhost 192.168.10.20:80
done
