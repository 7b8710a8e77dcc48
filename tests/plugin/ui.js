// Operates the panels as a user does. The tests on the stand-in and on Proxmox's own UI share this file.
const assert = require('node:assert/strict');
const { setTimeout: sleep } = require('node:timers/promises');

/** Text that sets window.injected if it is parsed as HTML, either as content or inside an attribute. */
const hostile = (label) => `${label}"'><img src=x onerror=window.injected=1>&lt;b&gt;`;

/** Starts Chromium. It can resolve no names, so it reaches only the loopback address. */
function launch(chromium) {
    return chromium.launch({
        executablePath: '/usr/bin/chromium',
        args: [
            '--disable-background-networking',
            '--disable-gpu',
            '--no-proxy-server',
            '--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1',
        ],
    });
}

class Ui {
    constructor(page, timeout) {
        this.page = page;
        this.timeout = timeout;
        this.pageErrors = [];
        page.setDefaultTimeout(timeout);
        page.on('pageerror', (error) => this.pageErrors.push(error.stack ?? error.message));
    }

    /** Retries an assertion until it holds. */
    async eventually(assertion) {
        const deadline = Date.now() + this.timeout;
        for (;;) {
            try {
                return await assertion();
            } catch (error) {
                if (Date.now() > deadline) {
                    throw error;
                }
                await sleep(50);
            }
        }
    }

    /** Waits until each text is visible, exactly as given. */
    sees(...texts) {
        return this.eventually(async () => {
            const visible = await this.page.evaluate(() => document.body.innerText);
            for (const text of texts) {
                assert.ok(visible.includes(text), `the page does not show: ${text}\n${visible}`);
            }
        });
    }

    /** Clicks the last visible button with this label, which is the one in the front window. */
    press(label) {
        const button = `.x-btn:visible:not(.x-btn-disabled):has(.x-btn-inner:text-is("${label}"))`;
        return this.page.locator(button).last().click();
    }

    openWindowTab(title) {
        return this.page.click(`.x-window .x-tab:has-text("${title}")`);
    }

    cell(text) {
        return this.page.locator('.x-grid-cell:visible', { hasText: text }).first();
    }

    select(text) {
        return this.cell(text).click();
    }

    async fill(name, value) {
        const input = this.page.locator(`.x-window input[name="${name}"]`);
        // ExtJS can move the caret when the field gains focus, so that the old text is not replaced.
        await this.eventually(async () => {
            await input.fill(value);
            assert.equal(await input.inputValue(), value);
        });
        // An error disappears shortly after typing, which moves the buttons.
        await input.and(this.page.locator('.x-form-invalid-field')).waitFor({ state: 'hidden' });
    }

    async choose(name, label) {
        await this.page.click(`input[name="${name}"]:visible`);
        await this.page.locator('.x-boundlist-item:visible', { hasText: label }).first().click();
    }

    /** Waits for a message box that contains the text, and presses one of its buttons. */
    async answer(text, label) {
        await this.page.locator('.x-message-box:visible', { hasText: text }).waitFor();
        await this.page.click(`.x-message-box .x-btn:visible:has-text("${label}")`);
    }

    hasFieldError(text) {
        return this.page.locator('.x-form-invalid-under:visible', { hasText: text }).waitFor();
    }

    async hasTooltip(text) {
        await this.page.mouse.move(0, 0);
        await this.cell(text).hover();
        await this.page.locator('.x-tip:visible', { hasText: text }).waitFor();
    }

    /** Asserts which of the panel's buttons are enabled. */
    hasEnabled(...labels) {
        const enabled = () => Ext.ComponentQuery.query('agentguardButton[disabled=false]').map(({ text }) => text);
        return this.eventually(async () => assert.deepEqual((await this.page.evaluate(enabled)).sort(), labels.sort()));
    }

    /** Waits until the panel has displayed its data. */
    isLoaded() {
        return this.page.waitForFunction(() => {
            const panels = Ext.ComponentQuery.query('agentguardPanel');
            return panels.length > 0 && panels.every((panel) => panel.privileges && !panel.body.isMasked());
        });
    }

    /** Shows that the hostile text does run if a cell does not encode it. */
    async provePayload(text) {
        await this.page.evaluate((name) => {
            const columns = [{ dataIndex: 'name', renderer: (value) => value }];
            const store = { fields: ['name'], data: [{ name }] };
            window.unsafeGrid = Ext.create('Ext.grid.Panel', { renderTo: document.body, columns, store });
        }, text);
        await this.page.waitForFunction(() => window.injected);
        await this.page.evaluate(() => {
            window.unsafeGrid.destroy();
            delete window.injected;
        });
    }

    /** Asserts that no hostile text has become an element or run, and that no script has failed. */
    async isIntact() {
        assert.equal(await this.page.locator('img[src=x]').count(), 0, 'hostile text became an element');
        assert.equal(await this.page.evaluate(() => window.injected), undefined, 'hostile text ran');
        assert.equal(await this.page.evaluate(() => Ext.Component.layoutSuspendCount), 0, 'layouts are suspended');
        assert.deepEqual(this.pageErrors.splice(0), []);
    }
}

module.exports = { Ui, hostile, launch };
