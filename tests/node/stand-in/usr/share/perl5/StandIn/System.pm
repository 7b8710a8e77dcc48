package StandIn::System;

# Files, locks and child processes for the stand-in.
use v5.36;
use Exporter 'import';
use Fcntl ':flock';
use File::Basename 'dirname';
use File::Path 'make_path';
use Time::HiRes qw(sleep time);

our @EXPORT_OK = qw(slurp spew run output with_lock wait_until);

sub slurp($path) {
    open(my $file, '<', $path) or return undef;
    local $/;
    return scalar <$file>;
}

sub spew($path, $text) {
    my $temporary = "$path.tmp.$$";
    make_path(dirname $path);
    open(my $file, '>', $temporary) or die "unable to open file '$temporary' - $!\n";
    chmod 0640, $file if $path =~ m{^/etc/pve/};
    print $file $text;
    close $file and rename $temporary, $path or die "unable to write '$path' - $!\n";
}

sub run(@command) {
    return if system({ $command[0] } @command) == 0;
    my $how = $? & 127 ? 'got signal ' . ($? & 127) : 'exit code ' . ($? >> 8);
    die "command '@command' failed: $how\n";
}

sub output(@command) {
    open(my $pipe, '-|', @command) or die "cannot run $command[0]: $!\n";
    return join('', <$pipe>) =~ s/\s+\z//r;
}

sub wait_until($seconds, $done) {
    my $deadline = time + $seconds;
    until ($done->()) {
        return 0 if time > $deadline;
        sleep 0.02;
    }
    return 1;
}

my %held;

# Re-entrant within one process. Children do not inherit the descriptor.
sub with_lock($path, $seconds, $code) {
    return $code->() if $held{$path};
    make_path(dirname $path);
    open(my $file, '>>', $path) or die "can't open lock file '$path' - $!\n";
    if (!flock $file, LOCK_EX | LOCK_NB) {
        print STDERR "trying to acquire lock...\n";
        wait_until($seconds || 10, sub { flock $file, LOCK_EX | LOCK_NB })
            or die "can't lock file '$path' - got timeout\n";
    }
    local $held{$path} = 1;
    return $code->();
}

1;
