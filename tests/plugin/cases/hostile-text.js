// Text from the agent or the server is shown literally. The runner also checks that none of it became an element.
const { Failure } = require('../mock-api');
const { hostile } = require('../ui');

const options = { text: hostile };
const seesLiterally = (ui, ...labels) => ui.sees(...labels.map(hostile));
const changeTexts = ['npm', 'left-pad', '1.0', '1.1', '/srv/notes', '/etc/rc.local', 'setuid'];
const findingTexts = ['nesting is on', 'a reason', 'pct set', '101.conf'];

module.exports = {
    'the payload runs if it is not encoded': ({ ui }) => ui.provePayload(hostile('name')),

    async overview({ ui, open }) {
        await open('overview', options);
        await seesLiterally(ui, 'claude', 'api.example.org', '192.168.10.20:80', '22', 'brief.example.org', 'token');
        await seesLiterally(ui, 'dev0', 'firewall off', 'proxy down', 'table full', 'agentguard-base', 'no space');
        await seesLiterally(ui, 'refused', ...findingTexts);
        await ui.press('Roll Back');
        await ui.choose('name', hostile('before-upgrade'));
        await ui.press('Roll Back');
        await ui.answer(hostile('before-upgrade'), 'No');
    },

    async activity({ ui, open }) {
        await open('activity', options);
        await seesLiterally(ui, 'denied a lookup', 'alice@pve');
        for (const target of ['pypi.example.org', '192.168.10.20:11434/tcp'].map(hostile)) {
            await ui.hasTooltip(target);
            await ui.select(target);
            await ui.press('Allow Permanently');
            await ui.answer(target, 'No');
        }
    },

    async policy({ ui, open }) {
        await open('policy', options);
        await seesLiterally(ui, 'claude', 'token', '@preset', '2222');
        await ui.select(hostile('one.example.org'));
        await ui.press('Remove');
        await ui.answer(hostile('one.example.org'), 'No');
        await ui.cell(hostile('claude')).dblclick();
        await ui.choose('profile', hostile('codex'));
    },

    async changes({ ui, open }) {
        await open('changes', options);
        await ui.press('Compare');
        await seesLiterally(ui, ...changeTexts);
        await ui.hasTooltip(hostile('/etc/rc.local'));
    },

    async 'a name cannot reverse its own text'({ ui, open }) {
        await open('changes', { text: (plain) => `${plain}\u202etxt.sh` });
        await ui.press('Compare');
        await ui.sees('/srv/notes\\u{202e}txt.sh');
    },

    async runs({ api, ui, open }) {
        await open('runs', options);
        api.routes['GET ~/runs/7'].command = ['<img src=x onerror=window.injected=1>'];
        await ui.cell(hostile('fix-tests')).dblclick();
        await ui.sees(`Run 7 (${hostile('fix-tests')})`, "'<img src=x onerror=window.injected=1>'");
        await seesLiterally(ui, 'you asked', 'extra.example.org', '/srv/repo', 'abc123', 'Fix it', '/srv/out');
        await seesLiterally(ui, 'resolved.example.org', 'denied.example.org', 'secret.example.org', '/root/out');
        await seesLiterally(ui, 'skipped a link', '/var/transcript', '/tmp/work', '/var/saved', 'a note', 'an error');
        await ui.openWindowTab('Changes');
        await seesLiterally(ui, ...changeTexts);
        await ui.openWindowTab('Output');
        await seesLiterally(ui, 'the output');
    },

    async datacenter({ ui, open }) {
        await open('datacenter', options);
        await seesLiterally(ui, 'coder', 'claude');
        await ui.select('1 guarded container');
        await ui.press('Run Doctor');
        await seesLiterally(ui, ...findingTexts);
    },

    async errors({ ui, open }) {
        const failure = new Failure(500, hostile('message'));
        await open('runs', { overrides: { 'GET ~/runs': failure } });
        await seesLiterally(ui, 'message');
        await ui.isIntact();

        const inStatusLine = new Failure(596, hostile('reason'), { inHttpStatus: true });
        await open('datacenter', { overrides: { 'GET /nodes/pve1/agentguard': inStatusLine } });
        await seesLiterally(ui, 'reason');
        await ui.isIntact();

        await open('changes', { overrides: { 'POST ~/diff': failure } });
        await ui.press('Compare');
        await ui.answer(hostile('message'), 'OK');
        await ui.isIntact();

        const invalid = new Failure(400, 'Invalid', { errors: { target: hostile('field') } });
        await open('policy', { overrides: { 'GET ~/entry': invalid } });
        await ui.press('Add Destination');
        await ui.fill('target', hostile('typed'));
        await ui.press('Add');
        await ui.hasFieldError(hostile('field'));
        await ui.page.hover('input[name=target]');
    },
};
