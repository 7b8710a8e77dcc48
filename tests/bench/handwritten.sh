#!/bin/bash
# Compares agentguard with a typical hand-written VMID.fw. The Proxmox firewall is enabled for the
# datacenter, the container and the NIC.
# shellcheck source=lib.sh
. "$(dirname "$0")/lib.sh"

same "the node's kind" "$NODE_KIND" proxmox
policy <<<$'[defaults]\nsnapshots = "off"'
declare -A vmids=([handwritten]=101 [agentguard]=102)
probes=("${routed_probes[@]}" "${wire_probes[@]}" "${forged_probes[@]}" "${inbound_probes[@]}")
for vmid in 101 102; do create $vmid --net0 "$(on_lan $vmid),firewall=1"; done
start 101
gets_through 101 "${probes[@]}"
stop 101

is_compiled() { grep -q "veth$1i0-OUT" <<<"$(iptables-save)"; }
mkdir -p /etc/pve/firewall /var/lib/vz/snippets
echo $'[OPTIONS]\nenable: 1' >/etc/pve/firewall/cluster.fw
cat /opt/tests/fixtures/handwritten.fw >/etc/pve/firewall/101.fw
guard 102
for name in handwritten agentguard; do
    vmid=${vmids[$name]} leaks=()
    start "$vmid"
    eventually "Proxmox has loaded its file" is_compiled "$vmid"
    send_probes "$vmid" "${probes[@]}"
    for probe in "${probes[@]}"; do [ "${arrived[$probe]}" = 0 ] || leaks+=("$probe"); done
    result "$name: probes that get through, of ${#probes[@]}" ${#leaks[@]}
    [ ${#leaks[@]} = 0 ] || echo "result:   ${leaks[*]}"
    inside "$vmid" 'dig +short +tcp +tries=1 +time=1 www.example.org'
    result "$name: DNS over TCP" "$([ "$out" = 198.51.100.10 ] && echo works || echo broken)"
    # Use a new source port each time, because the Proxmox firewall accepts established flows.
    pct exec "$vmid" -- sh -c 'cat >/etc/rc.early; chmod +x /etc/rc.early' <<'SCRIPT'
#!/bin/bash
while :; do echo 2>/dev/null >/dev/udp/192.168.10.20/9; sleep 0.01; done
SCRIPT
    stop "$vmid"
done

# Measures the milliseconds between the first and the last datagram that the LAN host receives
# during the command and the following 12 s.
open_for() {
    # shellcheck disable=SC2016 # Perl's variables
    ip netns exec lanhost perl -MIO::Socket::INET -MTime::HiRes=time -e '
        my ($socket, $first, $last) = (IO::Socket::INET->new(LocalPort => 9, Proto => "udp"), 0, 0);
        $SIG{TERM} = sub { printf "%d\n", 1000 * ($last - $first); exit };
        while ($socket->recv(my $data, 9)) { $last = time; $first ||= $last }' >>"/tmp/series.$1" &
    local listener=$!
    "${@:2}"
    sleep 12
    kill $listener
    wait $listener
}

# shellcheck disable=SC2016 # the script's own argument
printf '#!/bin/sh\n[ "$2" != pre-start ] || cat /opt/tests/fixtures/handwritten.fw >/etc/pve/firewall/101.fw\n' >/var/lib/vz/snippets/own
chmod +x /var/lib/vz/snippets/own
ok pct set 101 --hookscript local:snippets/own

flush_both() { iptables --flush && ebtables --flush && delete_rules_if_any; }
delete_rules_if_any() { [ -z "$(kernel_rules)" ] || delete_rules; }

once() {
    local vmid=${vmids[$1]}
    rm "/etc/pve/firewall/$vmid.fw"
    eventually "Proxmox has dropped its rules" not is_compiled "$vmid"
    # Start at a random point in the daemon's ten-second cycle.
    sleep $((RANDOM % 10))
    open_for "start-$1" start "$vmid"
    sleep $((RANDOM % 10))
    open_for "flush-$1" flush_both
    stop "$vmid"
}
interleave 7 once handwritten agentguard
for name in handwritten agentguard; do
    for what in start flush; do
        result "$name: LAN open at a $what, ms (of $(sort -n "/tmp/series.$what-$name" | paste -sd' '))" "$(median "$what-$name")"
    done
done
