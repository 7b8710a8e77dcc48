#!/bin/bash
# Tests the plugin's API routes, and the privileges that each needs.
# needs: plugin
# slow: 30 s
# shellcheck disable=SC2016,SC2088 # the guest expands its own code; `request` expands ~
# shellcheck source=lib/all.sh
. "$(dirname "$0")/lib/all.sh"
# shellcheck source=lib/admin.sh
. "$(dirname "$0")/lib/admin.sh"
# shellcheck source=lib/plugin.sh
. "$(dirname "$0")/lib/plugin.sh"

install_plugin
[ "$NODE_KIND" = stand-in ] || start_web_ui
create 101
create 102
add_api_users
start 101

step "An API token guards a container, and the log says who asked"
gets_through 101 lan_http
responds 200 token GET '~'
json '.data == {guarded: false}'
responds 200 token GET '~/check'
json '.data.verdict == "start"'
performs token POST '~/enable'
says 'CT 101 is guarded'
blocked 101 lan_http
responds 200 auditor GET '~'
json '.data | .guarded and .kernel == "confined" and .egress == "internet"'
responds 200 auditor GET '~/log' kind=policy
json '.data | length > 0 and all(.kind == "policy") and any(.user == "admin@pve!terraform")'
ok agentguard log 101
says 'requested by admin@pve!terraform'

step "A denied target is pending until it is allowed"
is_pending() { request owner GET '~/pending' && jq --exit-status '.data | any(.target == "192.168.10.20:80/tcp" and .lan)' <<<"$out"; }
eventually "the target is pending" is_pending
performs admin POST '~/allow' target=http://192.168.10.20 for=1h
gets_through 101 lan_http
holds "it is no longer pending" not is_pending
responds 200 owner GET '~/policy'
json '.data.entries | any(.entry == "192.168.10.20:80/tcp" and .kind == "lan" and .expires > now + 3000)'
performs owner POST '~/revoke' target=192.168.10.20:80/tcp
blocked 101 lan_http

step "A run's command needs VM.Console, on the run's own container"
ok agentguard enable 102
ok agentguard run 101 --ip 192.168.10.70/24 -- printf 'private-word \033[2J<b>\n'
for path in runs log pending; do
    responds 200 auditor GET "~/$path"
    omits private-word
done
responds 200 owner GET '~/log' kind=run
says private-word
responds 200 owner GET '~/runs/1/output'
json '.data.text | test("private-word") and (test("\u001b") | not)'
responds 500 token GET lxc/102/agentguard/runs/1
responds 500 token GET lxc/102/agentguard/runs/1/output
responds 403 owner GET lxc/102/agentguard
responds 200 owner GET agentguard
json '[.data[].vmid] == [101]'
responds 200 nobody GET agentguard
json '.data == []'

step "A comparison's result goes only to the user who asked"
ok agentguard exec 101 -- sh -c 'touch "/root/private
TASK OK"'
performs owner POST '~/diff'
omits private
responds 200 owner GET '~/diff' "upid=$upid"
json '.data.files | any(.path | startswith("/root/private"))'
responds 400 admin GET '~/diff' "upid=$upid"

step "Invalid parameters are refused at their field, and none becomes an option"
ok agentguard set profile.waived --waive 'dev0: /dev/kfd'
while read -r field method path parameters; do
    # shellcheck disable=SC2086 # one word per parameter
    changes_nothing responds 400 admin "$method" "$path" $parameters
    json ".errors | keys == [\"$field\"]"
done <<'TABLE'
target    POST ~/allow
target    POST ~/allow     target=--inbound=3000
target    POST ~/revoke    target=--help
target    POST ~/allow     target=@nonesuch
for       POST ~/allow     target=example.org for=soon
inbound   POST ~/allow     target=example.org inbound=--yes
target    GET  ~/entry     target=10.0.0.1/24
name      POST ~/rollback  name=--help
from      POST ~/diff      from=--all
ping      POST ~/verify    ping=--help
egress    PUT  ~/policy    egress=open domains=example.org
allow     PUT  ~/policy    egress=none allow=example.org
profile   PUT  ~/policy    profile=waived
profile   POST ~/enable    profile=waived
delete    PUT  ~/policy    delete=egress,deny
waive     PUT  ~/policy    waive=x
chain     PUT  ~/policy    chain=local:snippets/x
secrets   PUT  ~/policy    secrets=x
TABLE
performs admin PUT '~/policy' egress=allowlist domains=example.org,@claude inbound=
responds 200 auditor GET '~/policy'
json '.data | .egress == "allowlist" and [.entries[].entry] == ["example.org", "@claude"] and .profiles == ["claude", "codex"]'
performs admin PUT '~/policy' delete=egress,domains,inbound

step "The owner cannot end a quarantine, not even by editing the mark or by a rollback"
performs owner POST '~/quarantine'
responds 403 owner POST '~/release'
ok sed -i 's/ quarantine=1//' /etc/pve/firewall/101.fw
responds 200 owner GET '~'
json .data.quarantined
eventually "the service has restored the mark" grep -q quarantine=1 /etc/pve/firewall/101.fw
for action in enable rollback; do
    responds 200 owner POST "~/$action"
    await_task
    responds 200 owner GET '~'
    json .data.quarantined
done
performs admin POST '~/release'
responds 200 owner GET '~'
json '.data.quarantined | not'

step "Each route admits exactly the users that it should"
# The wrapper records each call, and turns changes into dry runs, so that all requests meet the same state.
replace /usr/sbin/agentguard '[ "$1" = --json ] || exec "$0.real" "$@"
echo "$*" >>/root/calls
action=$2 && shift 2
case $action in
internal | doctor) ;;
verify) [ $# -gt 1 ] || set -- "$@" '"${verify_targets[*]}"' ;;
*) set -- --dry-run "$@" ;;
esac
exec "$0.real" --json "$action" "$@"'
targets='ping=198.51.100.10 name=www.example.org lan=192.168.10.20:80 router=192.168.10.1'
table="\
nobody,auditor,owner,token,admin  GET  agentguard
admin                             GET  agentguard/doctor
auditor,owner,token,admin         GET  ~
auditor,owner,token,admin         GET  ~/check
auditor,owner,token,admin         GET  ~/log
auditor,owner,token,admin         GET  ~/pending
auditor,owner,token,admin         GET  ~/policy
auditor,owner,token,admin         GET  ~/runs
owner,token,admin                 GET  ~/runs/1
owner,token,admin                 GET  ~/runs/1/output
owner,token,admin                 POST ~/diff
owner,token,admin                 GET  ~/diff        upid=UPID
owner,token,admin                 POST ~/verify
admin                             POST ~/verify      $targets
owner,token,admin                 POST ~/quarantine
owner,token,admin                 POST ~/revoke      inbound=22
owner,token,admin                 POST ~/rollback
owner,token,admin                 POST ~/enable
admin                             POST ~/enable      profile=claude
admin                             GET  ~/entry       target=example.org
admin                             POST ~/allow       target=example.org
admin                             POST ~/dismiss     target=example.org
admin                             POST ~/release
admin                             POST ~/disable
admin                             PUT  ~/policy      egress=internet"
declare -A last_task=()
while read -r admitted method path parameters; do
    for who in nobody auditor owner token admin; do
        : >/root/calls
        read -ra words <<<"${parameters/UPID/${last_task[$who]:-none}}"
        if [[ ,$admitted, != *,$who,* ]]; then
            responds 403 $who "$method" "$path" "${words[@]}"
            same "calls of agentguard" "$(cat /root/calls)" ''
            continue
        fi
        responds 200 $who "$method" "$path" "${words[@]}"
        [ "$method" != GET ] || continue
        await_task
        last_task[$who]=$upid
        holds "the task called agentguard" test -s /root/calls
    done
done <<<"$table"
restore /usr/sbin/agentguard
holds "the table has every route" diff <(/opt/tests/scenarios/lib/call-api routes | sort) \
    <(awk '{ print $2, $3 }' <<<"$table" | sed 's|runs/1|runs/{run}|' | sort --unique)

step "A hung agentguard delays one request, and later ones fail immediately"
replace /usr/sbin/agentguard 'echo called >>/root/calls; exec sleep 100'
: >/root/calls
for path in '~' '~/log' agentguard; do responds 503 admin GET $path; done
same "calls of agentguard" "$(cat /root/calls)" called
restore /usr/sbin/agentguard
touch --date '1 minute ago' /run/agentguard-plugin/timeout
responds 200 admin GET '~'
