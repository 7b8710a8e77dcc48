package StandIn::Storage;

# Manages volumes on `dir` and `btrfs` storage. Every volume is a directory, regardless of its size.
use v5.36;
use File::Basename 'dirname';
use File::Path qw(make_path remove_tree);
use StandIn::ConfigText qw(properties property_text);
use StandIn::System qw(run slurp);

sub all() {
    my (%all, $storage);
    for (split /\n/, slurp('/etc/pve/storage.cfg') // '') {
        if (/^(\w+):\s*(\S+)/) { $storage = $all{$2} = { type => $1 } }
        elsif (/^\s+(\S+)\s*(.*)/) { $storage->{$1} = $2 }
    }
    return \%all;
}

sub named($id) { return all()->{$id} // die "storage '$id' does not exist\n" }

sub path($volume) {
    return $volume if $volume =~ m{^/};
    my ($id, $name) = split /:/, $volume, 2;
    my $storage = named($id);
    my ($content, $file) = split m{/}, $name // '', 2;
    die "unable to parse volume ID '$volume'\n" if !defined $file;
    my %directory = (snippets => 'snippets', vztmpl => 'template/cache', properties($storage->{'content-dirs'})->%*);
    return "$storage->{path}/" . ($directory{$content} // "images/$content") . "/$file";
}

sub is_btrfs($volume) { return $volume =~ /^([^\/:]+):/ && named("$1")->{type} eq 'btrfs' }

sub mount_keys($config) { return 'rootfs', grep {/^mp\d+$/} sort keys %$config }

sub volumes($config) { return map { properties($config->{$_})->{volume} } mount_keys($config) }

sub btrfs(@arguments) { run 'btrfs', '--quiet', 'subvolume', @arguments }

sub unused_name($id, $vmid) {
    for (my $n = 0;; $n++) {
        my $volume = "$id:$vmid/subvol-$vmid-disk-$n.subvol";
        make_path(dirname path($volume));
        return $volume if !-e path($volume);
    }
}

# Allocates a new volume for "STORAGE:SIZE,...". Any other mount point is returned unchanged.
sub allocate($vmid, $text, $owner) {
    my $mount = properties($text);
    my ($id, $size) = $mount->{volume} =~ /^([^\/:]+):([\d.]+)$/ or return $text;
    my $volume = unused_name($id, $vmid);
    is_btrfs($volume) ? btrfs('create', path($volume)) : make_path(path($volume));
    chown $owner, $owner, path($volume);
    return property_text({ %$mount, volume => $volume, size => $size ? "${size}G" : '0T' });
}

sub copy($volume, $vmid, $snapshot) {
    my $source = $snapshot ? snapshot_path($volume, $snapshot) : path($volume);
    my $copy = unused_name($volume =~ s/:.*//r, $vmid);
    is_btrfs($volume) ? btrfs('snapshot', $source, path($copy)) : run('cp', '-a', $source, path($copy));
    return $copy;
}

sub snapshot_path($volume, $name) { return path($volume) . "\@$name" }

sub snapshot($volume, $name) { btrfs 'snapshot', '-r', path($volume), snapshot_path($volume, $name) }

sub delete_snapshot($volume, $name) { btrfs 'delete', snapshot_path($volume, $name) }

sub roll_back($volume, $name) {
    btrfs 'delete', path($volume);
    btrfs 'snapshot', snapshot_path($volume, $name), path($volume);
}

sub free_all($vmid) {
    for my $storage (grep { $_->{path} } values all()->%*) {
        my $directory = "$storage->{path}/images/$vmid";
        btrfs('delete', $_) for $storage->{type} eq 'btrfs' ? glob "$directory/*" : ();
        remove_tree $directory;
    }
}

1;
