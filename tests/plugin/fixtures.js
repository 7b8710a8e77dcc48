// The results of the routes. Every free-form text passes through `text`, so that a test can make it hostile.

const owner = [
    'Audit',
    'Console',
    'PowerMgmt',
    'Snapshot',
    'Snapshot.Rollback',
    'Config.Options',
    'Config.Network',
].map((name) => `VM.${name}`);

const roles = {
    auditor: { '/vms/101': ['VM.Audit'] },
    // Sys.Modify on the container's path must not count.
    owner: { '/vms/101': [...owner, 'Sys.Modify'] },
    admin: { '/vms/101': owner, '/': [...owner, 'Sys.Modify'] },
};

const time = 1700000000;

function status(text) {
    return {
        guarded: true,
        service: true,
        state: 'running',
        kernel: 'confined',
        quarantined: false,
        egress: 'strict',
        profile: text('claude'),
        domains: [text('api.example.org')],
        doors: [text('192.168.10.20:80')],
        inbound: [text('22')],
        expiring: [{ entry: text('brief.example.org'), inbound: false, expires: Date.now() / 1000 + 3600 }],
        secrets: [text('token')],
        waivers: [text('dev0')],
        addresses: ['192.168.10.51'],
        blocked: { lan: 3, other: 4 },
        proxmox_layer_off: [text('firewall off')],
        proxy_down: { severity: 'warn', message: text('proxy down') },
        full: [text('table full')],
        last_snapshot: text('agentguard-base'),
        last_snapshot_time: time,
        snapshot_problem: text('no space'),
        last_refusal: { time, text: text('refused') },
    };
}

function changes(text) {
    return {
        packages: [{ manager: text('npm'), name: text('left-pad'), from: text('1.0'), to: text('1.1') }],
        files: [
            { path: text('/srv/notes'), change: 'added', kind: 'directory', area: 'other' },
            {
                path: text('/etc/rc.local'),
                change: 'changed',
                kind: 'file',
                area: 'startup',
                details: [text('setuid')],
            },
        ],
        files_of_packages: 12,
        logs_and_caches: 1,
    };
}

function run(text) {
    const copied = { from: text('/srv/out'), to: text('/root/out'), entries: 2, notes: [text('skipped a link')] };
    return {
        run: 7,
        name: text('fix-tests'),
        vmid: 9001,
        state: 'finished',
        created: time,
        started: time,
        ended: time + 42,
        status: 3,
        kept: text('you asked'),
        command: ['make', 'two words'],
        allow: [text('extra.example.org')],
        report: {
            changes: changes(text),
            commits: [{ repository: text('/srv/repo'), id: text('abc123'), subject: text('Fix it') }],
            names: [text('resolved.example.org')],
            bytes: { sent: 10, received: 20 },
            denied: [{ target: text('denied.example.org'), count: 2 }],
            requests: { [text('secret.example.org')]: { count: 5, refused: 1, tokens: null } },
            copied_in: [copied],
            copied_out: [copied],
            transcript: text('/var/transcript'),
            salvaged: { [text('/tmp/work')]: text('/var/saved') },
            notes: [text('a note')],
            errors: [text('an error')],
        },
    };
}

function routes({ role = 'admin', text = (plain) => plain } = {}) {
    const finding = { message: text('nesting is on'), because: text('a reason'), fix: text('pct set'), line: 4 };
    const findings = [{ ...finding, severity: 'warn', file: text('101.conf') }];
    const pending = (target, rest) => ({ target, allow: target, count: 2, first: time, last: time, runs: [], ...rest });
    const entry = (kind, name, rest) => ({ kind, entry: text(name), inherited: false, expires: null, ...rest });
    const container = { node: 'pve1', state: 'running', kernel: 'confined', egress: 'strict', profile: text('claude') };
    return {
        // A value of 0 means that the privilege is held, but does not propagate.
        'GET /access/permissions': ({ path }) => ({
            [path]: Object.fromEntries((roles[role][path] ?? []).map((name) => [name, 0])),
        }),
        'GET /nodes': [{ node: 'pve1', status: 'online' }],
        'GET /nodes/pve1/agentguard': [{ ...container, vmid: 101, name: text('coder'), pending: 4 }],
        'GET /nodes/pve1/agentguard/doctor': { findings },
        'GET /nodes/pve1/lxc/101/snapshot': [
            { name: 'current' },
            { name: 'agentguard-base', snaptime: time },
            { name: text('before-upgrade'), snaptime: time + 60 },
        ],
        'GET ~': status(text),
        'GET ~/check': { verdict: 'start', findings },
        'GET ~/pending': [
            pending(text('pypi.example.org'), { runs: [7] }),
            pending(text('192.168.10.20:11434/tcp'), { lan: true }),
            pending('3000 from 192.168.10.20', { lan: true, inbound: true }),
            pending('192.168.10.5:8006/tcp', { allow: null }),
        ],
        'GET ~/log': ({ kind }) =>
            [
                { time, kind: 'lookup', text: text('denied a lookup') },
                { time, kind: 'policy', text: text('allowed a name'), user: text('alice@pve') },
            ].filter((event) => !kind || event.kind === kind),
        'GET ~/policy': {
            egress: 'strict',
            profile: text('claude'),
            profiles: [text('claude'), text('codex')],
            secrets: [text('token')],
            entries: [
                entry('domain', '@preset', { inherited: true }),
                entry('domain', 'one.example.org'),
                entry('domain', 'two.example.org'),
                entry('domain', 'brief.example.org', { expires: Date.now() / 1000 + 3600 }),
                entry('lan', '192.168.10.20:80'),
                entry('inbound', '2222'),
            ],
        },
        'GET ~/entry': ({ target, inbound }) =>
            inbound
                ? { kind: 'inbound', entry: inbound }
                : { kind: /192/.test(target) ? 'lan' : 'domain', entry: target.replace('http://', '') },
        'GET ~/diff': { ...changes(text), omitted: 3 },
        'GET ~/runs': [run(text)],
        'GET ~/runs/7': run(text),
        'GET ~/runs/7/output': { text: text('the output'), truncated: true },
    };
}

module.exports = { routes };
