# shellcheck shell=bash disable=SC2034 # scenarios use the list
# A second way from the node to the LAN, for VLANs, bonds and Open vSwitch. Source it after all.sh.
# The node has no address there, so its own network tells agentguard nothing about a container's.

# One probe for each kind of rule, where all of them would take long.
sample_probes=(lan_http node_ssh broadcast ipv6_dns claim_router forged_address forged_mac public_via_neighbour in_udp)

# uplink DEVICE: a NIC of the node. The switch's port has the same name.
uplink() {
    # Or each of the node's bridges on the LAN would answer for 192.168.10.5.
    sysctl --quiet --write net.ipv4.conf.all.arp_ignore=1
    ip link add "$1" type veth peer name "$1" netns switch
    ip -n switch link set "$1" up
}

# trunk DEVICE: an uplink with the LAN as VLAN 30, the host `vlan40` on VLAN 40, and nothing untagged.
trunk() {
    uplink "$1"
    ip -n switch link add link "$1" name "$1.30" master lan up type vlan id 30
    ip netns add vlan40
    ip -n switch link add link "$1" name eth0 netns vlan40 type vlan id 40
    ip -n vlan40 link set eth0 up
    ip link set "$1" up
}

# bond DEVICE...: bond0, of which one link is active at a time.
bond() {
    local device
    ip link add bond0 type bond mode active-backup miimon 100
    for device; do
        ip link set "$device" down
        ip link set "$device" master bond0
    done
    ip link set bond0 up
}

# bridge_on DEVICE [OPTION...]: vmbr2.
bridge_on() {
    ip link add vmbr2 up type bridge "${@:2}"
    ip link set "$1" master vmbr2 up
}

# static_nic VMID PROPERTIES: on_lan's address, on vmbr2.
static_nic() { echo "$(on_lan "$1" | sed s/vmbr0/vmbr2/)${2:+,$2}"; }

master_of() { ip -json link show dev "$1" | jq --raw-output '.[0].master'; }

has_leased_gateway() { quietly jq --exit-status '.plan.nics[0].gateway == "192.168.10.1"' "/run/agentguard/$1.json"; }

await_leased_gateway() { eventually "the router of its lease is the gateway of CT $1" has_leased_gateway "$1"; }
