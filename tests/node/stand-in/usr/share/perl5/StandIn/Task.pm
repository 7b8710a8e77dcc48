package StandIn::Task;

# Maintains Proxmox's list of finished tasks.
use v5.36;
use File::Path 'make_path';
use StandIn::System 'slurp';

my %types = (start => 'vzstart', stop => 'vzstop', shutdown => 'vzshutdown', reboot => 'vzreboot',
    rollback => 'vzrollback', snapshot => 'vzsnapshot', delsnapshot => 'vzdelsnapshot');

sub record($command, $vmid, $code) {
    my $type = $types{$command} or return $code->();
    my ($ticks) = slurp('/proc/uptime') =~ /^(\S+)/;
    my $upid = sprintf 'UPID:pve1:%08X:%08X:%08X:%s:%s:root@pam:', $$, $ticks * 100, time, $type, $vmid;
    my $done = eval { $code->(); 1 };
    my $error = $@;
    make_path '/var/log/pve/tasks';
    if (open my $index, '>>', '/var/log/pve/tasks/index') {
        printf $index "%s %08X %s\n", $upid, time, $done ? 'OK' : 'failed';
    }
    die $error if !$done;
}

1;
