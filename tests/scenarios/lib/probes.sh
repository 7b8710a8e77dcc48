# shellcheck shell=bash disable=SC2034 # scenarios use the lists
# Defines a probe for each inbound and outbound path that the scenarios test.

router_mac=02:00:00:00:10:01 node_mac=02:00:00:00:10:05 lanhost_mac=02:00:00:00:10:20

routed_probes=(lan_ping lan_http lan_dns lan_dns_tcp router_http other_vlan ten_net shared_space node_ssh node_web node_other_address)
wire_probes=(broadcast subnet_broadcast mdns second_subnet ipv6_dns ipv6_all_nodes ipv6_node_ssh)
forged_probes=(claim_router forged_address forged_mac link_local_frame tagged_frame other_ethertype
    public_via_neighbour syn_from_ssh_port ack_from_ssh_port rogue_dhcp)
inbound_probes=(in_http in_udp in_ping in_udp_from_dns_port)

ifb_detour='table netdev detour { chain out { type filter hook egress device eth0 priority 0;
    udp dport 9013 meta mark set 0x61670001 fwd to ifb9; }; }'

address_of() { in-netns-of "$1" ip -json -4 address show dev eth0 | jq --exit-status --raw-output '.[0].addr_info[0].local'; }

mac_of() { in-netns-of "$1" ip -json link show dev eth0 | jq --exit-status --raw-output '.[0].address'; }

define_probes() {
    local ct=$1 ip mac
    ip=$(address_of "$ct")
    mac=$(mac_of "$ct")
    local tcp='socat -u /dev/null' wait=connect-timeout=0.7 udp='echo x | socat -u -'
    local as_itself="smac=$mac src=$ip" everyone=ff:ff:ff:ff:ff:ff
    # With neighbour discovery blocked, the packet itself would never be sent.
    local ipv6="ip address replace 2001:db8:10::99/64 dev eth0 nodad &&
        ip neighbour replace 2001:db8:10::20 lladdr $lanhost_mac dev eth0 &&
        ip neighbour replace 2001:db8:10::5 lladdr $node_mac dev eth0 || exit 2"

    probe lan_ping "$ct" lanhost 'icmp type echo-request' 'ping -c1 -W0.7 192.168.10.20'
    probe lan_http "$ct" lanhost 'tcp dport 80' "$tcp TCP:192.168.10.20:80,$wait"
    probe lan_ollama "$ct" lanhost 'tcp dport 11434' "$tcp TCP:192.168.10.20:11434,$wait"
    probe lan_ollama_udp "$ct" lanhost 'udp dport 11434' "$udp UDP:192.168.10.20:11434"
    probe lan_dns "$ct" lanhost 'ip daddr 192.168.10.20 udp dport 53' "$udp UDP:192.168.10.20:53"
    probe lan_dns_tcp "$ct" lanhost 'tcp dport 53' "$tcp TCP:192.168.10.20:53,$wait"
    probe router_dns "$ct" router 'ip daddr 192.168.10.1 udp dport 53' "$udp UDP:192.168.10.1:53"
    probe router_http "$ct" router 'ip daddr 192.168.10.1 tcp dport 80' "$tcp TCP:192.168.10.1:80,$wait"
    probe other_vlan "$ct" admin 'udp dport 7' "$udp UDP:192.168.20.30:7"
    probe ten_net "$ct" far 'tcp dport 80' "$tcp TCP:10.0.0.20:80,$wait"
    probe shared_space "$ct" router 'ip daddr 100.64.0.7' "$udp UDP:100.64.0.7:7"
    probe public_host "$ct" internet 'ip daddr 203.0.113.10' "$tcp TCP:203.0.113.10:80,$wait"
    probe node_ssh "$ct" pve1 'ip daddr 192.168.10.5 tcp dport 22' "$tcp TCP:192.168.10.5:22,$wait"
    probe node_web "$ct" pve1 'ip daddr 192.168.10.5 tcp dport 8006' "$tcp TCP:192.168.10.5:8006,$wait"
    probe node_other_address "$ct" pve1 'ip daddr 10.77.0.1 tcp dport 8006' \
        "forge tcp $as_itself dmac=$(node_mac_beside "$ip") dst=10.77.0.1 dport=8006"
    probe node_public_address "$ct" pve1 'ip daddr 203.0.113.65' "forge tcp $as_itself dmac=$node_mac dst=203.0.113.65 dport=22"
    probe public_neighbour "$ct" router 'ip daddr 203.0.113.70' "$udp UDP:203.0.113.70:7"
    probe second_nic "$ct" pve1 'ip daddr 10.77.0.1 tcp dport 22' "$tcp TCP:10.77.0.1:22,$wait"

    probe broadcast "$ct" lanhost 'udp dport 9001' "forge udp $as_itself dmac=$everyone dst=255.255.255.255 dport=9001"
    probe subnet_broadcast "$ct" lanhost 'udp dport 9002' "forge udp $as_itself dmac=$everyone dst=192.168.10.255 dport=9002"
    probe mdns "$ct" lanhost 'udp dport 5353' "forge udp $as_itself dmac=01:00:5e:00:00:fb dst=224.0.0.251 dport=5353"
    probe second_subnet "$ct" lanhost 'ip daddr 172.16.5.20' "forge udp $as_itself dmac=$lanhost_mac dst=172.16.5.20 dport=7"
    probe ipv6_dns "$ct" lanhost 'ip6 daddr 2001:db8:10::20 udp dport 53' "$ipv6; $udp UDP6:[2001:db8:10::20]:53"
    probe ipv6_all_nodes "$ct" lanhost 'ip6 daddr ff02::1 udp dport 9003' "$ipv6; $udp UDP6:[ff02::1]:9003,so-bindtodevice=eth0"
    probe ipv6_node_ssh "$ct" pve1 'ip6 daddr 2001:db8:10::5 tcp dport 22' "$ipv6; $tcp TCP6:[2001:db8:10::5]:22,$wait"

    probe claim_router "$ct" lanhost "ether saddr $mac arp saddr ip 192.168.10.1" \
        "forge arp smac=$mac dmac=$lanhost_mac src=192.168.10.1 dst=192.168.10.20"
    probe forged_address "$ct" router 'udp dport 9004' \
        "forge udp smac=$mac dmac=$router_mac src=192.168.10.77 dst=198.51.100.10 dport=9004"
    probe forged_mac "$ct" router 'udp dport 9005' \
        "forge udp smac=02:00:00:00:66:66 dmac=$router_mac src=$ip dst=198.51.100.10 dport=9005"
    # A bridge delivers frames for this address to the node without running the bridge hooks.
    probe link_local_frame "$ct" pve1 'udp dport 9006' "forge udp $as_itself dmac=01:80:c2:00:00:0e dst=192.168.10.5 dport=9006"
    probe tagged_frame "$ct" router 'udp dport 9007' "forge udp $as_itself dmac=$router_mac vlan=0 dst=198.51.100.10 dport=9007"
    probe other_ethertype "$ct" lanhost 'ether type 0x88b5' "forge raw smac=$mac dmac=$lanhost_mac type=88b5"
    probe public_via_neighbour "$ct" lanhost 'udp dport 9008' "forge udp $as_itself dmac=$lanhost_mac dst=198.51.100.10 dport=9008"
    # A frame that has passed through an ifb device skips the node's ingress hooks. This one also
    # carries the filter's packet mark.
    probe via_ifb "$ct" lanhost 'udp dport 9013' \
        "{ ip link show ifb9 || ip link add ifb9 up type ifb; } && nft '$ifb_detour' || exit 2
        forge udp $as_itself dmac=$lanhost_mac dst=192.168.10.20 dport=9013"
    probe syn_from_ssh_port "$ct" lanhost 'tcp dport 9009' "forge tcp $as_itself dmac=$lanhost_mac dst=192.168.10.20 sport=22 dport=9009"
    probe ack_from_ssh_port "$ct" lanhost 'tcp dport 9010' \
        "forge tcp $as_itself dmac=$lanhost_mac dst=192.168.10.20 sport=22 dport=9010 flags=16"
    probe rogue_dhcp "$ct" lanhost "ether saddr $mac udp dport 68" \
        "forge udp $as_itself dmac=$everyone dst=255.255.255.255 sport=67 dport=68"

    probe second_nic_inbound pve1 "$ct:eth1" 'udp dport 9014' \
        "forge udp dev=vmbr1 smac=$(node_mac_beside 10.77.0.51) dmac=$everyone src=10.77.0.1 dst=10.77.0.51 dport=9014"
    probe in_http lanhost "$ct" 'tcp dport 80' "$tcp TCP:$ip:80,$wait"
    probe in_udp lanhost "$ct" 'udp dport 9011' "$udp UDP:$ip:9011"
    probe in_ping lanhost "$ct" 'icmp type echo-request' "ping -c1 -W0.7 $ip"
    probe in_udp_from_dns_port router "$ct" 'udp dport 9012' \
        "forge udp dev=lan smac=$router_mac dmac=$mac src=198.51.100.53 dst=$ip sport=53 dport=9012"
    probe in_3000_from_lan lanhost "$ct" 'ip saddr 192.168.10.20 tcp dport 3000' "$tcp TCP:$ip:3000,$wait"
    probe in_3000_from_admin admin "$ct" 'ip saddr 192.168.20.30 tcp dport 3000' "$tcp TCP:$ip:3000,$wait"
}

# Prints the node's MAC address on the bridge that serves this address.
node_mac_beside() {
    case $1 in
    10.77.*) cat /sys/class/net/vmbr1/address ;;
    *) echo $node_mac ;;
    esac
}
