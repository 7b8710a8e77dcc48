package PVE::Cluster;

# A stand-in, not Proxmox's code: what pmxcfs would know.
use v5.36;
use StandIn::System qw(spew with_lock);

sub cfs_update(@) { die "ipcc_send_rec failed: Connection refused\n" if !-e '/etc/pve/local' }

# A read-only /etc/pve plays the part of a lost quorum.
sub check_cfs_quorum() {
    use filetest 'access';
    die "cluster not ready - no quorum?\n" if !-w '/etc/pve/local';
}

sub guests() {
    return { map { m{/nodes/([^/]+)/(lxc|qemu)[^/]*/(\d+)\.conf$} ? ($3 => { node => $1, type => $2 }) : () }
        glob '/etc/pve/nodes/*/*/*.conf' };
}

sub write_vmlist() {
    with_lock '/run/lock/stand-in-vmlist', 10, sub {
        my $guests = guests();
        my $ids = join ",\n",
            map {qq("$_": { "node": "$guests->{$_}{node}", "type": "$guests->{$_}{type}", "version": 1 })}
            sort keys %$guests;
        spew '/etc/pve/.vmlist', $ids ? qq({\n"version": 1,\n"ids": {\n$ids}\n\n}\n) : qq({\n"version": 1\n\n}\n);
    };
}

1;
