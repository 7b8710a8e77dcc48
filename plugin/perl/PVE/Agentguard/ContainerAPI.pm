package PVE::Agentguard::ContainerAPI;

# The routes below /nodes/{node}/lxc/{vmid}/agentguard.
#
# Whatever can loosen the guard needs Sys.Modify on /. No route offers `waive`, `chain`, secrets,
# `exec`, `cp` or `run`, which would give the caller root on the node, or a key.

use v5.36;

use PVE::Agentguard::Command;
use PVE::Agentguard::DiffStore;
use PVE::Exception qw(raise_param_exc);
use PVE::JSONSchema qw(get_standard_option);
use PVE::RPCEnvironment;

use base qw(PVE::RESTHandler);

my $ADMINISTRATOR = ['perm', '/', ['Sys.Modify']];
my @POLICY_KEYS = qw(profile egress blocked domains allow inbound);
my @PROBE_TARGETS = qw(ping name lan router);

my sub on_container(@privileges) { return ['perm', '/vms/{vmid}', \@privileges] }

my sub text($description, %schema) {
    return {
        type => 'string',
        description => $description,
        pattern => '[\x20-\x7e]*',
        maxLength => 32768,
        optional => 1,
        %schema,
    };
}

my %ENTRY = (
    target => text('An address or network with an optional port, a domain name, a preset or a URL.'),
    inbound => text("A port of the container, such as 3000 or '3000 from 192.168.1.0/24'."),
);
my %RUN = (run => { type => 'integer', minimum => 1, description => "The run's number." });
my $SNAPSHOT = text('The name of a snapshot. The default is the base.', pattern => '[a-zA-Z0-9][\w-]{0,39}');
my $OBJECT = { type => 'object' };
my $LIST = { type => 'array', items => $OBJECT };

# Registers a route. All but GET return the id of a task.
my sub route($method, $path, %route) {
    my $properties = {
        node => get_standard_option('pve-node'),
        vmid => get_standard_option('pve-vmid'),
        ($route{parameters} // {})->%*,
    };
    return __PACKAGE__->register_method({
        name => lc("${method}_$path") =~ s/\W+/_/gr,
        path => $path,
        method => $method,
        description => $route{description},
        protected => 1,
        proxyto => 'node',
        permissions => { check => $route{needs} },
        parameters => { additionalProperties => 0, properties => $properties },
        returns => $route{returns} // { type => 'string', description => "The task's id." },
        code => $route{code},
    });
}

my sub view($name, $param, @arguments) { return PVE::Agentguard::Command::view($name, $param->{vmid}, @arguments) }

my sub options($param, @names) { return PVE::Agentguard::Command::options($param, @names) }

my sub validate($action, $param, @names) { return PVE::Agentguard::Command::validate($action, $param, @names) }

# Starts `agentguard ACTION VMID ARGUMENT...` as a task.
my sub change($action, $param, @arguments) {
    return PVE::Agentguard::Command::start_task($action, $param->{vmid}, [$action, $param->{vmid}, '--yes', @arguments]);
}

my sub user() { return PVE::RPCEnvironment::get()->get_user() }

my sub has_privilege($param, $privilege) {
    return PVE::RPCEnvironment::get()->check(user(), "/vms/$param->{vmid}", [$privilege], 1);
}

my sub require_administrator_for($param, @names) {
    PVE::RPCEnvironment::get()->check(user(), '/', ['Sys.Modify']) if options($param, @names);
    return;
}

# Returns the arguments for a target, an inbound entry or both.
my sub entry_arguments($param) {
    raise_param_exc({ target => 'specify target or inbound' }) if !options($param, keys %ENTRY);
    return (options($param, 'inbound'), '--', $param->{target} // ());
}

for my $read (
    ['', 'status', $OBJECT, 'Show whether the container is guarded, and what is enforced.'],
    ['pending', 'pending', $LIST, 'List the denied targets that await a decision.'],
    ['policy', 'policy', $OBJECT, "Show the container's policy."],
    ['runs', 'runs', $LIST, "List the container's runs, without their commands."],
) {
    my ($path, $name, $returns, $description) = @$read;
    route GET => $path,
        description => $description,
        needs => on_container('VM.Audit'),
        returns => $returns,
        code => sub ($param) { view($name, $param) };
}

route GET => 'check',
    description => 'Check whether the container would be allowed to start.',
    needs => on_container('VM.Audit'),
    returns => $OBJECT,
    code => sub ($param) { PVE::Agentguard::Command::slow_read(qw(internal api check), $param->{vmid})->{data} };

route GET => 'log',
    description => "Read the container's log, newest first. The entries of runs need VM.Console.",
    needs => on_container('VM.Audit'),
    parameters => {
        kind => text('List only entries of this kind.', pattern => '[a-z]{1,20}'),
        limit => { type => 'integer', minimum => 1, maximum => 5000, default => 500, optional => 1 },
    },
    returns => $LIST,
    code => sub ($param) {
        return view('log', $param, options($param, qw(kind limit)), has_privilege($param, 'VM.Console') ? '--runs' : ());
    };

route GET => 'runs/{run}',
    description => "Show a run's command and report.",
    needs => on_container('VM.Console'),
    parameters => \%RUN,
    returns => $OBJECT,
    code => sub ($param) { view('run', $param, '--', $param->{run}) };

route GET => 'runs/{run}/output',
    description => "Read the end of a run's output.",
    needs => on_container('VM.Console'),
    parameters => \%RUN,
    returns => $OBJECT,
    code => sub ($param) { view('output', $param, '--', $param->{run}) };

route POST => 'diff',
    description => "Compare the container's files with a snapshot.",
    needs => on_container('VM.Console'),
    parameters => { from => $SNAPSHOT },
    code => sub ($param) {
        my ($vmid, $user) = ($param->{vmid}, user());
        my $store = sub ($result, $upid) {
            PVE::Agentguard::DiffStore::save($vmid, $user, $upid, $result->{data});
            PVE::Agentguard::Command::log_line("compared CT $vmid with its snapshot $result->{data}{from}");
        };
        my @arguments = (qw(internal api diff), $vmid, options($param, 'from'));
        return PVE::Agentguard::Command::start_task('diff', $vmid, \@arguments, $store);
    };

route GET => 'diff',
    description => 'Read the result of your latest comparison.',
    needs => on_container('VM.Console'),
    parameters => { upid => { type => 'string', maxLength => 512, description => "The id of the comparison's task." } },
    returns => $OBJECT,
    code => sub ($param) { PVE::Agentguard::DiffStore::load($param->{vmid}, user(), $param->{upid}) };

route POST => 'verify',
    description => 'Test the firewall rules from inside the container. Naming targets needs Sys.Modify on /.',
    needs => on_container('VM.Console'),
    parameters => { map { $_ => text("As for `agentguard verify --$_`.") } @PROBE_TARGETS },
    code => sub ($param) {
        require_administrator_for($param, @PROBE_TARGETS);
        validate('verify', $param, @PROBE_TARGETS);
        my @arguments = ('verify', $param->{vmid}, options($param, @PROBE_TARGETS));
        return PVE::Agentguard::Command::start_task('verify', $param->{vmid}, \@arguments);
    };

route POST => 'enable',
    description => 'Guard the container. Choosing a profile needs Sys.Modify on /.',
    needs => on_container(qw(VM.Config.Options VM.Config.Network VM.Snapshot)),
    parameters => { profile => text('The profile to assign.') },
    code => sub ($param) {
        require_administrator_for($param, 'profile');
        validate('enable', $param, 'profile');
        return change('enable', $param, options($param, 'profile'));
    };

route POST => 'rollback',
    description => 'Roll the container back to a snapshot. It stays guarded. Deleting newer snapshots needs VM.Snapshot.',
    needs => on_container('VM.Snapshot.Rollback'),
    parameters => { name => $SNAPSHOT },
    code => sub ($param) {
        my @options = has_privilege($param, 'VM.Snapshot') ? () : '--keep-snapshots';
        return change('rollback', $param, @options, '--', $param->{name} // ());
    };

for my $switch (
    ['quarantine', on_container('VM.PowerMgmt'), "Block the container's traffic, freeze it, and take a snapshot."],
    ['release', $ADMINISTRATOR, 'Release the container from quarantine.'],
    ['disable', $ADMINISTRATOR, 'Stop guarding the container.'],
) {
    my ($action, $needs, $description) = @$switch;
    route POST => $action, description => $description, needs => $needs, code => sub ($param) { change($action, $param) };
}

route GET => 'entry',
    description => 'Validate a target or an inbound entry, and return its kind and canonical form.',
    needs => $ADMINISTRATOR,
    parameters => \%ENTRY,
    returns => $OBJECT,
    code => sub ($param) {
        raise_param_exc({ target => 'specify either target or inbound' })
            if defined($param->{target}) == defined($param->{inbound});
        validate('entry', $param, keys %ENTRY);
        return PVE::Agentguard::Command::view('entry', options($param, keys %ENTRY));
    };

route POST => 'allow',
    description => 'Allow a target or an inbound port.',
    needs => $ADMINISTRATOR,
    parameters => { %ENTRY, for => text('How long the entry lasts, such as 1h. The default is no limit.') },
    code => sub ($param) {
        my @entry = entry_arguments($param);
        validate('allow', $param, 'for', keys %ENTRY);
        return change('allow', $param, options($param, 'for'), @entry);
    };

route POST => 'revoke',
    description => 'Remove an entry, and cut off the connections that use it.',
    needs => on_container('VM.PowerMgmt'),
    parameters => \%ENTRY,
    code => sub ($param) {
        my @entry = entry_arguments($param);
        validate('revoke', $param, keys %ENTRY);
        return change('revoke', $param, @entry);
    };

route POST => 'dismiss',
    description => 'Remove a denied target from the pending list, without allowing it.',
    needs => $ADMINISTRATOR,
    parameters => { target => text('The target, as listed by `pending`.', optional => 0) },
    code => sub ($param) {
        my @arguments = ('pending', $param->{vmid}, "--dismiss=$param->{target}");
        return PVE::Agentguard::Command::start_task('dismiss', $param->{vmid}, \@arguments);
    };

route PUT => 'policy',
    description => "Change keys of the container's policy. A list replaces the section's list.",
    needs => $ADMINISTRATOR,
    parameters => {
        (map { $_ => text("As for `agentguard set --$_`.") } @POLICY_KEYS),
        delete => text('The keys to reset to their defaults, separated by commas.'),
    },
    code => sub ($param) {
        my @options = options($param, @POLICY_KEYS, 'delete');
        raise_param_exc({ egress => 'specify at least one key to change' }) if !@options;
        for my $key (split /,/, $param->{delete} // '') {
            raise_param_exc({ delete => 'only these keys can be reset: ' . join(', ', @POLICY_KEYS) })
                if !grep { $key =~ /^ *$_ *\z/ } @POLICY_KEYS;
        }
        validate('policy', $param, @POLICY_KEYS);
        my @arguments = ('set', $param->{vmid}, '--yes', @options);
        return PVE::Agentguard::Command::start_task('policy', $param->{vmid}, \@arguments);
    };

1;
