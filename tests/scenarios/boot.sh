#!/bin/bash
# Reboots the node, and checks that a container that needs the service starts with the other guests.
# shellcheck source=lib/all.sh
. "$(dirname "$0")/lib/all.sh"
# shellcheck source=lib/service.sh
. "$(dirname "$0")/lib/service.sh"

if [ "$NODE_BOOT" = 2 ]; then
    step "The guests waited for the service"
    ok journalctl --no-pager --boot --unit pve-guests --output cat
    says 'CT 101 may start'
    omits 'not running'
    await_boot 101
    await_confined 101
    fetches 101 http://www.example.org
    is_denied 101 www.example.net
    exit
fi

policy <<<$'[defaults]\negress = "allowlist"\ndomains = ["www.example.org"]'
create 101
guard 101

step "Without the service, the start reports that the service is not running"
ok systemctl stop agentguard
attempt pct start 101
says 'not running'

# Proxmox starts its guests from a unit with this name. The service is delayed, so that it cannot
# start first by chance.
cat >/etc/systemd/system/pve-guests.service <<'UNIT'
[Unit]
Wants=pve-cluster.service
After=pve-cluster.service node-network.service lxc.service
[Service]
Type=oneshot
RemainAfterExit=yes
ExecStart=pct start 101
[Install]
WantedBy=multi-user.target
UNIT
mkdir /etc/systemd/system/agentguard.service.d
printf '[Service]\nExecStartPre=sleep 10\n' >/etc/systemd/system/agentguard.service.d/slow.conf
ok systemctl enable pve-guests
reboot_node
