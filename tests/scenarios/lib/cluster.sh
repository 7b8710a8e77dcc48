# shellcheck shell=bash
# Simulates a cluster by adding other nodes to /etc/pve. No Proxmox service runs for them.

# cluster_with NAME=ADDRESS...: adds the nodes until `leave_cluster`. A node without an address is
# offline.
cluster_with() {
    local node list='"pve1": { "id": 1, "online": 1, "ip": "192.168.10.5" }'
    for node; do
        mkdir -p "/etc/pve/nodes/${node%=*}/lxc"
        case $node in
        *=*) list+=", \"${node%=*}\": { \"online\": 1, \"ip\": \"${node#*=}\" }" ;;
        *) list+=", \"$node\": { \"online\": 0 }" ;;
        esac
    done
    echo "{ \"nodename\": \"pve1\", \"version\": 1, \"nodelist\": { $list } }" >/run/members
    # pmxcfs generates this file, and does not allow writes to it.
    mount --bind /run/members /etc/pve/.members
}

leave_cluster() { unmount /etc/pve/.members; }

# plant_guest NODE/KIND/VMID.conf: writes a guest's config from standard input.
plant_guest() {
    mkdir -p "/etc/pve/nodes/${1%/*}"
    cat >"/etc/pve/nodes/$1"
    [ "$NODE_KIND" != stand-in ] || perl -MPVE::Cluster -e 'PVE::Cluster::write_vmlist()'
}
