# shellcheck shell=bash disable=SC2034,SC2154 # checks.sh has $out
# Helpers for the scenarios that use `git agentguard` from the host `admin`. Source this file after all.sh.

# The prefix that runs a command on the laptop. The script there is run by $LAPTOP_SHELL.
laptop=(ip netns exec admin env "PATH=/root/laptop:$PATH" GIT_CONFIG_GLOBAL=/root/laptop/gitconfig)
export LAPTOP_SHELL=dash

set_up_laptop() {
    mkdir -p /root/laptop /root/.ssh
    cat /etc/node/keys/admin.pub >>/root/.ssh/authorized_keys
    # shellcheck disable=SC2016 # the wrapper expands it
    printf '#!/bin/sh\nexec $LAPTOP_SHELL /usr/bin/git-agentguard "$@"\n' >/root/laptop/git-agentguard
    chmod +x /root/laptop/git-agentguard
    # The laptop is on another subnet, so a start would otherwise be refused as a lockout.
    ok agentguard datacenter allow 192.168.20.30 --yes
    printf '[user]\nname = "Pat O'\''Neil"\nemail = pat@example.org\n[agentguard]\nhost = root@192.168.10.5\n[init]\ndefaultBranch = main\n' \
        >/root/laptop/gitconfig
    export GIT_CONFIG_GLOBAL=/root/laptop/gitconfig
}

# add_git VMID: copies the node's git into a running container.
add_git() {
    local file files
    mapfile -t files < <(ldd /usr/bin/git | grep -oP '/\S+(?= \(0x)')
    for file in /usr/bin/git "${files[@]}"; do
        # shellcheck disable=SC2016,SC2094 # the guest expands it, and writes its own file
        lxc-attach --name "$1" -- /bin/sh -c '[ -e "$0" ] || { cat >"$0" && chmod 755 "$0"; }' "$file" <"$file"
    done
    ok agentguard exec "$1" -- git --version
}
