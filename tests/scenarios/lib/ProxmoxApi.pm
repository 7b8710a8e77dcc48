package ProxmoxApi;

# A stand-in, not Proxmox's code, for the parts of its API framework that the plugin uses.
# Tasks run synchronously, and privileges come from a fixed table.
use v5.36;
use JSON::PP ();

my @CONTAINER = qw(VM.Audit VM.Console VM.PowerMgmt VM.Config.Options VM.Config.Network VM.Snapshot VM.Snapshot.Rollback);
my %PRIVILEGES = (
    'auditor@pve' => { '/' => ['VM.Audit', 'Sys.Audit'] },
    'owner@pve' => { '/vms/101' => \@CONTAINER },
    'admin@pve' => { '/' => [@CONTAINER, 'Sys.Audit', 'Sys.Modify'] },
    'admin@pve!terraform' => { '/vms' => \@CONTAINER },
);
our ($user, %routes);

BEGIN {
    $INC{"$_.pm"} = __FILE__
        for qw(JSON PVE/Exception PVE/JSONSchema PVE/RESTHandler PVE/RPCEnvironment PVE/Storage/Plugin PVE/Tools);
}

package JSON { use Exporter 'import'; use JSON::PP; our @EXPORT_OK = qw(decode_json encode_json) }

package PVE::Storage::Plugin { sub init() { } }

package PVE::Exception {
    use Exporter 'import';
    our @EXPORT_OK = qw(raise raise_param_exc);
    sub raise($message, %fields) { die { message => $message, %fields } }
    sub raise_param_exc($errors) { raise('Parameter verification failed.', code => 400, errors => $errors) }
}

package PVE::JSONSchema {
    use Exporter 'import';
    our @EXPORT_OK = 'get_standard_option';
    sub get_standard_option($name) { return { type => $name eq 'pve-vmid' ? 'integer' : 'string' } }
}

package PVE::RESTHandler { sub register_method($class, $route) { push $routes{$class}->@*, $route } }

package PVE::API2::LXC { our @ISA = 'PVE::RESTHandler' }

package PVE::API2::Nodes::Nodeinfo { our @ISA = 'PVE::RESTHandler' }

package PVE::RPCEnvironment {
    sub get() { return __PACKAGE__ }
    sub get_user($) { return $user }

    sub check($, $who, $path, $wanted, $is_quiet = 0) {
        my $granted = $PRIVILEGES{$who} // {};
        my %has = map { $_ => 1 } map { $granted->{$_}->@* } grep { "$path/" =~ m{^\Q$_\E(?:/|(?<=/))} } keys %$granted;
        return 1 if !grep { !$has{$_} } @$wanted;
        return $is_quiet ? 0 : PVE::Exception::raise('Permission check failed', code => 403);
    }

    sub fork_worker($, $type, $id, $who, $work) {
        my $upid = "UPID:pve1:$$:$type:$id:$who:";
        open my $log, '>', "/var/log/node/$upid" or die $!;
        my $previous = select $log;
        print eval { $work->($upid); 1 } ? "TASK OK\n" : "TASK ERROR: $@";
        select $previous;
        return $upid;
    }
}

package PVE::Tools {
    sub file_get_contents($path, $) { open my $file, '<', $path or die $!; local $/; return scalar <$file> }
    sub file_set_contents($path, $text) { open my $file, '>', $path or die $!; print {$file} $text }
    sub dir_glob_foreach($path, $pattern, $code) { opendir(my $directory, $path) or die $!; /^($pattern)\z/ and $code->($1) for readdir $directory }

    sub run_command($command, %options) {
        open my $output, '-|', 'timeout', '--signal=KILL', $options{timeout}, @$command or die $!;
        $options{outfunc}->(s/\n//r) for <$output>;
        close $output;
    }
}

# Returns the route for a path below a class, and adds the path's parameters to $param.
sub find($class, $method, $path, $param) {
    for my $route ($routes{$class}->@*) {
        my $pattern = $route->{path} =~ s!\{(\w+)\}!(?<$1>[^/]+)!gr;
        next if $route->{subclass} ? $path !~ m{^$pattern(?:/|\z)(?<rest>.*)} : $route->{method} ne $method || $path !~ /^$pattern\z/;
        my %found = %+;
        my $rest = delete $found{rest};
        %$param = (%$param, %found);
        return $route->{subclass} ? find($route->{subclass}, $method, $rest, $param) : $route;
    }
    PVE::Exception::raise('not implemented', code => 501);
}

# Checks the privileges and the parameters of a request, untaints the parameters, and runs the route.
sub handle($method, $path, %param) {
    my $class = $path =~ s{^lxc/}{} ? 'PVE::API2::LXC' : 'PVE::API2::Nodes::Nodeinfo';
    $param{node} = 'pve1';
    my $route = find($class, $method, $path, \%param);
    die "the route would not run as root on its own node\n" if !$route->{protected} || $route->{proxyto} ne 'node';
    if (($route->{permissions}{user} // '') ne 'all') {
        my (undef, $place, $wanted) = $route->{permissions}{check}->@*;
        PVE::RPCEnvironment->check($user, $place =~ s/\{vmid\}/$param{vmid}/r, $wanted);
    }
    my $schemas = $route->{parameters}{properties};
    for my $name (keys %param, grep { !$schemas->{$_}{optional} } keys %$schemas) {
        my $schema = $schemas->{$name} // PVE::Exception::raise_param_exc({ $name => 'not defined in schema' });
        my $pattern = $schema->{type} eq 'integer' ? '\d+' : $schema->{pattern} // '.+';
        ($param{$name}) = ($param{$name} // "\0") =~ /^($pattern)\z/ or PVE::Exception::raise_param_exc({ $name => 'invalid' });
    }
    return $route->{code}->(\%param);
}

1;
