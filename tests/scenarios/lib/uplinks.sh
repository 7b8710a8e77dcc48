# shellcheck shell=bash disable=SC2034 # scenarios use the list
# Adds a second link from the node to the LAN, for VLANs, bonds and Open vSwitch. The node has no
# address on that link, so agentguard cannot infer the container's network from the node's. Source
# this file after all.sh.

# One probe for each kind of rule, for scenarios in which the full set would take too long.
sample_probes=(lan_http node_ssh broadcast ipv6_dns claim_router forged_address forged_mac public_via_neighbour in_udp)

# uplink DEVICE: adds a NIC to the node. The switch port has the same name.
uplink() {
    # Otherwise, each of the node's bridges on the LAN would answer ARP requests for 192.168.10.5.
    sysctl --quiet --write net.ipv4.conf.all.arp_ignore=1
    ip link add "$1" type veth peer name "$1" netns switch
    ip -n switch link set "$1" up
}

# trunk DEVICE: adds an uplink with the LAN on VLAN 30, the host `vlan40` on VLAN 40, and no
# untagged traffic.
trunk() {
    uplink "$1"
    ip -n switch link add link "$1" name "$1.30" master lan up type vlan id 30
    ip netns add vlan40
    ip -n switch link add link "$1" name eth0 netns vlan40 type vlan id 40
    ip -n vlan40 link set eth0 up
    ip link set "$1" up
}

# bond DEVICE...: creates bond0, with one link active at a time.
bond() {
    local device
    ip link add bond0 type bond mode active-backup miimon 100
    for device; do
        ip link set "$device" down
        ip link set "$device" master bond0
    done
    ip link set bond0 up
}

# bridge_on DEVICE [OPTION...]: creates vmbr2 with DEVICE as its port.
bridge_on() {
    ip link add vmbr2 up type bridge "${@:2}"
    ip link set "$1" master vmbr2 up
}

# static_nic VMID PROPERTIES: prints the netN value of a NIC on vmbr2, with the address that on_lan
# uses.
static_nic() { echo "$(on_lan "$1" | sed s/vmbr0/vmbr2/)${2:+,$2}"; }

master_of() { ip -json link show dev "$1" | jq --raw-output '.[0].master'; }

has_leased_gateway() { quietly jq --exit-status '.plan.nics[0].gateway == "192.168.10.1"' "/run/agentguard/$1.json"; }

await_leased_gateway() { eventually "the router of its lease is the gateway of CT $1" has_leased_gateway "$1"; }
