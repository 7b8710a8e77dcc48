// The empty, loading and error states, polling, and faults in the script itself.
const assert = require('node:assert/strict');
const { setTimeout: sleep } = require('node:timers/promises');

const { routes } = require('../fixtures');
const { Failure } = require('../mock-api');

const containerTabs = ['overview', 'activity', 'policy', 'changes', 'runs'];
const never = () => new Promise(() => {});
const status = (changes) => ({ 'GET ~': { ...routes()['GET ~'], ...changes } });
const reload = (ui) => ui.page.evaluate(() => Ext.ComponentQuery.query('agentguardPanel')[0].reload());

module.exports = {
    async 'empty panels'({ ui, open }) {
        const empty = [
            ['overview', { 'GET ~': { guarded: false }, 'GET ~/check': { findings: [] } }, 'No problems were found.'],
            ['activity', { 'GET ~/pending': [], 'GET ~/log': [] }, 'No denied target', 'No such event'],
            ['policy', { 'GET ~/policy': { ...routes()['GET ~/policy'], entries: [] } }, 'The policy has no entries.'],
            ['changes', { 'GET /nodes/pve1/lxc/101/snapshot': [{ name: 'current' }] }, 'has no snapshot'],
            ['runs', { 'GET ~/runs': [] }, 'has no runs'],
            ['datacenter', { 'GET /nodes/pve1/agentguard': [] }, 'No node has reported', '0 guarded containers'],
        ];
        for (const [tab, overrides, ...texts] of empty) {
            await open(tab, { overrides });
            await ui.sees(...texts);
        }
    },

    async 'an unguarded container'({ ui, open }) {
        const overrides = { 'GET ~': { guarded: false }, 'GET ~/check': { verdict: 'refuse', findings: [] } };
        for (const tab of containerTabs) {
            await open(tab, { overrides });
            await ui.sees(tab === 'overview' ? 'would not pass the checks' : 'This container is not guarded.');
        }
    },

    async 'missing rules are shown even in quarantine'({ ui, open }) {
        await open('overview', { overrides: status({ kernel: 'unconfined', quarantined: true, service: false }) });
        await ui.sees('Not confined', 'The agentguard service is not running.');
        await ui.hasEnabled('Guard', 'Release', 'Roll Back', 'Disable');
    },

    async 'loading, failing and recovering'({ api, ui, open }) {
        await open('overview', { overrides: { 'GET ~': never } });
        await ui.sees('Loading...');
        await ui.hasEnabled();
        api.routes['GET ~'] = new Failure(503, 'agentguard does not answer.\n');
        await reload(ui);
        await ui.sees('agentguard does not answer.');
        await ui.hasEnabled('Quarantine');
        api.routes = { ...routes(), 'GET ~/check': new Failure(503, 'too slow') };
        await reload(ui);
        await ui.isLoaded();
        await ui.sees('Confined', 'could not be checked: too slow');
    },

    async 'a slow check does not delay the status'({ ui, open }) {
        await open('overview', { overrides: { 'GET ~/check': never } });
        await ui.sees('Confined', 'Checking the configuration...');
    },

    async 'a node without the package'({ ui, open }) {
        for (const [index, tab] of containerTabs.entries()) {
            const failure = new Failure(501, 'not implemented', { inHttpStatus: index % 2 === 1 });
            await open(tab, { overrides: { 'GET ~': failure } });
            await ui.sees('agentguard-plugin is not installed on node pve1');
        }
    },

    async 'failing nodes do not hide the others'({ ui, open }) {
        const online = ['pve1', 'bare', 'slow', 'lost'].map((node) => ({ node, status: 'online' }));
        const overrides = {
            'GET /nodes': [...online, { node: 'off', status: 'offline' }],
            'GET /nodes/slow/agentguard': never,
            'GET /nodes/lost/agentguard': new Failure(595, 'No route to host', { inHttpStatus: true }),
        };
        await open('datacenter', { overrides });
        await ui.sees('coder', 'not installed on node bare', 'Loading...', '595: No route', 'The node is offline.');
    },

    async 'polling keeps the selection, and pauses while the page is hidden'({ api, ui, open }) {
        const setHidden = (value) =>
            ui.page.evaluate((hidden) => {
                Object.defineProperty(document, 'hidden', { value: hidden, configurable: true });
            }, value);
        const isQuiet = async () => {
            await sleep(700);
            api.requests = [];
            await sleep(700);
            assert.deepEqual(api.requests, []);
        };
        await open('activity');
        await ui.select('pypi.example.org');
        await ui.page.evaluate(() => void (Ext.ComponentQuery.query('agentguardPanel')[0].pollSeconds = 0.1));
        await reload(ui);
        api.routes['GET ~/pending'].unshift({ target: 'first.example.org', runs: [] });
        await ui.sees('first.example.org');
        assert.match(await ui.page.innerText('.x-grid-item-selected'), /pypi.example.org/);

        await setHidden(true);
        await isQuiet();
        await setHidden(false);
        await ui.eventually(() => assert.notDeepEqual(api.requests, []));
        await ui.page.evaluate(() => window.showResource('PVE.lxc.Config', { vmid: 101 }, 'summary'));
        await isQuiet();
    },

    async "a fault in the panels leaves Proxmox's UI working"({ ui, open }) {
        await open('activity', { overrides: { 'GET ~/pending': [{ unexpected: true }] } });
        await ui.sees('Cannot read properties');

        await ui.page.evaluate(() => void (Agentguard.Runs.prototype.plugins = 'missing'));
        await open('runs');
        await ui.sees('This panel could not be opened');
        await ui.page.evaluate(() => void delete Agentguard.Runs.prototype.plugins);

        const tabs = await ui.page.evaluate(() => window.showResource('PVE.lxc.Config', {}, 'summary', null));
        assert.deepEqual(tabs, ['Summary']);
        await ui.sees('The summary');
    },
};
