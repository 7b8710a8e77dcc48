package PVE::Storage;

# A stand-in, not Proxmox's code. Reports the storages, their volumes and their usage.
use v5.36;
use StandIn::Storage;
use StandIn::System 'output';

sub config() { return { ids => StandIn::Storage::all() } }

sub path($config, $volume, $snapshot) {
    return $snapshot ? StandIn::Storage::snapshot_path($volume, $snapshot) : StandIn::Storage::path($volume);
}

sub deactivate_volumes(@) { }

sub space($path) {
    my ($total, $free) = output('df', '--block-size=1', '--output=size,avail', $path) =~ /(\d+)\s+(\d+)\z/;
    return { total => $total, avail => $free };
}

sub storage_info($config) { return { map { $_ => space($config->{ids}{$_}{path}) } keys $config->{ids}->%* } }

1;
