package PVE::Cluster;

# A stand-in, not Proxmox's code. Provides the cluster state that pmxcfs would maintain.
use v5.36;
use StandIn::System qw(slurp spew with_lock);

sub cfs_update(@) { die "ipcc_send_rec failed: Connection refused\n" if !-e '/etc/pve/local' }

# A read-only /etc/pve simulates a loss of quorum.
sub check_cfs_quorum() {
    use filetest 'access';
    die "cluster not ready - no quorum?\n" if !-w '/etc/pve/local';
}

sub guests() {
    return { map { m{/nodes/([^/]+)/(lxc|qemu)[^/]*/(\d+)\.conf$} ? ($3 => { node => $1, type => $2 }) : () }
        glob '/etc/pve/nodes/*/*/*.conf' };
}

# Each update increments the list's version, and assigns that version to new and just-written
# guests.
sub write_vmlist(@written) {
    with_lock '/run/lock/stand-in-vmlist', 10, sub {
        my ($guests, $old) = (guests(), slurp('/etc/pve/.vmlist') // '');
        my $version = 1 + ($old =~ /^"version": (\d+)/m ? $1 : 0);
        my %versions = ($old =~ /^"(\d+)":.*"version": (\d+)/mg, map { $_ => $version } @written);
        my $ids = join ",\n", map {
            sprintf '"%s": { "node": "%s", "type": "%s", "version": %d }', $_, $guests->{$_}->@{qw(node type)},
                $versions{$_} // $version
        } sort keys %$guests;
        spew '/etc/pve/.vmlist', qq({\n"version": $version) . ($ids ? qq(,\n"ids": {\n$ids}) : '') . "\n\n}\n";
    };
}

1;
