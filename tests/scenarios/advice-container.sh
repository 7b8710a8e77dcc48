#!/bin/bash
# Checks that every command suggested by a finding about a container resolves that finding.
# slow: 180 s
# shellcheck disable=SC2016,SC2034 # `advice` expands its setup
# shellcheck source=lib/all.sh
. "$(dirname "$0")/lib/all.sh"
# shellcheck source=lib/admin.sh
. "$(dirname "$0")/lib/admin.sh"
# shellcheck source=lib/advice.sh
. "$(dirname "$0")/lib/advice.sh"

create 101
ok agentguard enable 101
save_files
nic=$(setting 101 net0)
dhcp=name=eth0,bridge=vmbr0,hwaddr=BC:24:11:00:01:01,ip=dhcp
stranger='id = "101-00000000000f"'

a_copy() {
    policy <<<$'[container.100]\negress = "none"'
    edit $guest_fw 's/vmid=101 id=101/vmid=100 id=100/'
}

has_own_hookscript() {
    install /bin/true /var/lib/vz/snippets/mine
    has 'hookscript: local:snippets/mine'
}

with_nftables() {
    install -D /bin/true /usr/libexec/proxmox/proxmox-firewall
    printf '[OPTIONS]\nnftables: 1\n' >/etc/pve/nodes/pve1/host.fw
}

# Isolation
advice apparmor 'has "lxc.apparmor.profile: unconfined"'
advice bind-mount 'has "mp0: /srv,mp=/srv"'
advice bind-mount 'has "lxc.mount.entry: /dev/net/tun dev/net/tun none bind,create=file"'
advice capabilities 'has "lxc.cap.drop:"'
advice device 'has "dev0: /dev/null"'
advice device 'has "lxc.cgroup2.devices.allow = c 226:* rwm"'
advice feature 'has "features: fuse=1,mount=nfs;cifs"'
advice hook "has \"lxc.hook.mount: sh -c 'echo \\\"\\\$HOME\\\"'\""
advice host-managed 'has "net0: $dhcp,host-managed=1"'
advice host-managed 'has "net0: $nic,host-managed=1,ip6=dhcp"'
advice idmap-root 'has "lxc.idmap: u 0 0 65536" "lxc.idmap: g 0 0 65536"'
advice idmap-user 'has "lxc.idmap: u 1000 1000 1"'
advice idmap-volume 'has "mp0: $(setting 101 rootfs),mp=/data,idmap=passthrough"'
advice include 'has "lxc.include: /etc/lxc/more.conf"'
advice malformed 'has "lxc.idmap: u 0"'
advice namespace 'has "lxc.namespace.share.net: 1"'
advice raw-key 'has "lxc.mount.auto: proc:rw sys:rw"'
advice raw-network 'has "lxc.net.1.type: macvlan"'
advice seccomp 'has "lxc.seccomp.profile:"'

# Snapshots
advice snapshot 'has "mp0: /srv,mp=/srv"'
advice snapshot 'has "lock: backup"'
advice snapshot-line 'appended "lxc.cgroup2.devices.allow: c 10:200 rwm"'
advice snapshot-line 'appended "lxc.tty.max: 1"' doctor
only='^(sed|agentguard)' advice device 'appended "dev0: /dev/null"' rollback 101 --dry-run

# The policy and its ownership
advice chain 'section "chain = \"local:snippets/gone\""'
advice chain 'printf "[defaults]\nchain = \"local:snippets/gone\"\n" | policy'
advice clone a_copy
advice doubtful-entry 'section "public = [\"192.168.10.0/25\"]"'
advice earlier-section 'section "$stranger"'
advice hostname 'section "hostname = \"other\""'
only='--delete' advice policy 'section "alow = []"'
advice mark 'edit $guest_fw "s/ v1 / v9 /"'
advice mark-only 'edit $config "0,/^hookscript:/ { /^hookscript:/d }"'
advice unguarded 'rm $guest_fw; edit $config "0,/^hookscript:/ { /^hookscript:/d }"'
advice unguarded 'rm $guest_fw; has_own_hookscript'
advice unknown-owner 'section "$stranger"; edit $guest_fw "s/egress=internet/egress=none/"'

# The network
advice domains-idle 'section "domains = [\"www.example.org\"]"'
advice ipv6 'has "net0: $nic,ip6=2001:db8:10::51/64,gw6=2001:db8:10::1"'
advice nic 'has "net1: name=eth1,bridge=vmbr0"'
advice no-address 'has "net0: ${dhcp/=dhcp/=manual}"'
advice door-to-node 'ok agentguard allow 101 192.168.10.5:22'
advice guest-firewall-off 'edit $guest_fw "s/^enable: 1/enable: 0/"' doctor
advice lockout 'policy <<<"admins = [\"192.168.20.30\"]"'
advice lockout-partial 'policy <<<"admins = [\"192.168.20.30\"]"; printf "[RULES]\nIN ACCEPT -p tcp -dport 22\n" >$cluster_fw'
advice nic-firewall-off 'has "net0: ${nic/,firewall=1}"' doctor
advice nic-unreadable 'with_nftables; has "net0: $dhcp"'
advice no-resolver 'has "nameserver: 127.0.0.53"; section "dns = [\"192.168.10.1\"]"'
advice rule-without-effect 'rule "OUT ACCEPT -dest 10.0.0.0/24 -p tcp -dport 80,443 # mine"'
advice rule-without-effect 'rule "IN HTTP(ACCEPT) -source 192.168.10.20"'
advice quarantined 'ok agentguard quarantine 101'

step "Two waivers that are pasted in sequence both apply"
has 'lxc.cgroup2.devices.allow: c 10:200 rwm' 'lxc.mount.entry: /dev/net/tun dev/net/tun none bind,create=file,optional'
exits 1 agentguard check 101
ok bash -ec "$(grep -o 'agentguard set .*' <<<"$out")"
ok agentguard check 101
