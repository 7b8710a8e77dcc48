# shellcheck shell=bash disable=SC2034,SC2154 # scenarios use the names; checks.sh has $out
# Helpers for the scenarios that test the admin commands. Source this file after all.sh.

cluster_fw=/etc/pve/firewall/cluster.fw
template=local:vztmpl/debian-12-standard_12.0-1_amd64.tar.zst

# Always pass explicit targets, because the defaults are on the real internet. On Proxmox's own
# code, also name the template, or pveam would look for a newer one online.
create_sandbox=(agentguard create --disk 0 "${verify_targets[@]}")
[ "$NODE_KIND" = stand-in ] || create_sandbox+=(--template "$template")

# Authorizes the admin's SSH key on the node. `create` copies it into new containers.
authorize_admin() {
    mkdir -p /root/.ssh
    cat /etc/node/keys/admin.pub >>/root/.ssh/authorized_keys
}

# setting VMID KEY: prints the value of the key in the current section of the config.
setting() { sed -n "/^\[/q; s/^$2: //p" "/etc/pve/lxc/$1.conf"; }

notes_of() { sed -n '/^\[/q; s/^#//p' "/etc/pve/lxc/$1.conf" | perl -pe 's/%([[:xdigit:]]{2})/chr hex $1/ge'; }

notes_say() { holds "the Notes of CT $1 say /$2/" grep -qE -- "$2" <<<"$(notes_of "$1")"; }

notes_omit() { holds "the Notes of CT $1 do not say /$2/" not grep -qE -- "$2" <<<"$(notes_of "$1")"; }

is_frozen() { grep -qx 'frozen 1' "/sys/fs/cgroup/lxc/$1/ns/cgroup.events"; }

# thaw VMID: unfreezes the container, as Proxmox does at the end of a snapshot.
thaw() { echo 0 >"/sys/fs/cgroup/lxc/$1/ns/cgroup.freeze"; }

# Prints the state that admin commands change. Set elements are omitted, because traffic adds to
# them.
admin_state() {
    echo "running: $(lxc-ls --running)"
    grep --no-messages frozen /sys/fs/cgroup/lxc/*/ns/cgroup.events || true
    find /etc/pve/ -type f \( -name '*.conf' -o -name '*.fw' -o -name '*.toml' \) -exec sha256sum {} + | sort
    nft --stateless --terse list ruleset | sed -n '/^table [a-z]* agentguard /,/^}/p'
}

# changes_nothing CHECK...: runs a check such as `ok COMMAND`, and asserts that the state is
# unchanged. Preserves $out.
changes_nothing() {
    local before
    before=$(admin_state)
    "$@"
    holds "nothing was changed by: ${*:2}" diff <(echo "$before") <(admin_state)
}

# one_line REGEX COMMAND...: asserts that the command exits with status 2, and prints a one-line
# error after any completed steps.
one_line() {
    exits 2 "${@:2}"
    says "^agentguard: .*$1"
    same "lines of output" "$(grep -cv '^done: ' <<<"$out")" 1
}

# found ID [FILTER]: asserts that the last command's JSON contains a matching finding with a fix.
found() { json "any(.findings[]; .id == \"$1\" and .fix != null and (${2:-true}))"; }

id_of() { grep -oP 'v1 vmid=\d+ id=\K\S+' "/etc/pve/firewall/$1.fw"; }

destroy() {
    stop "$1"
    ok pct destroy "$1"
}

# Adds the template local:vztmpl/scripted.tar.zst, whose apt-get, npm and agents are scripts.
add_scripted_template() {
    local tree cache=/var/lib/vz/template/cache
    tree=$(mktemp -d)
    tar --extract --file $cache/debian-12-standard_12.0-1_amd64.tar.zst --directory "$tree"
    cp -r /opt/tests/scenarios/lib/scripted-agent/. "$tree"
    tar --create --zstd --file $cache/scripted.tar.zst --directory "$tree" .
    rm -r "$tree"
}
