// Each panel shows its data, and each action sends the right request.
const assert = require('node:assert/strict');

const { routes } = require('../fixtures');
const { Failure } = require('../mock-api');

/** Asserts that exactly this task was started since the last call, and that it was shown. */
async function started({ api, ui }, route, parameters = {}, taskWindow = 'TaskProgress') {
    await ui.page.waitForFunction(() => window.shownTasks.length > 0);
    assert.deepEqual(api.changes, [[route, parameters]]);
    const shown = await ui.page.evaluate(() => window.shownTasks.splice(0));
    assert.deepEqual(shown, [`${taskWindow} UPID:${route.split(' ')[1]}`]);
    api.requests = [];
}

module.exports = {
    async 'guard a container'(context) {
        const { api, ui, open } = context;
        await open('overview', { overrides: { 'GET ~': { guarded: false } } });
        await ui.sees('Not guarded', 'passes the checks');
        await ui.press('Guard');
        await ui.choose('profile', 'claude');
        api.routes = routes();
        await ui.press('Guard');
        await started(context, 'POST ~/enable', { profile: 'claude' }, 'TaskViewer');
        await ui.sees('Confined', 'Strict: the allowed domains', '7 packets', 'brief.example.org (3600s left)');
        await ui.sees('nesting is on\nReason: a reason\nIn 101.conf, line 4', 'pct set');
    },

    async 'verify, roll back, disable, quarantine and release'(context) {
        const { api, ui, open } = context;
        await open('overview');
        await ui.press('Verify');
        await ui.fill('ping', ' 198.51.100.10 ');
        await ui.press('Verify');
        await started(context, 'POST ~/verify', { ping: '198.51.100.10' }, 'TaskViewer');

        await ui.press('Roll Back');
        await ui.choose('name', 'before-upgrade');
        await ui.press('Roll Back');
        await ui.answer('Roll CT 101 back to before-upgrade?', 'Yes');
        await started(context, 'POST ~/rollback', { name: 'before-upgrade' }, 'TaskViewer');

        for (const answer of ['No', 'Yes']) {
            await ui.press('Disable');
            await ui.answer('access to your LAN', answer);
        }
        await started(context, 'POST ~/disable');

        await ui.press('Quarantine');
        api.routes['POST ~/quarantine'] = () => {
            api.routes['GET ~'].quarantined = true;
            return 'UPID:~/quarantine';
        };
        await ui.answer('Quarantine CT 101?', 'Yes');
        await started(context, 'POST ~/quarantine');
        await ui.sees('Quarantined');
        await ui.hasEnabled('Release', 'Roll Back', 'Disable');
        await ui.press('Release');
        await ui.answer('Release CT 101?', 'Yes');
        await started(context, 'POST ~/release');
    },

    async 'decide on pending targets'(context) {
        const { ui, open } = context;
        await open('activity');
        await ui.select('pypi.example.org');
        await ui.press('Allow for an Hour');
        await ui.answer('reach pypi.example.org for 1h?', 'Yes');
        await started(context, 'POST ~/allow', { target: 'pypi.example.org', for: '1h' });

        await ui.select('192.168.10.20:11434');
        for (const answer of ['No', 'Yes']) {
            await ui.press('Allow Permanently');
            await ui.answer(/reach 192.168.10.20:11434\/tcp permanently\?.*local network/s, answer);
        }
        await started(context, 'POST ~/allow', { target: '192.168.10.20:11434/tcp' });

        await ui.select('3000 from');
        await ui.press('Allow for an Hour');
        await ui.answer('accept connections on port 3000 from 192.168.10.20', 'Yes');
        await started(context, 'POST ~/allow', { inbound: '3000 from 192.168.10.20', for: '1h' });

        await ui.select('192.168.10.5:8006');
        await ui.hasEnabled('Dismiss');
        await ui.press('Dismiss');
        await started(context, 'POST ~/dismiss', { target: '192.168.10.5:8006/tcp' });
    },

    async 'filter the log'({ ui, open }) {
        await open('activity');
        await ui.sees('denied a lookup', 'allowed a name', 'alice@pve');
        await ui.choose('kind', 'Policy');
        await ui.cell('denied a lookup').waitFor({ state: 'hidden' });
        await ui.sees('allowed a name');
    },

    async 'change the egress mode and the profile'(context) {
        const { ui, open } = context;
        await open('policy');
        await ui.cell('Egress mode').dblclick();
        await ui.choose('egress', 'Learn');
        await ui.press('OK');
        await started(context, 'PUT ~/policy', { egress: 'learn' });
        await ui.select('claude');
        await ui.press('Edit');
        await ui.choose('profile', 'None');
        await ui.press('OK');
        await started(context, 'PUT ~/policy', { delete: 'profile' });
    },

    async 'add entries'(context) {
        const { api, ui, open } = context;
        await open('policy');
        await ui.press('Add Destination');
        await ui.fill('target', 'http://192.168.10.30:80');
        await ui.press('Add');
        await ui.answer('reach 192.168.10.30:80 permanently?', 'No');
        assert.deepEqual(api.changes, []);
        await ui.fill('for', '8h');
        await ui.press('Add');
        await ui.answer('reach 192.168.10.30:80 for 8h?', 'Yes');
        await started(context, 'POST ~/allow', { target: '192.168.10.30:80', for: '8h' });

        await ui.press('Add Inbound Port');
        await ui.fill('inbound', '3000');
        await ui.press('Add');
        await started(context, 'POST ~/allow', { inbound: '3000' });
    },

    async 'show an error at its field'(context) {
        const { api, ui, open } = context;
        const invalid = (errors) => new Failure(400, 'Parameter verification failed.', { errors });
        await open('policy', { overrides: { 'GET ~/entry': invalid({ target: 'not a name' }) } });
        await ui.press('Add Destination');
        await ui.fill('target', 'a b');
        await ui.press('Add');
        await ui.hasFieldError('not a name');

        api.routes = { ...routes(), 'POST ~/allow': invalid({ for: 'needs a unit' }) };
        await ui.fill('target', 'new.example.org');
        await ui.fill('for', '5');
        await ui.press('Add');
        await ui.hasFieldError('needs a unit');
        assert.equal(await ui.page.locator('.x-form-invalid-under:visible').count(), 1);

        api.routes = routes();
        api.requests = [];
        await ui.fill('for', '5m');
        await ui.press('Add');
        await started(context, 'POST ~/allow', { target: 'new.example.org', for: '5m' });
    },

    async 'edit and remove entries'(context) {
        const { api, ui, open } = context;
        await open('policy');
        await ui.cell('one.example.org').dblclick();
        await ui.fill('target', '192.168.10.30');
        await ui.press('OK');
        await ui.hasFieldError('cannot replace each other');
        // An entry that was added meanwhile is kept. Inherited and expiring entries are not written.
        api.routes['GET ~/policy'].entries.push({ kind: 'domain', entry: 'late.example.org' });
        await ui.fill('target', 'new.example.org');
        await ui.press('OK');
        await started(context, 'PUT ~/policy', { domains: 'new.example.org,two.example.org,late.example.org' });

        await ui.cell('192.168.10.20:80').dblclick();
        await ui.fill('target', '192.168.10.20:81');
        await ui.press('OK');
        await ui.answer('reach 192.168.10.20:81 permanently?', 'Yes');
        await started(context, 'PUT ~/policy', { allow: '192.168.10.20:81' });

        await ui.select('@preset');
        await ui.hasEnabled('Add Destination', 'Add Inbound Port');
        await ui.select('brief.example.org');
        await ui.hasEnabled('Add Destination', 'Add Inbound Port', 'Remove');
        await ui.select('2222');
        await ui.press('Remove');
        await ui.answer('Remove 2222', 'Yes');
        await started(context, 'POST ~/revoke', { inbound: '2222' });
    },

    async 'compare with a snapshot'({ api, ui, open }) {
        await open('changes');
        await ui.isLoaded();
        await ui.choose('from', 'before-upgrade');
        await ui.press('Compare');
        await ui.sees('1.0 to 1.1', 'Startup and access', '/etc/rc.local', '3 changes over the limit', '12 files of');
        assert.deepEqual(api.requests.slice(-2), [
            ['POST ~/diff', { from: 'before-upgrade' }],
            ['GET ~/diff', { upid: 'UPID:~/diff' }],
        ]);
    },

    async 'view a run'({ ui, open }) {
        await open('runs');
        await ui.sees('Exit status 3', '42s', 'CT 9001 (kept)');
        await ui.cell('fix-tests').dblclick();
        await ui.sees("make 'two words'", 'Sent 10 B, received 20 B', 'denied.example.org (2 times)');
        await ui.openWindowTab('Output');
        await ui.sees('Earlier output is omitted', 'the output');
    },

    async 'open a container from the datacenter'({ ui, open }) {
        await open('datacenter');
        await ui.sees('Confined', '1 guarded container');
        await ui.select('coder');
        await ui.press('Open');
        const opened = await ui.page.evaluate(() => [window.selectedResource, Ext.state.Manager.get('lxctab').value]);
        assert.deepEqual(opened, ['lxc/101', 'agentguard-activity']);
    },
};
