# shellcheck shell=bash
# Helpers that create, start and stop containers, and inspect the resulting state of the node.

policy_file=/etc/pve/agentguard.toml
# shellcheck disable=SC2034 # scenarios use it
policy_history=/etc/pve/priv/agentguard-policy-history.json

# on_lan VMID: prints the netN value of a NIC on the LAN. CT 101 is 192.168.10.51, CT 102 is .52,
# and so on.
on_lan() { echo "name=eth0,bridge=vmbr0,ip=192.168.10.$(($1 - 50))/24,gw=192.168.10.1"; }

# create VMID [OPTION VALUE]...: creates a container. By default it is unprivileged, on btrfs and on
# the LAN. With flavour=systemd, it uses the Debian template with systemd.
create() {
    local vmid=$1 key arguments=()
    local -A options=([--unprivileged]=1 [--rootfs]=pool:0 [--hostname]=ct$1 [--net0]=$(on_lan "$1"))
    shift
    while [ $# -gt 0 ]; do
        options[$1]=$2
        shift 2
    done
    for key in "${!options[@]}"; do arguments+=("$key" "${options[$key]}"); done
    ok pct create "$vmid" "local:vztmpl/debian-12-${flavour:-standard}_12.0-1_amd64.tar.zst" "${arguments[@]}"
}

guard() { ok pct set "$1" --hookscript local:snippets/agentguard; }

# Writes the policy file from standard input.
policy() { tee $policy_file | sed 's/^/  agentguard.toml: /'; }

init_of() { lxc-info --name "$1" --pid --no-humanize 2>/dev/null; }

has_booted() {
    local pid
    pid=$(init_of "$1") && [ -n "$pid" ] && [ "$pid" != "${2:-}" ] && [ -e "/proc/$pid/root/run/booted" ]
}

is_down() { [[ $(systemctl is-active "pve-container@$1") =~ ^(inactive|failed)$ ]] && [ -z "$(init_of "$1")" ]; }

await_boot() { eventually "CT $1 has booted and configured its network" has_booted "$@"; }

# Starts the container and waits for it to boot. Stores the task log in $out.
start() {
    ok pct start "$1"
    await_boot "$1"
}

stop() {
    ok pct stop "$1"
    eventually "CT $1 is down" is_down "$1"
}

restart() {
    stop "$1"
    start "$1"
}

# from_inside VMID reboot|poweroff: runs the command in the container. Its status is ignored,
# because it may be killed with the container.
from_inside() {
    echo "\$ pct exec $1 -- $2"
    timeout 60 pct exec "$1" -- "$2" </dev/null || true
}

reboot_inside() {
    local old
    old=$(init_of "$1")
    from_inside "$1" reboot
    await_boot "$1" "$old"
}

# refused VMID REGEX...: asserts that the start fails, the task log gives the reason, and no lock
# remains.
refused() {
    fails pct start "$1"
    says agentguard "${@:2}"
    eventually "CT $1 is down" is_down "$1"
    nothing_locked "$1"
}

nothing_locked() {
    holds "CT $1 has no lock or unfinished snapshot" not grep -aE '^(lock|snapstate):' "/etc/pve/lxc/$1.conf"
    holds "the config lock is free" flock --wait 5 "/run/lock/lxc/pve-config-$1.lock" true
    same "firewall locks" "$(find /etc/pve/priv/lock -name 'firewall-*')" ''
    same "temporary files in /etc/pve" "$(find /etc/pve/ -name '*tmp*')" ''
}

# Prints a summary that changes whenever a guest's config, a firewall file or agentguard's rules
# change.
node_state() {
    find /etc/pve/firewall /etc/pve/nodes -type f \( -name '*.conf' -o -name '*.fw' \) -exec sha256sum {} + | sort
    # Omit set elements, because the traffic of a running container can add to them at any time.
    kernel_rules --terse
    nft list map bridge agentguard from_ct 2>/dev/null || true
}

# shellcheck disable=SC2120 # the options are optional
kernel_rules() { nft --stateless "$@" list ruleset | sed -n '/^table [a-z]* agentguard /,/^}/p'; }

delete_rules() { ok nft "$(nft list tables | sed -n 's/^table .* agentguard$/delete &/p')"; }

# Removes the interlock as well, so that the running containers are open.
remove_filter() {
    ok rm -rf /sys/fs/bpf/agentguard
    delete_rules
    # The kernel releases the interlock asynchronously.
    sleep 1
}

has_rules() { grep -q "veth$1i0" <<<"$(kernel_rules)"; }

snapshots_of() { pct listsnapshot "$1" | grep -oP -- '-> \K\S+' | sed '/^current$/d' | sort | paste -sd' '; }

in_syslog() { grep -aqiE -- "$1" <<<"$(journalctl --identifier agentguard --output cat)"; }

logged() { eventually "syslog says /$1/" in_syslog "$1"; }

# replace PROGRAM SHELL-CODE: substitutes a script until `restore PROGRAM`. The original is kept as
# PROGRAM.real.
replace() {
    [ -e "$1.real" ] || mv "$1" "$1.real"
    printf '#!/bin/sh\n%s\n' "$2" >"$1"
    chmod +x "$1"
}

restore() { mv "$1.real" "$1"; }

# Retries, because the service or the post-stop hook of a refused start may briefly hold a file
# open.
unmount() { eventually "nothing holds $1" umount "$1"; }

apt_get() { ok env DEBIAN_FRONTEND=noninteractive apt-get --yes --quiet "$@"; }

# Always pass these to `verify`, because its default targets are on the real internet.
verify_targets=(--ping 198.51.100.10 --name www.example.org --https-port 443 --lan 192.168.10.20:80 --router 192.168.10.1)

# verify STATUS VMID [OPTION]...
verify() { exits "$1" agentguard verify "$2" "${verify_targets[@]}" "${@:3}"; }
