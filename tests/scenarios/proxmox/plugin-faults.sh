#!/bin/bash
# Tests that Proxmox keeps working whatever happens to the plugin, and that none of its files change.
# needs: plugin
# shellcheck disable=SC2016,SC2088 # dpkg-query expands its fields, and `request` expands ~
# shellcheck source=../lib/all.sh
. "$(dirname "$0")/../lib/all.sh"
# shellcheck source=../lib/plugin.sh
. "$(dirname "$0")/../lib/plugin.sh"

page() { ok curl --silent --fail --insecure --max-time 30 https://127.0.0.1:8006/; }

route_answers() {
    request admin GET '~'
    [ "$code" = "$1" ]
}

proxmox_works() {
    log_in admin@pve
    responds 200 admin GET lxc/101/config
    ok pct status 101
    same "pct's output" "$out" 'status: stopped'
    page
    says pvemanagerlib.js
}

# Only Proxmox's packages are verified, because a test root omits the documentation of the others.
files_are_unchanged() {
    local packages
    mapfile -t packages < <(dpkg-query --show --showformat '${db:Status-Status} ${Package}\n' | grep -oP '^installed \K.*(pve|proxmox).*')
    ok dpkg --verify pve-manager "${packages[@]}"
    same "the output of dpkg --verify" "$out" ''
}

restart_daemons() {
    ok systemctl restart pvedaemon pveproxy
    eventually "pveproxy answers" web_ui_is_up
}

start_web_ui
create 101
add_api_users
responds 501 admin GET '~'

step "Installing and upgrading take effect without a restart"
for _ in install upgrade; do
    apt_get install --reinstall /root/plugin.deb
    eventually "the routes exist" route_answers 200
    files_are_unchanged
done
proxmox_works
says '/pve2/js/agentguard.js.ver=[0-9]+"'
ok curl --silent --fail --insecure https://127.0.0.1:8006/pve2/js/agentguard.js
ok pvesm status
omits agentguard

step "A hung agentguard occupies the workers only once"
replace /usr/sbin/agentguard 'echo called >>/root/calls; exec sleep 100'
requests=()
for _ in {1..12}; do
    request admin GET '~' &
    requests+=($!)
done
proxmox_works
wait "${requests[@]}"
holds "each of the three workers waited at most once" test "$(wc -l </root/calls)" -le 3
responds 503 admin GET '~'
restore /usr/sbin/agentguard
rm /run/agentguard-plugin/timeout

step "A broken module and a missing script disable only the plugin"
echo 'this is not Perl (' >/usr/share/perl5/PVE/Agentguard/Command.pm
restart_daemons
proxmox_works
responds 501 admin GET '~'
apt_get install --reinstall /root/plugin.deb
eventually "the routes exist" route_answers 200
rm /usr/share/pve-manager/js/agentguard.js
proxmox_works
omits agentguard

step "Removal leaves nothing behind"
apt_get purge agentguard-plugin
eventually "the routes are gone" route_answers 501
files_are_unchanged
restart_daemons
proxmox_works
omits agentguard
