#!/bin/bash
# No LAN packet passes between a container's first instruction and its last.
# shellcheck source=lib/all.sh
. "$(dirname "$0")/lib/all.sh"

counted() { [ "$(arrivals count "$1" flood)" -gt "$2" ]; }

# The internet's count shows that the flood runs in this life of the container.
flooding() { eventually "the flood reaches the internet" counted internet "$(arrivals count internet flood)"; }

step "The guest floods the LAN and the internet as soon as init runs"
create 101
start 101
pct exec 101 -- sh -c 'cat >/etc/rc.early; chmod +x /etc/rc.early' <<SCRIPT
#!/bin/sh
ip link set eth0 up
ip address add 192.168.10.51/24 dev eth0
ip route add default via 192.168.10.1
ip neighbour replace 192.168.10.20 lladdr $lanhost_mac dev eth0
ping -q -i 0.002 198.51.100.10 &
exec ping -q -i 0.002 192.168.10.20
SCRIPT
arrivals watch lanhost flood icmp type echo-request
arrivals watch internet flood icmp type echo-request
restart 101
flooding
eventually "the flood reaches the LAN" counted lanhost 0
stop 101

step "Guarded, through every kind of start and stop"
guard 101
arrivals watch lanhost flood icmp type echo-request
start 101
flooding
reboot_inside 101
flooding
ok pct reboot 101
flooding
ok pct shutdown 101
eventually "CT 101 is down" is_down 101
start 101
flooding
from_inside 101 poweroff
eventually "CT 101 is down" is_down 101
ok systemctl start pve-container@101
flooding
stop 101
same "packets at the LAN host" "$(arrivals count lanhost flood)" 0
