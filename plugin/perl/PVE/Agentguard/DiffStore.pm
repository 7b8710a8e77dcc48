package PVE::Agentguard::DiffStore;

# Keeps each user's latest comparison of a container. The result is not written to the task log,
# which needs no privilege on the container to read.

use v5.36;

use Digest::SHA qw(sha256_hex);
use Encode qw(encode_utf8);
use JSON qw(decode_json encode_json);

use PVE::Agentguard::Command;
use PVE::Exception qw(raise_param_exc);
use PVE::Tools;

my $LIFETIME_SECONDS = 3600;
my $MAX_BYTES = 16 << 20;

my sub path_of($vmid, $user) {
    my ($name) = ("diff-$vmid-" . sha256_hex(encode_utf8($user))) =~ /^([\w-]+)\z/a;
    return PVE::Agentguard::Command::state_file($name);
}

sub save($vmid, $user, $upid, $changes) {
    my $remove_expired = sub ($name, @) {
        my $path = PVE::Agentguard::Command::state_file($name);
        unlink $path if time - ((stat $path)[9] // 0) > $LIFETIME_SECONDS;
    };
    PVE::Tools::dir_glob_foreach(PVE::Agentguard::Command::state_file(''), 'diff-\d+-[0-9a-f]+', $remove_expired);
    PVE::Tools::file_set_contents(path_of($vmid, $user), encode_json({ upid => $upid, changes => $changes }));
    return;
}

sub load($vmid, $user, $upid) {
    my $path = path_of($vmid, $user);
    my $stored = -e $path ? decode_json(PVE::Tools::file_get_contents($path, $MAX_BYTES)) : {};
    raise_param_exc({ upid => 'this is not your latest finished comparison of the container' })
        if ($stored->{upid} // '') ne $upid;
    return $stored->{changes};
}

1;
