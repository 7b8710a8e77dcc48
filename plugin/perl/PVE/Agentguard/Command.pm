package PVE::Agentguard::Command;

# Runs `agentguard --json`, either within a request or as a Proxmox task.
#
# pvedaemon has only three workers, and a request blocks one of them. Calls within a request
# therefore have a timeout, and after one has expired, they fail immediately for a while.

use v5.36;

use Fcntl qw(LOCK_EX LOCK_NB);
use JSON qw(decode_json);
use Time::HiRes ();

use PVE::Exception qw(raise raise_param_exc);
use PVE::RPCEnvironment;
use PVE::Tools;

my $PROGRAM = '/usr/sbin/agentguard';
my $STATE_DIRECTORY = '/run/agentguard-plugin';

# All in seconds.
my $READ_TIMEOUT = 5;
my $SLOW_READ_TIMEOUT = 20;
my $SLOW_LOCK_TIMEOUT = 1;
my $PAUSE_AFTER_TIMEOUT = 30;
my $TASK_TIMEOUT = 7200;

# Returns the path of a file in the plugin's runtime directory, which only root can read.
sub state_file($name) {
    mkdir $STATE_DIRECTORY, 0700;
    return "$STATE_DIRECTORY/$name";
}

# Formats those of the named parameters that are present as options. Each option is a single
# argument, so that no value can be read as another option.
sub options($param, @names) {
    return map { "--$_=$param->{$_}" } grep { defined $param->{$_} } @names;
}

my sub unavailable($message) { return raise("$message\n", code => 503) }

# Returns the JSON document that the command printed, or nothing if it timed out.
my sub run($timeout, @arguments) {
    my $output = '';
    my $started = Time::HiRes::time();
    my $has_exited = eval {
        PVE::Tools::run_command(
            [$PROGRAM, '--json', @arguments],
            outfunc => sub ($line) { $output .= $line },
            errfunc => sub (@) { },
            timeout => $timeout,
            noerr => 1,
        );
        1;
    };
    my $error = $@;
    my $result = eval { decode_json($output) };
    if (ref($result) ne 'HASH') {
        return if Time::HiRes::time() - $started >= $timeout;
        die $has_exited ? "agentguard ended without a result\n" : $error;
    }
    if (defined(my $message = $result->{error})) {
        # The message becomes an HTTP status line, or the status of a task.
        die(($message =~ s/[^\x20-\x7e]/?/gr) . "\n");
    }
    return $result;
}

my sub require_responsive() {
    my $timed_out = (stat state_file('timeout'))[9] // return;
    return if abs(time - $timed_out) >= $PAUSE_AFTER_TIMEOUT;
    return unavailable("agentguard is not responding; it is tried again within $PAUSE_AFTER_TIMEOUT seconds");
}

# Returns one of the results that agentguard provides for this API.
sub view(@arguments) {
    require_responsive();
    my $result = run($READ_TIMEOUT, qw(internal api), @arguments);
    return $result->{data} if $result;
    PVE::Tools::file_set_contents(state_file('timeout'), '');
    return unavailable("agentguard did not respond within $READ_TIMEOUT seconds");
}

my sub lock_within($handle, $seconds) {
    for (1 .. 10 * $seconds) {
        return 1 if flock $handle, LOCK_EX | LOCK_NB;
        Time::HiRes::sleep(0.1);
    }
    return 0;
}

# Runs a command that only reads, but may wait for a storage. One such command runs at a time, and
# its timeout does not affect other requests.
sub slow_read(@arguments) {
    require_responsive();
    open my $lock, '>', state_file('slow.lock') or die "cannot open a lock file: $!\n";
    lock_within($lock, $SLOW_LOCK_TIMEOUT) or unavailable('agentguard is busy with another check; try again shortly');
    return run($SLOW_READ_TIMEOUT, @arguments)
        // unavailable("agentguard did not respond within $SLOW_READ_TIMEOUT seconds");
}

# Raises a parameter exception unless agentguard accepts each value. `action` is the route's name.
sub validate($action, $param, @names) {
    my @pairs = map { "$_=$param->{$_}" } grep { defined $param->{$_} } @names;
    return if !@pairs;
    my $errors = view('validate', '--', $action, @pairs);
    raise_param_exc($errors) if %$errors;
    return;
}

# Writes a line to the task log. It stays one line, whatever the text contains.
sub log_line($text) {
    my $line = $text =~ s/\p{Cc}/ /gr;
    utf8::encode($line);
    say $line;
    return;
}

my sub log_report($result) {
    log_line("done: $_") for ($result->{steps} // [])->@*;
    for my $probe (($result->{probes} // [])->@*) {
        log_line("$probe->{probe} $probe->{target}: $probe->{result}, expected $probe->{expected} ($probe->{detail})");
    }
    for my $finding (($result->{findings} // [])->@*) {
        log_line("$finding->{severity}: $finding->{message}");
        log_line("  because: $finding->{because}") if defined $finding->{because};
        log_line("  fix: $_") for split /\n/, $finding->{fix} // '';
    }
    log_line($result->{message}) if defined $result->{message};
    return;
}

# Writes the result of a command to the task log, and fails the task if the command failed.
sub log_result($result, @) {
    # `enable` accepts several containers, and has a report for each.
    log_report($_) for ($result->{containers} // [$result])->@*;
    die "agentguard refused the request, or a check failed\n" if !($result->{ok} // $result->{passed});
    return;
}

# Runs a command as a task of the requesting user, and returns the task's id. `finish` receives the
# command's result and that id.
sub start_task($action, $vmid, $arguments, $finish = \&log_result) {
    my $rpcenv = PVE::RPCEnvironment::get();
    my $user = $rpcenv->get_user();
    my $work = sub ($upid, @) {
        local $ENV{AGENTGUARD_REQUESTED_BY} = $user;
        my $result = run($TASK_TIMEOUT, @$arguments) // die "agentguard did not finish within two hours\n";
        $finish->($result, $upid);
    };
    return $rpcenv->fork_worker("agentguard-$action", $vmid, $user, $work);
}

1;
