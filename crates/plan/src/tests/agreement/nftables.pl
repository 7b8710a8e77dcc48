# The oracle for firewall files under the nftables back end. proxmox-firewall compiles them, nft loads
# the result into a throwaway network namespace, and real frames are sent through it.

use strict;
use warnings;
use feature 'state';

my $case;

BEGIN {
    *CORE::GLOBAL::time = sub : prototype() { $case ? $case->{now} : CORE::time() };
}

use File::Path qw(make_path);
use Socket qw(AF_INET AF_INET6 SOCK_RAW SOL_SOCKET inet_pton);

# Load these at run time, so that `perl -c` works without Proxmox.
require JSON;
require PVE::Firewall;
require PVE::Tools;

my $PROGRAM = '/usr/libexec/proxmox/proxmox-firewall';
my ($AF_PACKET, $SO_MARK) = (17, 36);
my ($GUEST_MAC, $NODE_MAC, $PEER_MAC) = qw(bc:24:11:00:00:01 02:00:00:00:00:05 02:00:00:00:00:20);
my @NODE_LINKS = qw(vmbr0 vmbr1);
my @BRIDGE_PORTS = qw(veth101i0 veth101i1 fwln101i0 fwln101i1);

$ENV{PATH} = '/usr/sbin:/usr/bin:/sbin:/bin';

-x $PROGRAM or die "NOT RUN: $PROGRAM is not installed\n";
my @version = map { 0 + $_ } qx(dpkg-query --show proxmox-firewall) =~ /\t(\d+)\.(\d+)\.(\d+)/
    or die "NOT RUN: dpkg does not know the version of proxmox-firewall\n";

{
    no warnings qw(redefine once);
    *PVE::Firewall::load_sdn_conf = sub { { ipset => {}, ipset_comments => {} } };
    *PVE::Firewall::local_network = sub { '127.0.0.0/8' };
    *PVE::Cluster::get_config = sub { get("/etc/pve/$_[0]") };
    *PVE::Firewall::syslog = sub { };
}

sub put {
    my ($path, $bytes) = @_;
    open(my $file, '>', $path) or die "cannot write $path: $!\n";
    print {$file} $bytes;
    close($file) or die "cannot write $path: $!\n";
}

sub get { PVE::Tools::file_get_contents($_[0], 1 << 24) }

# Returns whether the command succeeded, its output, and its errors.
sub attempt {
    my ($command, $input) = @_;
    put('/etc/pve/input', $input // '');
    my $output = qx($command </etc/pve/input 2>/etc/pve/errors);
    my $succeeded = $? == 0;
    return ($succeeded, $output, get('/etc/pve/errors'));
}

sub run {
    my ($succeeded, $output, $errors) = attempt(@_);
    die "$_[0]: $errors" if !$succeeded;
    return $output;
}

# Gives the test its own files, hostname and network in new namespaces.
sub isolate {
    my $namespaces = PVE::Tools::CLONE_NEWNS() | PVE::Tools::CLONE_NEWUTS() | PVE::Tools::CLONE_NEWNET();
    PVE::Tools::unshare($namespaces) or die "cannot enter new namespaces: $!\n";
    system(<<'SH') == 0 or die "cannot mount the test's files; the root directory has to be a mount point\n";
set -e
mount --make-rprivate /
mount -t tmpfs case /etc/pve
mount -t tmpfs case /var/lib/pve-firewall
mount -t tmpfs case /run
touch /etc/pve/hosts
mount --bind /etc/pve/hosts /etc/hosts
hostname pve
SH
    make_path(map { "/etc/pve/$_" } qw(bin firewall local/lxc));
    put('/etc/pve/bin/nft', <<'SH');
#!/bin/sh
[ "$1" = -j ] || exec cat >/etc/pve/skeleton
[ ! -e /etc/pve/skeleton ] || exec cat >/etc/pve/commands
cat >/dev/null
exec /usr/sbin/nft --json list chains
SH
    chmod(0755, '/etc/pve/bin/nft');
}

# A frame sent on to-LINK arrives on LINK.
sub build_network {
    for my $setting (qw(ipv4/conf/all/rp_filter ipv4/conf/default/rp_filter netfilter/nf_conntrack_checksum),
        qw(bridge/bridge-nf-call-iptables bridge/bridge-nf-call-ip6tables))
    {
        put("/proc/sys/net/$setting", 0) if -e "/proc/sys/net/$setting";
    }
    my @commands = ('link set lo up', 'link add guests up type bridge');
    push @commands, map { "link add $_ address $NODE_MAC type veth peer name to-$_" } @NODE_LINKS, @BRIDGE_PORTS;
    push @commands, map { ("link set $_ master guests", "link set $_ type bridge_slave learning off") } @BRIDGE_PORTS;
    push @commands, map { ("link set $_ up", "link set to-$_ up") } @NODE_LINKS, @BRIDGE_PORTS;
    push @commands, 'address add 192.168.10.5/24 dev vmbr0', 'address add 2001:db8:10::5/64 dev vmbr0 nodad';
    push @commands, 'address add 10.0.0.5/24 dev vmbr1';
    run('ip -batch -', join("\n", @commands, ''));
    for (my $tries = 0; run('bridge link') =~ /state (?!forwarding)/; $tries++) {
        die "the bridge's ports do not come up\n" if $tries == 10;
        sleep(1);
    }
    return { map { $_->{ifname} => $_->{ifindex} } @{ JSON::decode_json(run('ip -json link')) } };
}

# Records each frame's mark before and after Proxmox's chains, then drops the frame so that no connection starts.
my $OBSERVER = <<'NFT';
table inet observer {
    set sent { type mark; flags dynamic; }
    set arrived { type mark . ifname; flags dynamic; }
    chain before { type filter hook input priority -1000; add @sent { meta mark }; }
    chain after { type filter hook input priority 1000; add @arrived { meta mark . iifname }; drop; }
}
table bridge observer {
    set sent { type mark; flags dynamic; }
    set arrived { type mark . ifname; flags dynamic; }
    chain before { type filter hook prerouting priority -1000; add @sent { meta mark }; }
    chain after { type filter hook postrouting priority 1000; add @arrived { meta mark . oifname }; drop; }
}
NFT

# Not every kernel can track connections, reject or name the bridge in a bridge table.
# The first packet of a connection gets the same verdict without these rules, because a drop follows the rejects.
sub portable_skeleton {
    my ($node, $guests) = split(/^(?=table bridge )/m, $_[0]);
    return $node . ($guests =~ s/^.*\b(ct state|reject with|ibrname)\b.*$//mgr);
}

sub sets_connection_mark {
    my ($command) = @_;
    my $rule = $command->{add} && $command->{add}->{rule};
    return $rule && grep { $_->{mangle} } @{ $rule->{expr} };
}

sub checksum {
    my ($bytes) = @_;
    return ~(unpack('%32n*', $bytes) % 0xffff) & 0xffff;
}

# Builds a SYN, an empty datagram or a ping. The kernel is told not to check their checksums.
sub frame {
    my ($packet) = @_;
    my @ports = ($packet->{source_port}, $packet->{port});
    my %transports = (
        tcp => [6, pack('nnNNCCnnn', @ports, 1, 0, 0x50, 0x02, 1024, 0, 0)],
        udp => [17, pack('nnnn', @ports, 8, 1)],
        icmp => [1, pack('CCnnn', 8, 0, 0, 1, 1)],
        'ipv6-icmp' => [58, pack('CCnnn', 128, 0, 0, 1, 1)],
    );
    my ($protocol, $payload) = @{ $transports{ $packet->{protocol} } };
    my $is_ipv6 = $packet->{source} =~ /:/;
    my $addresses = join('', map { inet_pton($is_ipv6 ? AF_INET6 : AF_INET, $packet->{$_}) } qw(source destination));
    my $header;
    if ($is_ipv6) {
        $header = pack('NnCC', 6 << 28, length($payload), $protocol, 64) . $addresses;
    } else {
        $header = pack('CCnnnCCn', 0x45, 0, 20 + length($payload), 0, 0, 64, $protocol, 0) . $addresses;
        substr($header, 10, 2) = pack('n', checksum($header));
    }
    my @macs =
          $packet->{interface} ? ($NODE_MAC, $PEER_MAC)
        : $packet->{port_in} =~ /^veth/ ? ($PEER_MAC, $GUEST_MAC)
        : ($GUEST_MAC, $PEER_MAC);
    return pack('H12H12n', (map { tr/://dr } @macs), $is_ipv6 ? 0x86dd : 0x0800) . $header . $payload;
}

isolate();
my $indexes = build_network();
socket(my $wire, $AF_PACKET, SOCK_RAW, 0) or die "cannot open a packet socket: $!\n";

sub observed {
    my $listing = JSON::decode_json(run('nft --json list sets'));
    my %seen;
    for my $set (grep { $_ && $_->{table} eq 'observer' } map { $_->{set} } @{ $listing->{nftables} }) {
        $seen{ join(' ', $set->{name}, ref($_) ? @{ $_->{concat} } : $_) } = 1 for @{ $set->{elem} // [] };
    }
    return \%seen;
}

sub verdicts {
    my @packets = @{ $case->{packets} };
    my @marks = 1 .. @packets;
    for my $mark (@marks) {
        my $packet = $packets[$mark - 1];
        my $link = $indexes->{ 'to-' . ($packet->{interface} // $packet->{port_in}) };
        setsockopt($wire, SOL_SOCKET, $SO_MARK, $mark) or die "cannot mark a frame: $!\n";
        send($wire, frame($packet), 0, pack('Snix12', $AF_PACKET, 0, $link)) or die "cannot send a frame: $!\n";
    }
    my $seen = observed();
    die "a frame never reached the firewall\n" if grep { !$seen->{"sent $_"} } @marks;
    my @ends = map { $_->{interface} // $_->{port_out} } @packets;
    return [map { $seen->{"arrived $_ $ends[$_ - 1]"} ? 'open' : 'blocked' } @marks];
}

sub write_files {
    my %paths = (
        'cluster.fw' => 'firewall/cluster.fw',
        'host.fw' => 'local/host.fw',
        '101.fw' => 'firewall/101.fw',
        '101.conf' => 'local/lxc/101.conf',
    );
    my $nics = join('', map { "net$_: name=eth$_,bridge=vmbr0,firewall=1,hwaddr=$GUEST_MAC,type=veth\n" } 0, 1);
    my %files = ('101.conf' => $nics, %{ $case->{files} });
    for my $name (keys %paths) {
        utf8::encode(my $bytes = $files{$name} // '');
        put("/etc/pve/$paths{$name}", $bytes);
    }
    my %ids = (101 => { node => 'pve', type => 'lxc', version => 1 });
    put('/etc/pve/.vmlist', JSON::encode_json({ version => 1, ids => \%ids }));
    put('/etc/hosts', "$case->{node_address} pve\n");
}

# proxmox-firewall runs only if pve-firewall also considers the datacenter firewall enabled.
sub enabled_in_pve_firewall {
    local $SIG{__WARN__} = sub { };
    return PVE::Firewall::load_clusterfw_conf()->{options}->{enable};
}

# Both compile functions return the fixed rules, the commands for the case (undef on failure), and the error output.
sub compile_by_command {
    state $skeleton = run("$PROGRAM skeleton");
    my ($compiled, $commands, $diagnostics) = attempt("$PROGRAM compile");
    return ($skeleton, $compiled ? $commands : undef, $diagnostics);
}

# Before 1.1 the program is only a daemon. It runs for one update, with an nft that records its input.
sub compile_by_daemon {
    unlink('/etc/pve/skeleton', '/etc/pve/commands');
    local @ENV{qw(PATH RUST_LOG)} = ("/etc/pve/bin:$ENV{PATH}", 'info');
    my $pid = open(my $log, '-|', "exec $PROGRAM 2>&1") or die "cannot run $PROGRAM: $!\n";
    my ($diagnostics, $failed) = ('', 1);
    while (my $line = <$log>) {
        $diagnostics .= $line if $line !~ /^\[\S+ INFO /;
        next if $line !~ /update time/;
        $failed = $diagnostics =~ /^\[\S+ ERROR /m;
        last;
    }
    kill('KILL', $pid);
    close($log);
    return (undef, undef, $diagnostics) if $failed;
    return ('', '{"nftables": []}', $diagnostics) if !-e '/etc/pve/skeleton';
    return (get('/etc/pve/skeleton'), get('/etc/pve/commands'), $diagnostics);
}

sub update {
    my $has_commands = ($version[0] <=> 1 || $version[1] <=> 1) >= 0;
    my ($skeleton, $output, $diagnostics) = $has_commands ? compile_by_command() : compile_by_daemon();
    return { refusal => $diagnostics } if !defined($output);

    my @commands = grep { !sets_connection_mark($_) } @{ JSON::decode_json($output)->{nftables} };
    return { idle => JSON::true() } if !@commands;

    run('nft -f -', portable_skeleton($skeleton));
    my ($loaded, undef, $refusal) = attempt('nft --json -f -', JSON::encode_json({ nftables => \@commands }));
    return $loaded ? { warnings => [split(/\n/, $diagnostics)] } : { refusal => $refusal };
}

# The second update has to replace the first one's rules, which can fail by itself.
sub answer {
    return \@version if $case->{version};
    write_files();
    run('nft -f -', "flush ruleset\n$OBSERVER");
    my $answer = enabled_in_pve_firewall() ? update() : { idle => JSON::true() };
    $answer = update() if $answer->{warnings};
    $answer->{verdicts} = verdicts() if $answer->{warnings};
    return { %$answer, enabled => $answer->{idle} ? JSON::false() : JSON::true() };
}

$| = 1;
my @questions = do { no warnings 'once'; <DATA> };
for my $question (@questions) {
    $case = JSON::decode_json($question);
    print JSON::encode_json(answer()), "\n";
}
