package StandIn::Pending;

# Applies changes through the [pve:pending] section. Only some can be applied to a running
# container.
use v5.36;
use StandIn::ConfigText qw(is_on properties);
use StandIn::Nic;
use StandIn::Storage;

my $live = qr/^(cores|cpulimit|cpuunits|description|hookscript|hostname|lock|memory|net\d+|onboot|protection|startup|swap|tags)$/;

sub deletions($config) { return split /,/, $config->{pending}{delete} // '' }

sub set_deletions($config, @keys) {
    $config->{pending}{delete} = join ',', sort @keys or delete $config->{pending}{delete};
}

# An undefined value deletes the key.
sub queue($config, $key, $value) {
    set_deletions($config, (grep { $_ ne $key } deletions($config)), defined $value ? () : $key);
    $config->{pending}{$key} = $value // return delete $config->{pending}{$key};
}

# $pid is the PID of the container's init, if the container is running.
sub apply($vmid, $config, $pid = undef) {
    my $waits = sub ($key) { $pid && $key !~ $live };
    for my $key (grep { !$waits->($_) } deletions($config)) {
        StandIn::Nic::remove($vmid, "$1") if $pid && $key =~ /^net(\d+)$/;
        delete $config->{$key};
    }
    set_deletions($config, grep { $waits->($_) } deletions($config));

    for my $key (grep { $_ ne 'delete' && !$waits->($_) } sort keys $config->{pending}->%*) {
        my $value = delete $config->{pending}{$key};
        if ($key =~ /^(rootfs|mp\d+)$/) {
            $value = StandIn::Storage::allocate($vmid, $value, is_on($config->{unprivileged}) ? 100000 : 0);
        } elsif ($pid && $key =~ /^net(\d+)$/) {
            StandIn::Nic::hotplug($vmid, $pid, "$1", properties($config->{$key}), properties($value));
        }
        $config->{$key} = $value;
    }
}

1;
