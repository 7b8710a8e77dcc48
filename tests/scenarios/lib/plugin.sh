# shellcheck shell=bash disable=SC2034,SC2154 # scenarios use the names; checks.sh has $out
# Helpers for the scenarios that test the Proxmox plugin. Source this file after all.sh.
#
# On Proxmox's own code, requests go through pveproxy. On the stand-in, `call-api` handles them.

api_url=https://127.0.0.1:8006/api2/json
api_password=made-up-password
declare -A api_headers=()

install_plugin() {
    if [ "$NODE_KIND" = proxmox ]; then
        apt_get install /root/plugin.deb
    else
        ok dpkg --install --force-depends /root/plugin.deb
    fi
}

web_ui_is_up() { curl --silent --fail --insecure --max-time 10 --output /dev/null https://127.0.0.1:8006/; }

# Replaces the test network's mock on port 8006 with Proxmox's daemons.
start_web_ui() {
    local pid
    for pid in $(ss -Hltnp 'sport = 8006' | grep -oP '"socat",pid=\K\d+'); do kill "$pid"; done
    ok pvecm updatecerts --silent
    ok systemctl enable --now pvedaemon pveproxy pvestatd
    eventually "pveproxy answers" web_ui_is_up
}

# log_in USER: gets a ticket for the user's later requests.
log_in() {
    api_headers[$1]=$(curl --silent --show-error --fail --insecure --max-time 60 --data "username=$1&password=$api_password" $api_url/access/ticket |
        jq --raw-output '.data | "Cookie: PVEAuthCookie=\(.ticket)\nCSRFPreventionToken: \(.CSRFPreventionToken)"')
    holds "$1 can log in" test -n "${api_headers[$1]}"
}

# Adds a user without rights, an auditor, the owner of CT 101, an administrator, and an API token of
# that administrator with rights on all containers only. ProxmoxApi.pm has the same table.
add_api_users() {
    local name token
    [ "$NODE_KIND" = proxmox ] || return 0
    for name in nobody auditor owner admin; do ok pveum user add $name@pve --password $api_password; done
    ok pveum acl modify / --users auditor@pve --roles PVEAuditor
    ok pveum acl modify /vms/101 --users owner@pve --roles PVEVMAdmin
    ok pveum acl modify / --users admin@pve --roles Administrator
    token=$(pveum user token add admin@pve terraform --output-format json | jq --raw-output .value)
    ok pveum acl modify /vms --tokens 'admin@pve!terraform' --roles PVEVMAdmin
    api_headers['admin@pve!terraform']="Authorization: PVEAPIToken=admin@pve!terraform=$token"
    for name in nobody auditor owner admin; do log_in $name@pve; done
}

# request WHO METHOD PATH [NAME=VALUE...]: sends a request below /nodes/pve1, and sets $code and $out.
# WHO is a user's name without the realm, or `token`. A leading ~ stands for CT 101's routes.
request() {
    local user=$1@pve path=${3/#\~/lxc/101/agentguard} pair data=() response
    [ "$1" != token ] || user='admin@pve!terraform'
    if [ "$NODE_KIND" = proxmox ]; then
        for pair in "${@:4}"; do data+=(--data-urlencode "$pair"); done
        [ "$2" != GET ] || data+=(--get)
        response=$(curl --silent --insecure --max-time 60 --request "$2" --header @- "${data[@]}" \
            --write-out '\n%{http_code}' "$api_url/nodes/pve1/$path" <<<"${api_headers[$user]}")
    else
        response=$(perl -T /opt/tests/scenarios/lib/call-api "$user" "$2" "$path" "${@:4}" 2>/dev/null)
    fi
    code=${response##*$'\n'} out=${response%$'\n'*}
    echo "$* -> $code ${out:0:300}"
}

# responds CODE WHO METHOD PATH [NAME=VALUE...]
responds() {
    request "${@:2}"
    same "the status of: ${*:2}" "$code" "$1"
}

read_task_log() {
    out=$(cat "$(find /var/log/node /var/log/pve/tasks -name "$upid" 2>/dev/null)")
    grep -q '^TASK ' <<<"$out"
}

# Waits for the task that the last request started. Sets $upid, and $out to the task's log.
await_task() {
    upid=$(jq --raw-output .data <<<"$out")
    eventually "the task $upid has ended" read_task_log
    echo "  ${out//$'\n'/$'\n'  }"
}

# performs WHO METHOD PATH [NAME=VALUE...]: asserts that the request starts a task that succeeds.
performs() {
    responds 200 "$@"
    await_task
    says '^TASK OK'
}
