// The browser's steps of web-ui.sh. Reads the name of a step from each line of its input, and replies "ok".
// If SCREENSHOT_DIR is set, it saves a screenshot of each panel there, in both themes.
const assert = require('node:assert/strict');
const readline = require('node:readline');
const { chromium } = require('playwright-core');

const { Ui, hostile, launch } = require('../../plugin/ui');

const [user, password] = process.argv.slice(2);
let browser;
let page;
let ui;

async function screenshot(name) {
    for (const colorScheme of process.env.SCREENSHOT_DIR ? ['dark', 'light'] : []) {
        await page.emulateMedia({ colorScheme });
        await page.screenshot({ path: `${process.env.SCREENSHOT_DIR}/${name}-${colorScheme}.png` });
    }
}

async function openTab(title) {
    await page.click(`.x-treelist-item-text:text-is("${title}")`);
    await ui.isLoaded();
}

async function closeWindow() {
    await page.locator('.x-window:visible .x-tool-close').last().click();
}

async function awaitTaskLog(...texts) {
    await ui.sees(...texts, 'TASK OK');
    await closeWindow();
}

/** Waits for a task's progress window to open and to close. */
async function awaitProgress(description) {
    const progress = page.locator('.x-window:visible', { hasText: `Task: CT 101 - ${description}` });
    await progress.waitFor();
    await progress.waitFor({ state: 'hidden' });
    assert.deepEqual(await page.locator('.x-message-box:visible').allInnerTexts(), []);
}

async function setEgress(label) {
    await ui.cell('Egress mode').dblclick();
    await ui.choose('egress', label);
    await ui.press('OK');
    await awaitProgress('Change Policy');
}

const steps = {
    async 'log in'() {
        browser = await launch(chromium);
        page = await browser.newPage({ ignoreHTTPSErrors: true, viewport: { width: 1400, height: 900 } });
        ui = new Ui(page, 90000);
        await page.goto('https://127.0.0.1:8006/');
        await ui.fill('username', user);
        await ui.fill('password', password);
        await page.waitForFunction(() => Ext.ComponentQuery.query('field[name=realm]')[0].getStore().getCount() > 0);
        await ui.choose('realm', 'Proxmox VE authentication');
        await ui.press('Login');
        await ui.answer('subscription', 'OK');
        await ui.provePayload(hostile('name'));
    },

    async 'guard the container'() {
        await page.waitForFunction(() => Boolean(Ext.ComponentQuery.query('pveResourceTree')[0].selectById('lxc/101')));
        await ui.sees('Container 101');
        await openTab('agentguard');
        await ui.sees('Not guarded', 'passes the checks');
        await screenshot('unguarded');
        await ui.press('Guard');
        await ui.sees('Guard Container');
        await screenshot('guard');
        await ui.press('Guard');
        await awaitTaskLog('Task viewer: CT 101 - Guard');
        await ui.sees('The kernel enforces the policy');
    },

    async 'open the activity'() {
        await openTab('Activity');
        await ui.sees('No denied target');
    },

    async 'allow the denied target for an hour'() {
        await ui.select(/^192\.168\.10\.20:11434/);
        await screenshot('activity');
        await ui.press('Allow for an Hour');
        await screenshot('confirm');
        await ui.answer(/reach 192\.168\.10\.20:11434.* for 1h.*local network/s, 'Yes');
        await awaitProgress('Allow Traffic');
        await ui.cell(/^192\.168\.10\.20:11434\/tcp$/).waitFor({ state: 'hidden' });
        await ui.select(/^192\.168\.10\.20:80/);
        await ui.press('Dismiss');
        await awaitProgress('Dismiss');
        await ui.sees('No denied target');
    },

    async 'add and edit an entry'() {
        await openTab('Policy');
        await ui.sees(' left)');
        await ui.press('Add Destination');
        await screenshot('add');
        await ui.fill('target', hostile('name'));
        await ui.press('Add');
        await ui.hasFieldError(/./);
        await screenshot('field-error');
        await ui.isIntact();
        await ui.fill('target', 'http://192.168.10.20:81');
        await ui.press('Add');
        await ui.answer('reach 192.168.10.20:81/tcp permanently', 'Yes');
        await awaitProgress('Allow Traffic');
        await ui.cell('192.168.10.20:81').dblclick();
        await ui.fill('target', '192.168.10.20:80');
        await ui.press('OK');
        await ui.answer('reach 192.168.10.20:80 permanently', 'Yes');
        await awaitProgress('Change Policy');
    },

    async 'remove the entry'() {
        await ui.select('192.168.10.20:80');
        await screenshot('policy');
        await ui.press('Remove');
        await ui.answer('Remove 192.168.10.20:80', 'Yes');
        await awaitProgress('Revoke Access');
    },

    'change the egress mode': () => setEgress('None: no internet'),

    'restore the egress mode': () => setEgress('Inherit'),

    async 'verify the container'() {
        await openTab('agentguard');
        await ui.sees('only the kernel rules');
        await screenshot('overview');
        await ui.press('Verify');
        // The default targets are on the real internet.
        const targets = {
            ping: '198.51.100.10',
            name: 'www.example.org',
            lan: '192.168.10.20:80',
            router: '192.168.10.1',
        };
        for (const [name, value] of Object.entries(targets)) {
            await ui.fill(name, value);
        }
        await screenshot('verify');
        await ui.press('Verify');
        await awaitTaskLog('Verify Confinement');
    },

    async 'see the hostile file name'() {
        await openTab('Changes');
        await ui.press('Compare');
        await awaitProgress('Compare with Snapshot');
        await ui.hasTooltip(`/root/${hostile('name')}`);
        await screenshot('changes');
    },

    async 'see the hostile run'() {
        await openTab('Runs');
        await screenshot('runs');
        await ui.cell('hostile').dblclick();
        await ui.sees('Run 1 (hostile)', '<img src=x');
        await screenshot('run-report');
        await ui.openWindowTab('Changes');
        await ui.sees(`/root/${hostile('name')}`);
        await ui.openWindowTab('Output');
        await ui.sees(hostile('name'));
        await screenshot('run-output');
        await ui.isIntact();
        await closeWindow();
        await openTab('Activity');
        await ui.sees('<img src=x');
    },

    async 'run the doctor and open the container'() {
        await ui.select('Datacenter');
        await page.waitForSelector('.x-treelist-item-text:text-is("Cluster")');
        await openTab('agentguard');
        await ui.select('1 guarded container');
        await screenshot('datacenter');
        await ui.press('Run Doctor');
        await ui.sees('Doctor: pve1');
        await ui.isLoaded();
        await screenshot('doctor');
        await closeWindow();
        await ui.select('Confined');
        await ui.press('Open');
        await ui.sees('Container 101', 'The kernel enforces the policy');
    },

    async 'quarantine the container'() {
        await ui.press('Quarantine');
        await ui.answer('Quarantine CT 101?', 'Yes');
        await awaitProgress('Quarantine');
        await ui.sees('no network access until it is released');
        await screenshot('quarantined');
    },

    async 'roll back and release'() {
        await ui.press('Roll Back');
        await ui.sees('Roll Back Container');
        await screenshot('rollback');
        await ui.press('Roll Back');
        await ui.answer('back to agentguard-base?', 'Yes');
        await awaitTaskLog('CT 101 - Roll Back');
        await ui.press('Release');
        await ui.answer('Release CT 101?', 'Yes');
        await awaitProgress('Release');
    },

    async 'disable the guard'() {
        await ui.press('Disable');
        await ui.answer('Stop guarding CT 101?', 'Yes');
        await awaitProgress('Disable Guard');
        await ui.sees('Not guarded');
        await page.click('.x-treelist-item-text:text-is("Policy")');
        await ui.sees('This container is not guarded.');
        await screenshot('masked');
    },

    async close() {
        await browser.close();
        ui = undefined;
    },
};

async function main() {
    try {
        for await (const name of readline.createInterface({ input: process.stdin })) {
            await steps[name]();
            await ui?.isIntact();
            console.log('ok');
        }
    } catch (error) {
        console.error(error, ui?.pageErrors, await page?.innerText('body'));
        await screenshot('failure');
        await browser?.close();
        process.exit(1);
    }
}

main();
