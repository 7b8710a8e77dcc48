package PVE::Storage;

# A stand-in, not Proxmox's code: the storages, and how full they are.
use v5.36;
use StandIn::Storage;
use StandIn::System 'output';

sub config() { return { ids => StandIn::Storage::all() } }

sub storage_info($config, @) {
    my %info;
    for my $id (keys $config->{ids}->%*) {
        my $storage = $config->{ids}{$id};
        my ($total, $used, $avail) = output('df', '--block-size=1', '--output=size,used,avail', $storage->{path}) =~ /(\d+)/g;
        $info{$id} = { type => $storage->{type}, active => 1, total => $total, used => $used, avail => $avail };
    }
    return \%info;
}

1;
