#!/bin/bash
# Tests the fixes that need Proxmox's own tools, and how agentguard reads the state of the Proxmox
# firewall.
# shellcheck disable=SC2016 # `advice` expands its setup
# shellcheck source=../lib/all.sh
. "$(dirname "$0")/../lib/all.sh"
# shellcheck source=../lib/admin.sh
. "$(dirname "$0")/../lib/admin.sh"
# shellcheck source=../lib/advice.sh
. "$(dirname "$0")/../lib/advice.sh"
# shellcheck source=../lib/service.sh
. "$(dirname "$0")/../lib/service.sh"
same "the node's kind" "$NODE_KIND" proxmox

create 101 --unprivileged 0 --mp0 pool:0,mp=/data
start 101
ok pct exec 101 -- sh -c 'echo kept >/data/file'
ok pct shutdown 101
guard 101
# The restore rewrites the config, which must stay so.
restored_files=("$policy_file")
save_files
advice privileged :
start 101
ok pct exec 101 -- cat /data/file
says kept
stop 101

advice raw-key 'has "lxc.mount.auto: proc:rw sys:rw"; ok pct set 101 --cores 1'
ok pct destroy 101
create 101 --rootfs local:0 --net0 name=eth0,bridge=vmbr1,ip=10.77.0.51/24,gw=10.77.0.1,firewall=1
guard 101
only=move-volume advice snapshot :

step "Proxmox's layer is active once its daemon has loaded the container's rules"
printf '[OPTIONS]\nenable: 1\n' >$cluster_fw
start 101
eventually "the layer is on" status_says 101 '.proxmox_layer_off == []'
ok systemctl stop pve-firewall
holds "the layer is off" status_says 101 '.proxmox_layer_off | any(test("not loaded"))'
advice layer-not-loaded : doctor

inside 101 'curl -sS --max-time 3 http://198.51.100.10/'
says 'timed out|timeout'
advice nat :
fetches 101 http://198.51.100.10/
ok iptables -t raw -D PREROUTING -i fwbr+ -j CT --zone 1
advice nic-firewall-off 'ok pct set 101 --net0 "$(setting 101 net0 | sed s/,firewall=1//)"' doctor
eventually "the layer is on" status_says 101 '.proxmox_layer_off == []'
fetches 101 http://198.51.100.10/
