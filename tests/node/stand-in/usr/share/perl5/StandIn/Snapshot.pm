package StandIn::Snapshot;

# As on Proxmox, each operation sets `lock:`, releases the config's file lock during the storage
# operation, and clears `lock:` last. If the process is killed, `lock:` stays set.
use v5.36;
use PVE::LXC::Config;
use PVE::RPCEnvironment;
use StandIn::Lifecycle;
use StandIn::Storage;

my $configs = 'PVE::LXC::Config';

sub is_restored($key) { return $key !~ /^(snapshots|pending|snapstate|snaptime|lock|description|unused\d+)$/ }

sub restored_part($section) { return map { $_ => $section->{$_} } grep { is_restored($_) } keys %$section }

sub find($config, $name) { return $config->{snapshots}{$name} // die "snapshot '$name' does not exist\n" }

sub take_lock($config, $lock) {
    die "user name not set\n" if !$PVE::RPCEnvironment::ready;
    $configs->check_lock($config);
    $config->{lock} = $lock;
}

sub create($vmid, $name, $description) {
    my @volumes;
    $configs->edit($vmid, sub ($config) {
        die "you can't take a snapshot if it's a template\n" if $config->{template};
        take_lock($config, 'snapshot');
        die "snapshot name '$name' already used\n" if $config->{snapshots}{$name};
        @volumes = StandIn::Storage::volumes($config);
        die "snapshot feature is not available\n" if grep { !StandIn::Storage::is_btrfs($_) } @volumes;
        $config->{snapshots}{$name} =
            { restored_part($config), snapstate => 'prepare', snaptime => time, description => $description };
    });
    my $failure = eval { StandIn::Storage::snapshot($_, $name) for @volumes; 1 } ? undef : $@;
    $configs->edit($vmid, sub ($config) {
        delete $config->{lock};
        return delete $config->{snapshots}{$name} if $failure;
        delete find($config, $name)->{snapstate};
        $config->{parent} = $name;
    });
    die $failure if $failure;
}

sub remove($vmid, $name, $force) {
    my $snapshot;
    $configs->edit($vmid, sub ($config) {
        $snapshot = find($config, $name);
        take_lock($config, 'snapshot-delete');
        $snapshot->{snapstate} = 'delete';
    });
    for my $volume (StandIn::Storage::volumes($snapshot)) {
        eval { StandIn::Storage::delete_snapshot($volume, $name); 1 } or $force ? warn $@ : die $@;
    }
    $configs->edit($vmid, sub ($config) {
        delete $config->{snapshots}{$name};
        for my $child (grep { ($_->{parent} // '') eq $name } $config, values $config->{snapshots}->%*) {
            $child->{parent} = $snapshot->{parent} or delete $child->{parent};
        }
        delete $config->{lock};
    });
}

sub roll_back($vmid, $name) {
    my $snapshot;
    $configs->lock_config($vmid, sub {
        my $config = $configs->load_config($vmid);
        $snapshot = find($config, $name);
        die "unable to rollback to incomplete snapshot (snapstate = $snapshot->{snapstate})\n"
            if $snapshot->{snapstate};
        $configs->check_lock($config);
        StandIn::Lifecycle::stop($vmid, '--kill');
        $configs->edit($vmid, sub ($config) { take_lock($config, 'rollback') });
    });
    StandIn::Storage::roll_back($_, $name) for StandIn::Storage::volumes($snapshot);
    $configs->edit($vmid, sub ($config) {
        delete $config->@{ 'lock', grep { is_restored($_) } keys %$config };
        %$config = (%$config, restored_part($snapshot), parent => $name, pending => {});
    });
}

1;
