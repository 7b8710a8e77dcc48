// Tests the panels in Chromium, on ExtJS with a stand-in for Proxmox's classes. Run it with `make test-panels`.
const { test } = require('node:test');
const { chromium } = require('playwright-core');

const { routes } = require('./fixtures');
const { MockApi } = require('./mock-api');
const { Ui, launch } = require('./ui');

const api = new MockApi();
let ui;

/** Opens a tab of CT 101, or the datacenter's tab. `overrides` replaces the results of some routes. */
async function open(tab, { overrides, ...options } = {}) {
    api.routes = { ...routes(options), ...overrides };
    api.requests = [];
    const itemId = ['overview', 'datacenter'].includes(tab) ? 'agentguard' : `agentguard-${tab}`;
    const resource = tab === 'datacenter' ? ['PVE.dc.Config', {}] : ['PVE.lxc.Config', { node: 'pve1', vmid: 101 }];
    await ui.page.evaluate((args) => window.showResource(...args), [...resource, itemId]);
}

// All cases share one page, because starting Chromium and ExtJS costs more than any of them.
test('the panels', async (suite) => {
    const browser = await launch(chromium);
    try {
        const url = await api.start();
        ui = new Ui(await browser.newPage({ viewport: { width: 1200, height: 900 } }), 20000);
        await ui.page.goto(url, { timeout: 120000 });
        await ui.isIntact();
        await ui.page.waitForFunction(() => Boolean(window.showResource));

        for (const group of ['actions', 'privileges', 'states', 'hostile-text']) {
            for (const [name, run] of Object.entries(require(`./cases/${group}`))) {
                await suite.test(`${group}: ${name}`, async () => {
                    await run({ api, ui, open });
                    await ui.isIntact();
                });
            }
        }
    } finally {
        await browser.close();
        api.stop();
    }
});
