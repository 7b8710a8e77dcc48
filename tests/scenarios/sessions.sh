#!/bin/bash
# Tests connections to inbound ports, including many connections, idle connections and large
# replies.
# shellcheck source=lib/all.sh
. "$(dirname "$0")/lib/all.sh"
# shellcheck source=lib/service.sh
. "$(dirname "$0")/lib/service.sh"

ticks() { wc -l <"/tmp/$1"; }
has_ticked() { [ "$(ticks "$1")" -gt "$2" ]; }
keeps_ticking() { eventually "the session $1 goes on" has_ticked "$1" $(($(ticks "$1") + 10)); }
remembered() { nft --json list set netdev agentguard c101_peers | jq '[.nftables[].set.elem // empty | .[]] | length'; }
remembers_few() { [ "$(remembered)" -le 5 ]; }
is_copied() { [ "$(jq length /run/agentguard/101.sessions)" = "$1" ]; }

# listen NAME: an SSH session whose client never speaks first.
listen() {
    : >"/tmp/$1"
    ip netns exec admin ssh -n root@192.168.10.51 'while echo tick; do sleep 0.1; done' >>"/tmp/$1" 2>&1 &
    keeps_ticking "$1"
}

policy <<<$'[defaults]\nsnapshots = "off"\ninbound = [22, "3000-3009", "5000/udp"]'
create 101
start 101
unconfined 101

step "A session survives enable, and a repair"
listen older
ok agentguard enable 101 --yes
confined 101
keeps_ticking older
listen newer
eventually "the service has a copy of both" is_copied 2
ok nft flush ruleset
await_confined 101
keeps_ticking older
keeps_ticking newer

step "A ruleset that is saved during a session loads again"
listen newest
nft list ruleset >/tmp/saved.nft
ok nft 'flush ruleset; include "/tmp/saved.nft"'
await_confined 101
keeps_ticking newest

step "Closed connections are forgotten, whichever side closes them"
# shellcheck disable=SC2016 # Perl's variables
in-netns-of 101 perl -MIO::Socket::INET -e '$s = IO::Socket::INET->new(LocalPort => 3000, Listen => 128);
    while ($c = $s->accept) { print $c "hello\n"; <$c>; close $c }' &
eventually "it listens" quietly ip netns exec lanhost socat -u /dev/null TCP:192.168.10.51:3000
# shellcheck disable=SC2016
ok ip netns exec lanhost perl -MIO::Socket::INET -MSocket -e 'for my $n (1 .. 900) {
    my $c = IO::Socket::INET->new("192.168.10.51:3000") or die; <$c> eq "hello\n" or die;
    if ($n % 3 == 1) { print $c "bye\n"; <$c> }
    if ($n % 3 == 2) { setsockopt $c, SOL_SOCKET, SO_LINGER, pack "ii", 1, 0 } }'
eventually "only the open ones are remembered" remembers_few
keeps_ticking older

step "A fragmented UDP reply"
in-netns-of 101 socat UDP-RECVFROM:5000,fork PIPE &
is_echoed() { [ "$(head -c 3000 /dev/zero | ip netns exec admin socat -t1 - UDP:192.168.10.51:5000 | wc -c)" = 3000 ]; }
eventually "all of it comes back" is_echoed

step "When the connection table is full, SSH still works, and the admin is notified"
# shellcheck disable=SC2016
fill() { ok ip netns exec lanhost perl -MSocket -e 'for my $from (@ARGV) { for (20000 .. 55000) { socket my $s, PF_INET, SOCK_DGRAM, 0;
    bind $s, pack_sockaddr_in($_, inet_aton $from); send $s, "x", 0, pack_sockaddr_in(5000, inet_aton "192.168.10.51") } }' "$@"; }
kill $!
ip -n lanhost address add 192.168.10.21/24 dev eth0
fill 192.168.10.20 192.168.10.21
ok ip netns exec admin ssh -n root@192.168.10.51 true
log_shows 101 'full +x[0-9]+ .*inbound connections'
ok agentguard status
says 'inbound connections was full'

step "A full table of UDP flows is also reported, and a restart empties it"
# shellcheck disable=SC2016
ok in-netns-of 101 perl -MSocket -e 'for (1 .. 4) { socket my $s, PF_INET, SOCK_DGRAM, 0; push @open, $s;
    send $s, "x", 0, pack_sockaddr_in($_, inet_aton "203.0.113.10") for 20000 .. 39999 }'
log_shows 101 'full +x[0-9]+ .*UDP flows'
attempt agentguard doctor
says 'UDP flows was full' 'pct reboot 101'
ok pct reboot 101
attempt agentguard doctor
omits 'was full'

step "A client receives its reply through a different NIC than the one that it connected to"
create 102 --net1 name=eth1,bridge=vmbr1,ip=10.77.0.52/24
ip -n lanhost route add 10.77.0.0/24 via 192.168.10.5
start 102
greets() { [[ $(ip netns exec lanhost socat -T1 -u TCP:10.77.0.52:22,connect-timeout=3 -) == SSH* ]]; }
borrows() { in-netns-of 102 socat -u - UDP:198.51.100.10:7,bind=10.77.0.52 <<<hello; }
arrivals watch router borrowed 'ip saddr 10.77.0.52'
eventually "it greets without the guard" greets
borrows
same "packets from the other NIC's address" "$(arrivals count router borrowed)" 1
guard 102
restart 102
eventually "it greets" greets
borrows
same "such packets that are no answer" "$(arrivals count router borrowed)" 1
log_shows 102 'the address of net1, that left by net0'
