# shellcheck shell=bash
# The looks of a cluster: other nodes in /etc/pve, with nothing of Proxmox's behind them.

# cluster_with NAME=ADDRESS...: until `leave_cluster`. Without an address, a node is offline.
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
    # pmxcfs makes this file up, and lets nobody write it.
    mount --bind /run/members /etc/pve/.members
}

leave_cluster() { unmount /etc/pve/.members; }

# plant_guest NODE/KIND/VMID.conf: a guest's config, from standard input.
plant_guest() {
    mkdir -p "/etc/pve/nodes/${1%/*}"
    cat >"/etc/pve/nodes/$1"
    [ "$NODE_KIND" != stand-in ] || perl -MPVE::Cluster -e 'PVE::Cluster::write_vmlist()'
}
