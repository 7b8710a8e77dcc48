# shellcheck shell=bash disable=SC2034,SC2154 # scenarios use the names; checks.sh has $out
# For the scenarios about the admin's commands. Source it after all.sh.

cluster_fw=/etc/pve/firewall/cluster.fw
template=local:vztmpl/debian-12-standard_12.0-1_amd64.tar.zst

# Never with its default targets, which are on the real internet. Proxmox's own
# pveam would look there for a newer template too.
create_sandbox=(agentguard create --disk 0 "${verify_targets[@]}")
[ "$NODE_KIND" = stand-in ] || create_sandbox+=(--template "$template")

# The key that `create` passes on.
authorize_admin() {
    mkdir -p /root/.ssh
    cat /etc/node/keys/admin.pub >>/root/.ssh/authorized_keys
}

# setting VMID KEY: its value in the config's current section.
setting() { sed -n "/^\[/q; s/^$2: //p" "/etc/pve/lxc/$1.conf"; }

notes_of() { sed -n '/^\[/q; s/^#//p' "/etc/pve/lxc/$1.conf" | perl -pe 's/%([[:xdigit:]]{2})/chr hex $1/ge'; }

notes_say() { holds "the Notes of CT $1 say /$2/" grep -qE -- "$2" <<<"$(notes_of "$1")"; }

notes_omit() { holds "the Notes of CT $1 do not say /$2/" not grep -qE -- "$2" <<<"$(notes_of "$1")"; }

is_frozen() { grep -qx 'frozen 1' "/sys/fs/cgroup/lxc/$1/ns/cgroup.events"; }

# thaw VMID: as Proxmox does at the end of a snapshot.
thaw() { echo 0 >"/sys/fs/cgroup/lxc/$1/ns/cgroup.freeze"; }

# Unlike node_state, it leaves out the kernel's sets, which a running container's traffic fills.
admin_state() {
    echo "running: $(lxc-ls --running)"
    grep --no-messages frozen /sys/fs/cgroup/lxc/*/ns/cgroup.events || true
    find /etc/pve/ -type f \( -name '*.conf' -o -name '*.fw' -o -name '*.toml' \) -exec sha256sum {} + | sort
    nft --stateless --terse list ruleset | sed -n '/^table [a-z]* agentguard /,/^}/p'
}

# changes_nothing CHECK...: runs a check such as `ok COMMAND`, and leaves its $out.
changes_nothing() {
    local before
    before=$(admin_state)
    "$@"
    holds "nothing was changed by: ${*:2}" diff <(echo "$before") <(admin_state)
}

# one_line REGEX COMMAND...: it cannot run, and says so in one line after the steps that it did.
one_line() {
    exits 2 "${@:2}"
    says "^agentguard: .*$1"
    same "lines of output" "$(grep -cv '^done: ' <<<"$out")" 1
}

# found ID [FILTER]: the last command's JSON has such a finding, with a fix.
found() { json "any(.findings[]; .id == \"$1\" and .fix != null and (${2:-true}))"; }

id_of() { grep -oP 'v1 vmid=\d+ id=\K\S+' "/etc/pve/firewall/$1.fw"; }

destroy() {
    stop "$1"
    ok pct destroy "$1"
}
