# The oracle for container configs: reports how Proxmox parses each file and applies its pending section.
# Strings are transferred as one character per byte.

use strict;
use warnings;

use Encode ();
use POSIX ();

# Load these at run time, so that `perl -c` works without Proxmox.
require JSON;
require PVE::LXC;
require PVE::LXC::Config;

my $CLASS = 'PVE::LXC::Config';
my $VMID = 999_999_999;

# Applying a pending section must not touch any storage, address pool or file on this machine.
{
    no warnings qw(redefine once);
    *PVE::Cluster::cfs_read_file = sub { {} };
    *PVE::Network::SDN::Vnets::del_ips_from_mac = sub { };
    *PVE::Network::SDN::Vnets::add_next_free_cidr = sub { };
    *PVE::Storage::volume_size_info = sub { 1 << 30 };
}
POSIX::setuid(65534) or die "cannot give up root: $!\n";

# Returns the parsed properties, or nothing if Proxmox rejects the value.
sub properties {
    my ($key, $value) = @_;
    return eval { $CLASS->parse_lxc_network($value) } if $key =~ /^net\d+$/;
    return eval { $CLASS->parse_volume($key, $value) } if $key =~ /^(rootfs|mp\d+)$/;
    return eval { $CLASS->parse_features($value) } if $key eq 'features';
    return undef;
}

sub section {
    my ($conf) = @_;
    my %keys = %$conf;
    my ($raw, $env, $notes) = delete @keys{qw(lxc env description digest pending snapshots)};
    # PVE 9 gathers these lines in one key.
    my @env = defined($env) ? map { ['lxc.environment.runtime', $_] } "$env\0" =~ /([^\0]*)\0/g : ();
    my %parsed;
    for my $key (keys %keys) {
        my $properties = properties($key, $keys{$key}) or next;
        $parsed{$key} = { map { $_ => "$properties->{$_}" } keys %$properties };
    }
    return {
        keys => { map { $_ => "$keys{$_}" } keys %keys },
        raw => [@{ $raw // [] }, @env],
        notes => Encode::encode('UTF-8', $notes // ''),
        parsed => \%parsed,
    };
}

sub parse {
    my ($text) = @_;
    return PVE::LXC::Config::parse_pct_config("/lxc/$VMID.conf", $text);
}

sub keeps_raw_key {
    my ($key) = @_;
    return scalar @{ section(parse("$key: x\n"))->{raw} };
}

sub answer {
    my ($question) = @_;
    utf8::downgrade(my $text = $question->{text});
    my @warnings;
    local $SIG{__WARN__} = sub { push @warnings, @_ };
    my $conf = parse($text);
    my @dropped = map { /unable to parse config: (.*)/ ? $1 : /property 'delete' is only/ ? 'delete:' : () } @warnings;
    my $snapshots = $conf->{snapshots};
    my $answer = {
        current => section($conf),
        pending => section($conf->{pending}),
        snapshots => { map { $_ => section($snapshots->{$_}) } keys %$snapshots },
        dropped => \@dropped,
        kept_raw_keys => [grep { keeps_raw_key($_) } @{ $question->{raw_keys} }],
    };
    $CLASS->vmconfig_apply_pending($VMID, $conf, { ids => {} }, undef, my $errors = {});
    return { %$answer, next => section($conf), not_applied => [keys %$errors] };
}

my @questions = do { no warnings 'once'; <DATA> };
print JSON::encode_json(answer(JSON::decode_json($_))), "\n" for @questions;
