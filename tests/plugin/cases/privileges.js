// A button is enabled only if the user has the privileges of its route.
const assert = require('node:assert/strict');

// The tab, the row to select, and the buttons that an auditor, the owner and an administrator each gain.
const table = [
    ['overview', null, [], ['Verify', 'Quarantine', 'Roll Back'], ['Disable']],
    ['activity', 'pypi.example.org', [], [], ['Allow for an Hour', 'Allow Permanently', 'Dismiss']],
    ['policy', 'one.example.org', [], ['Remove'], ['Add Destination', 'Add Inbound Port', 'Edit']],
    ['policy', 'Egress mode', [], [], ['Add Destination', 'Add Inbound Port', 'Edit']],
    ['changes', null, [], ['Compare'], []],
    ['runs', 'fix-tests', [], ['View'], []],
    ['datacenter', '1 guarded container', [], [], ['Run Doctor']],
];

module.exports = {
    async 'buttons for each role'({ ui, open }) {
        for (const [tab, row, ...gained] of table) {
            for (const [index, role] of ['auditor', 'owner', 'admin'].entries()) {
                await open(tab, { role });
                await ui.isLoaded();
                if (row) {
                    await ui.select(row);
                }
                await ui.hasEnabled(...gained.slice(0, index + 1).flat());
            }
        }
    },

    async 'the owner can guard, but cannot choose a profile or release'({ api, ui, open }) {
        const overrides = { 'GET ~': { guarded: false } };
        await open('overview', { role: 'auditor', overrides });
        await ui.isLoaded();
        await ui.hasEnabled();
        await open('overview', { role: 'owner', overrides });
        await ui.press('Guard');
        assert.ok(await ui.page.isDisabled('input[name=profile]'));

        await open('overview', { role: 'owner' });
        api.routes['GET ~'].quarantined = true;
        await ui.sees('Quarantined');
        await ui.hasEnabled('Roll Back');
    },

    async 'only containers and the datacenter get tabs'({ ui }) {
        const tabs = (className, data, caps) =>
            ui.page.evaluate((args) => window.showResource(...args), [className, data, 'summary', caps]);
        const ours = ['agentguard', 'Activity', 'Policy', 'Changes', 'Runs'];
        assert.deepEqual(await tabs('PVE.lxc.Config', { vmid: 101 }), ['Summary', ...ours]);
        assert.deepEqual(await tabs('PVE.dc.Config', {}), ['Summary', 'agentguard']);
        assert.deepEqual(await tabs('PVE.lxc.Config', { vmid: 101, template: 1 }), ['Summary']);
        assert.deepEqual(await tabs('PVE.lxc.Config', { vmid: 101 }, {}), ['Summary']);
        assert.deepEqual(await tabs('PVE.qemu.Config', { vmid: 102 }), ['Summary']);
    },
};
