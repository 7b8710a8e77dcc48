// The forms that the overview opens.

Ext.define('Agentguard.GuardWindow', {
    extend: 'Agentguard.TaskWindow',

    title: 'Guard Container',
    submitText: 'Guard',
    showTaskViewer: true,

    /** @type {string[]} The profiles that the user may choose. */
    profiles: [],

    createItems: function () {
        return [
            {
                xtype: 'agentguardParagraph',
                text:
                    `CT ${this.api.vmid} will lose access to the local network, except for what its policy allows. ` +
                    'agentguard will check its configuration and take a snapshot at every start.',
            },
            {
                xtype: 'agentguardSelector',
                name: 'profile',
                fieldLabel: 'Profile',
                choices: [['__default__', 'Default'], ...this.profiles.map((name) => [name, name])],
                value: '__default__',
                disabled: this.profiles.length === 0,
            },
        ];
    },

    startTask: function (values) {
        return this.api.post('/enable', values.profile === '__default__' ? {} : values);
    },
});

Ext.define('Agentguard.VerifyWindow', {
    extend: 'Agentguard.TaskWindow',

    title: 'Verify Confinement',
    submitText: 'Verify',
    showTaskViewer: true,

    /** Whether the user may choose the targets. */
    isAdmin: false,

    createItems: function () {
        const targets = { ping: 'Public address', name: 'Public name', lan: 'LAN host:port', router: 'Router' };
        return [
            {
                xtype: 'agentguardParagraph',
                text:
                    `agentguard will send test traffic from CT ${this.api.vmid} to the internet and the LAN, ` +
                    'and compare the results with the policy.',
            },
            ...Object.entries(targets).map(([name, fieldLabel]) => ({
                xtype: 'textfield',
                name,
                fieldLabel,
                emptyText: 'Default',
                disabled: !this.isAdmin,
            })),
        ];
    },

    startTask: function (values) {
        return this.api.post('/verify', values);
    },
});

Ext.define('Agentguard.RollbackWindow', {
    extend: 'Agentguard.TaskWindow',

    title: 'Roll Back Container',
    submitText: 'Roll Back',
    showTaskViewer: true,

    /** @type {Choice[]} */
    snapshots: [],

    createItems: function () {
        return [
            {
                xtype: 'agentguardSelector',
                name: 'name',
                fieldLabel: 'Snapshot',
                allowBlank: false,
                choices: this.snapshots,
                value: this.snapshots.find(([name]) => name === 'agentguard-base')?.[0],
            },
        ];
    },

    startTask: async function ({ name }) {
        const question =
            `Roll CT ${this.api.vmid} back to ${name}?\n\n` +
            "All changes since that snapshot will be lost. On ZFS, agentguard's newer snapshots will be deleted.";
        const confirmed = await Agentguard.Dialogs.confirm(question, { dangerous: true });
        return confirmed ? this.api.post('/rollback', { name }) : null;
    },
});
