# The oracle for firewall files. Proxmox compiles them, the real ipset and iptables load the result
# into a throwaway network namespace, and packets are walked through what the kernel then holds.

use strict;
use warnings;

my $case;

BEGIN {
    *CORE::GLOBAL::time = sub : prototype() { $case ? $case->{now} : CORE::time() };
}

use File::Temp;
use POSIX ();
use Socket qw(AF_INET AF_INET6 inet_pton);

# Load these at run time, so that `perl -c` works without Proxmox.
require JSON;
require PVE::Firewall;
require PVE::LXC;
require PVE::LXC::Config;
require PVE::Tools;

my $MAC = 'bc:24:11:00:00:01';
my ($switched_on, @warnings);

# The machine's own xtables lock would make pve-firewall's updates, or these, fail at random.
my $lock = File::Temp->new();

# Proxmox sees the case's files and network instead of this machine's.
{
    no warnings qw(redefine once);
    my $load = \&PVE::Firewall::load_clusterfw_conf;
    *PVE::Firewall::load_clusterfw_conf = sub {
        my $conf = $load->(@_);
        $switched_on = $conf->{options}->{enable};
        $conf->{options}->{enable} = 1;
        return $conf;
    };
    my $read = \&PVE::Tools::file_get_contents;
    *PVE::Tools::file_get_contents = sub {
        return $read->(@_) if $_[0] !~ m!^/case/(.*)!;
        utf8::encode(my $bytes = $case->{files}->{$1} // '');
        return $bytes;
    };
    *PVE::Cluster::remote_node_ip = sub { $case->{node_address} };
    *PVE::ProcFSTools::read_proc_net_route = sub { $case->{routes4} };
    *PVE::ProcFSTools::read_proc_net_ipv6_route = sub { $case->{routes6} };
    *PVE::Network::altname_mapping = sub { {} };
    *PVE::Firewall::load_sdn_conf = sub { { ipset => {}, ipset_comments => {} } };
    *PVE::Firewall::syslog = sub { push @warnings, $_[1] };
}

sub restore_input {
    my ($chains) = @_;
    my @names = sort keys %$chains;
    return join("\n", '*filter', (map { ":$_ - [0:0]" } @names), (map { @{ $chains->{$_} } } @names), "COMMIT\n");
}

# Returns the rules and sets in the kernel after loading, or undef and the error if a tool rejects them.
sub load {
    my ($rules4, $sets, $rules6) = @_;
    PVE::Tools::unshare(PVE::Tools::CLONE_NEWNET()) or die "cannot enter a new network namespace: $!\n";
    local $ENV{SETS} = join('', map { "$_\n" } map { @$_ } values %$sets);
    local $ENV{RULES4} = restore_input($rules4->{filter});
    local $ENV{RULES6} = restore_input($rules6->{filter});
    local $ENV{XTABLES_LOCKFILE} = $lock->filename;
    local $ENV{PATH} = '/usr/sbin:/usr/bin:/sbin:/bin';
    my $script = <<'SH';
exec 2>&1
printf '%ssave\n' "$SETS" | ipset restore &&
    printf %s "$RULES4" | iptables-legacy-restore && printf %s "$RULES6" | ip6tables-legacy-restore &&
    iptables-legacy-save -t filter && echo IPV6 && ip6tables-legacy-save -t filter
SH
    open(my $output, '-|', 'sh', '-c', $script) or die "cannot run sh: $!\n";
    my @lines = <$output>;
    return (undef, join('', grep { !/^(create|add) / } @lines)) if !close($output);

    my ($kernel, $family) = ({}, 4);
    for (@lines) {
        $family = 6 if /^IPV6$/;
        push @{ $kernel->{sets}->{$1} }, [$2, !$3] if /^add (\S+) (\S+)( nomatch)?/;
        push @{ $kernel->{$family}->{$1} }, $2 if /^-A (\S+) (.*)/;
    }
    return $kernel;
}

sub bits {
    my ($address) = @_;
    return unpack('B*', inet_pton($address =~ /:/ ? AF_INET6 : AF_INET, $address) // die "bad address $address\n");
}

# Returns the prefix length plus one if the network contains the address, else 0.
sub specificity {
    my ($network, $address) = @_;
    my ($base, $length) = split(m!/!, $network);
    $length //= length(bits($base));
    die "odd netmask in $network\n" if $length !~ /^\d+$/;
    return substr(bits($base), 0, $length) eq substr(bits($address), 0, $length) ? $length + 1 : 0;
}

sub in_set {
    my ($entries, $address) = @_;
    my ($best, $inside) = (0, 0);
    for my $entry (@{ $entries // [] }) {
        my $score = specificity($entry->[0], $address);
        ($best, $inside) = ($score, $entry->[1]) if $score > $best;
    }
    return $inside;
}

sub in_range {
    my ($range, $address) = @_;
    my ($first, $last) = map { bits($_) } split(/-/, $range);
    return $first le bits($address) && bits($address) le $last;
}

sub in_ports {
    my ($list, $port) = @_;
    return scalar grep { my @ends = split(/:/); $ends[0] <= $port && $port <= $ends[-1] } split(/,/, $list);
}

sub is_named {
    my ($pattern, $name) = @_;
    return $pattern =~ /^(.*)\+$/ ? index($name // '', $1) == 0 : $pattern eq ($name // '');
}

# Each matcher takes the packet, the kernel's state and the option's values. Packets are unicast and start a connection.
my %MATCHES = (
    '-s' => sub { specificity($_[2], $_[0]->{source}) },
    '-d' => sub { specificity($_[2], $_[0]->{destination}) },
    '-i' => sub { is_named($_[2], $_[0]->{interface}) },
    '-p' => sub { $_[2] eq $_[0]->{protocol} },
    '--src-range' => sub { in_range($_[2], $_[0]->{source}) },
    '--dst-range' => sub { in_range($_[2], $_[0]->{destination}) },
    '--match-set' => sub { in_set($_[1]->{sets}->{ $_[2] }, $_[0]->{ $_[3] eq 'src' ? 'source' : 'destination' }) },
    (map { $_ => sub { in_ports($_[2], $_[0]->{port}) } } qw(--dport --dports)),
    (map { $_ => sub { in_ports($_[2], $_[0]->{source_port}) } } qw(--sport --sports)),
    '--icmp-type' => sub { $_[2] eq '8' || $_[2] eq 'any' },
    '--icmpv6-type' => sub { $_[2] eq '128' },
    '--tcp-flags' => sub { $_[3] eq ($_[2] =~ /SYN/ ? 'SYN' : 'NONE') },
    '--ctstate' => sub { scalar($_[2] =~ /NEW/) },
    '--mark' => sub { $_[0]->{marked} },
    '--mac-source' => sub { lc($_[2]) eq $MAC },
    '--physdev-in' => sub { is_named($_[2], $_[0]->{port_in}) },
    '--physdev-out' => sub { is_named($_[2], $_[0]->{port_out}) },
    (map { $_ => sub { 0 } } qw(--src-type --dst-type)),
    (map { $_ => sub { 1 } } qw(-m --physdev-is-bridged --limit --limit-burst)),
);

sub matches {
    my ($conditions, $packet, $kernel) = @_;
    while ($conditions =~ /\G\s*(! )?(-\S+)((?: [^-!]\S*)*)/gc) {
        my ($negated, $option, @values) = ($1, $2, split(' ', $3));
        my $match = $MATCHES{$option} // die "unknown option $option in '$conditions'\n";
        return 0 if !($match->($packet, $kernel, @values) xor $negated);
    }
    die "cannot read '$conditions'\n" if $conditions !~ /\G\s*$/;
    return 1;
}

# Returns 'open' or 'blocked', or undef if the chain returns.
sub walk {
    my ($chain, $packet, $kernel) = @_;
    for my $rule (@{ $kernel->{ $packet->{source} =~ /:/ ? 6 : 4 }->{$chain} // [] }) {
        my ($conditions, $jump, $target, $rest) = $rule =~ /^(.*?)(?:^| )-([jg]) (\S+)(.*)/
            or die "no target in '$rule'\n";
        next if $target eq 'NFLOG' || $target eq 'CONNMARK' || !matches($conditions, $packet, $kernel);
        return 'open' if $target eq 'ACCEPT' || $target eq 'NFQUEUE';
        return 'blocked' if $target eq 'DROP' || $target eq 'REJECT';
        return undef if $target eq 'RETURN';
        if ($target eq 'MARK') {
            $packet->{marked} = $rest !~ m!0x0/!;
            next;
        }
        my $verdict = walk($target, $packet, $kernel);
        return $verdict if $verdict || $jump eq 'g';
    }
    return undef;
}

# Returns the guest's rules as Proxmox parsed them, and its file after an edit in the web UI.
sub guest_file {
    # Saving must not reach a real guest's file.
    POSIX::setuid(65534) or die "cannot give up root: $!\n";
    local $SIG{__WARN__} = sub { };
    my $cluster = PVE::Firewall::load_clusterfw_conf('/case/cluster.fw');
    my $conf = PVE::Firewall::load_vmfw_conf($cluster, 'ct', 101, '/case');
    my @usable = map { $_->{comment} // '' } grep { $_->{enable} && !$_->{errors} } @{ $conf->{rules} };
    my $saved;
    no warnings qw(redefine once);
    local *PVE::Tools::file_set_contents = sub { $saved = $_[1] };
    eval { PVE::Firewall::save_vmfw_conf(101, $conf) };
    return { enabled => 0 + !!$conf->{options}->{enable}, comments => \@usable, saved => $saved };
}

sub answer {
    my %nics = map { ("net$_" => "name=eth$_,bridge=vmbr0,firewall=1,hwaddr=$MAC,type=veth") } 0, 1;
    my $guests = { testdir => '/case', qemu => {}, lxc => { 101 => \%nics } };
    my @compiled = do {
        local $SIG{__WARN__} = sub { push @warnings, @_ };
        PVE::Firewall::compile(undef, undef, $guests, undef);
    };
    my ($kernel, $refusal) = load(@compiled);
    my @verdicts = map { walk($_->{chain}, $_, $kernel) // 'open' } $kernel ? @{ $case->{packets} } : ();
    return {
        enabled => $switched_on ? JSON::true() : JSON::false(),
        refusal => $refusal,
        verdicts => \@verdicts,
        warnings => \@warnings,
        guest => scalar($case->{describe_guest} && guest_file()),
    };
}

# Fork for each case, because Proxmox caches the local network, and so that the namespace is freed on exit.
$| = 1;
my @questions = do { no warnings 'once'; <DATA> };
for my $question (@questions) {
    my $pid = fork() // die "cannot fork: $!\n";
    if (!$pid) {
        $case = JSON::decode_json($question);
        print JSON::encode_json(answer()), "\n";
        POSIX::_exit(0);
    }
    waitpid($pid, 0);
    die "failed on $question" if $?;
}
