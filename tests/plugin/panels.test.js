// Tests the panels in Chromium, on ExtJS with a stand-in for Proxmox's classes. Run it with `make test-panels`.
const { after, before, test } = require('node:test');
const { chromium } = require('playwright-core');

const { routes } = require('./fixtures');
const { MockApi } = require('./mock-api');
const { Ui, launch } = require('./ui');

// All cases share one page, because starting Chromium and ExtJS costs more than any of them.
const api = new MockApi();
let browser;
let ui;

before(async () => {
    browser = await launch(chromium);
    ui = new Ui(await browser.newPage({ viewport: { width: 1200, height: 900 } }), 20000);
    await ui.page.goto(await api.start(), { timeout: 120000 });
    await ui.isIntact();
    await ui.page.waitForFunction(() => Boolean(window.showResource));
});

after(async () => {
    await browser?.close();
    api.stop();
});

/** Opens a tab of CT 101, or the datacenter's tab. `overrides` replaces the results of some routes. */
async function open(tab, { overrides, ...options } = {}) {
    api.routes = { ...routes(options), ...overrides };
    api.requests = [];
    const itemId = ['overview', 'datacenter'].includes(tab) ? 'agentguard' : `agentguard-${tab}`;
    const resource = tab === 'datacenter' ? ['PVE.dc.Config', {}] : ['PVE.lxc.Config', { node: 'pve1', vmid: 101 }];
    await ui.page.evaluate((args) => window.showResource(...args), [...resource, itemId]);
}

for (const group of ['actions', 'privileges', 'states', 'hostile-text']) {
    for (const [name, run] of Object.entries(require(`./cases/${group}`))) {
        test(`${group}: ${name}`, async () => {
            await run({ api, ui, open });
            await ui.isIntact();
        });
    }
}
