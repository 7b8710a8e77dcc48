package StandIn::Hookscript;

use v5.36;
use StandIn::Storage;
use StandIn::System 'run';

sub locate($volume) {
    die "'$volume' is not in the snippets directory\n" if $volume !~ m{^[^/:]+:snippets/};
    my $path = StandIn::Storage::path($volume);
    die "script '$volume' does not exist\n" if !-f $path;
    die "script '$volume' is not executable\n" if !-x $path;
    return $path;
}

# Only a failure in the pre-start phase aborts the operation.
sub call($vmid, $config, $phase) {
    return if !$config->{hookscript} || eval { run locate($config->{hookscript}), $vmid, $phase; 1 };
    my $message = "hookscript error for $vmid on $phase: $@\n";
    $phase eq 'pre-start' ? die $message : warn $message;
}

1;
