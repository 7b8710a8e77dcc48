# shellcheck shell=bash disable=SC2154 # checks.sh has $out, and containers.sh $policy_file
# Helpers for the scenarios that apply the fixes that findings suggest. Source this file after
# admin.sh.

config=/etc/pve/lxc/101.conf
guest_fw=/etc/pve/firewall/101.fw
restored_files=("$config" "$guest_fw" "$policy_file" "$policy_history" "$cluster_fw" /etc/pve/nodes/pve1/host.fw
    /etc/pve/storage.cfg)

# Saves the current files as the starting state of each `advice` case.
save_files() {
    local file
    rm -rf /tmp/saved
    mkdir /tmp/saved
    for file in "${restored_files[@]}"; do [ ! -e "$file" ] || cp "$file" /tmp/saved; done
}

restore_files() {
    local file saved
    for file in "${restored_files[@]}"; do
        saved=/tmp/saved/${file##*/}
        if [ -e "$saved" ]; then cat "$saved" >"$file"; else rm -f "$file"; fi
    done
}

# edit FILE SED-SCRIPT
edit() {
    local text
    text=$(sed "$2" "$1")
    echo "$text" >"$1"
}

# has LINE...: adds the lines to the config of CT 101, replacing any ordinary key of the same name.
has() {
    local line
    for line; do
        [[ $line == lxc.* ]] || edit $config "0,/^\[/ { /^${line%%:*}:/d }"
        edit $config "1i $line"
    done
}

# appended LINE: appends the line to the config, as a helper script would.
appended() { echo "$1" >>$config; }

# section LINE...: sets the policy of CT 101.
section() { printf '%s\n' '[container.101]' "$@" | policy; }

rule() { edit $guest_fw "/^\[RULES\]/a $1"; }

# findings_of ID REPORT...: prints the matching findings as a JSON list. Other output goes to
# standard error.
findings_of() {
    { agentguard "${@:2}" --json </dev/null || true; } |
        jq --exit-status --arg id "$1" 'select(has("findings")) | [.findings[] | select(.id == $id)]'
}

# A line of a fix contains a command if it starts with one, or if one follows a colon.
commands_in() {
    local programs='agentguard|iptables|mkdir|pct|rmdir|sed|systemctl|vzdump'
    jq --raw-output ".[0].fix | split(\"\n\")[] | capture(\"(^|: )(?<command>($programs) .*)\").command" <<<"$1"
}

# is_gone SEVERITY ID REPORT...
# shellcheck disable=SC2016 # jq expands it
is_gone() { findings_of "${@:2}" | quietly jq --exit-status --null-input --arg was "$1" 'input | all(.severity != $was)'; }

# advice ID SETUP [REPORT...]: tests one finding. The shell code SETUP must cause finding ID in the
# output of `agentguard REPORT` (default: `check 101`). Each command in the fix is run at a
# terminal, and must resolve the finding. With only=REGEX, only the matching commands are run.
advice() {
    local id=$1 setup=$2 report=("${@:3}") way=0 ways=(unknown) findings
    [ ${#report[@]} != 0 ] || report=(check 101)
    step "$id: $setup"
    while [ $way -lt ${#ways[@]} ]; do
        eval "$setup"
        findings=$(findings_of "$id" "${report[@]}") || abort "no report from: agentguard ${report[*]}"
        [ "$findings" != '[]' ] || abort "no finding $id from: agentguard ${report[*]}"
        mapfile -t ways < <(commands_in "$findings" | grep -E -- "${only:-.}")
        [ ${#ways[@]} -gt $way ] || abort "no command in the fix of: $findings"
        # shellcheck disable=SC2016 # the inner shell expands it
        ok bash -c 'echo y | SHELL=/bin/bash script --quiet --return --command "$0" /dev/null' "${ways[$way]}"
        eventually "the finding $id is gone" is_gone "$(jq --raw-output '.[0].severity' <<<"$findings")" "$id" "${report[@]}"
        restore_files
        way=$((way + 1))
    done
}
