package StandIn::Task;

# Proxmox's lists of running and finished tasks. Their output is not kept.
use v5.36;
use StandIn::System qw(slurp spew with_lock);

my $directory = '/var/log/pve/tasks';

sub edit_list($name, $change) {
    with_lock "$directory/.active.lock", 10, sub { spew "$directory/$name", $change->(slurp("$directory/$name") // '') };
}

sub record($type, $vmid, $work) {
    my $start_ticks = (split ' ', slurp('/proc/self/stat') =~ s/.*\)//sr)[19];
    my $upid = sprintf 'UPID:pve1:%08X:%08X:%08X:%s:%s:root@pam:', $$, $start_ticks, time, $type, $vmid;
    edit_list 'active', sub ($list) {"$upid 0\n$list"};

    my $failure = eval { $work->(); 1 } ? undef : $@;
    my $ending = sprintf '%08X %s', time, ($failure // 'OK') =~ s/\n.*//sr;
    edit_list 'active', sub ($list) { $list =~ s/^\Q$upid\E 0$/$upid 1 $ending/mr };
    edit_list 'index', sub ($list) {"$list$upid $ending\n"};
    die $failure if $failure;
}

1;
