#!/bin/bash
# Checks that `status`, `doctor` and the start log match the state of the kernel.
# shellcheck source=lib/all.sh
. "$(dirname "$0")/lib/all.sh"
# shellcheck source=lib/admin.sh
. "$(dirname "$0")/lib/admin.sh"
# shellcheck source=lib/service.sh
. "$(dirname "$0")/lib/service.sh"

step "status shows a static address and a leased address"
create 101
create 102 --net0 name=eth0,bridge=vmbr0,ip=dhcp
ok agentguard enable 101 102
start 102
lease=$(address_of 102)
ok agentguard status --json
json ".containers | map(.addresses) == [[\"192.168.10.51\"], [\"$lease\"]]"
ok agentguard status
says '^101 .* 192.168.10.51 +-$' "^102 .* $lease +-\$"

step "With the firewall enabled but its daemon stopped, there is no second layer"
ok systemctl stop pve-firewall
printf '[OPTIONS]\nenable: 1\n' >$cluster_fw
start 101
says "without Proxmox's layer: .*not loaded"
holds "status says so" status_says 101 '.proxmox_layer_off | any(test("not loaded"))'
exits 1 agentguard doctor --json
found layer-not-loaded
ok systemctl start pve-firewall
eventually "the layer is on" status_says 101 '.proxmox_layer_off == []'
stop 101
start 101
omits "without Proxmox's layer"

step "With the nftables back end, status checks the tables of proxmox-firewall"
ok systemctl stop pve-firewall
install -D /bin/true /usr/libexec/proxmox/proxmox-firewall
printf '[OPTIONS]\nnftables: 1\n' >/etc/pve/nodes/pve1/host.fw
holds "without tables the layer is off" status_says 101 '.proxmox_layer_off | any(test("not loaded"))'
# A mock of what proxmox-firewall loads, for CT 101 only.
ok nft 'table bridge proxmox-firewall-guests {
    chain guest-101-out { }
    map vm-map-out { typeof iifname : verdict; elements = { "veth101i0" : goto guest-101-out }; }
}'
holds "it is on for CT 101" status_says 101 '.proxmox_layer_off == []'
holds "it is off for CT 102" status_says 102 '.proxmox_layer_off | any(test("rules for net0"))'
ok agentguard doctor --json
found proxmox-layer-off '.message | test("CT 102")'
rm /etc/pve/nodes/pve1/host.fw $cluster_fw

step "firewall=1 behind NAT without a conntrack zone is reported"
ok sysctl net.bridge.bridge-nf-call-iptables=1
create 103 --net0 name=eth0,bridge=vmbr1,ip=10.77.0.53/24,gw=10.77.0.1,firewall=1
ok agentguard enable 103
says 'warning: net0 has firewall=1 behind .* NAT' 'zone 1'
ok agentguard check 103 --json
found nat '.severity == "warn"'
exits 1 agentguard doctor --json
found nat
