# shellcheck shell=bash
# Helpers that reconfigure the LAN's DHCP server. Source this file after all.sh.

has_ended_process() { [ ! -d "/proc/$1" ]; }

# dhcp_server OPTION...: restarts the router's dnsmasq. The pool and the renewal time are kept
# unless specified.
dhcp_server() {
    local old usual=('--dhcp-range=192.168.10.100,192.168.10.199,2m')
    [[ $* != *--dhcp-range* ]] || usual=()
    [[ $* == *option:T1* ]] || usual+=('--dhcp-option=option:T1,4')
    old=$(cat /run/node/dnsmasq-router.pid)
    kill "$old"
    eventually "the old DHCP server has ended" has_ended_process "$old"
    ok ip netns exec router dnsmasq --conf-file=/dev/null --user=root --no-resolv --no-hosts \
        --addn-hosts=/etc/node/records --local=/#/ --local-ttl=5 --pid-file=/run/node/dnsmasq-router.pid \
        --log-queries --log-facility=/var/log/node/dnsmasq-router.log \
        --dhcp-authoritative --no-ping --dhcp-leasefile=/var/lib/node/leases "${usual[@]}" "$@"
}

# Turns the LAN host into a second router, such as a VPN gateway or a filtering appliance.
lanhost_routes() {
    ok ip netns exec lanhost sysctl -qw net.ipv4.ip_forward=1 \
        net.ipv4.conf.all.send_redirects=0 net.ipv4.conf.eth0.send_redirects=0
}
