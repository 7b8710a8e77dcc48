// Shows and edits what a container may reach.
Ext.define('Agentguard.Policy', {
    extend: 'Agentguard.Panel',
    xtype: 'agentguardPolicy',

    needsGuard: true,
    pollSeconds: 10,
    layout: { type: 'vbox', align: 'stretch' },

    initComponent: function () {
        this.items = [this.createSettingsGrid(), this.createEntriesGrid()];
        this.callParent();
        this.down('#settings').pressOnDoubleClick('editSetting');
        this.down('#entries').pressOnDoubleClick('editEntry');
    },

    createSettingsGrid: function () {
        return {
            xtype: 'agentguardPropertyGrid',
            itemId: 'settings',
            margin: '0 0 10 0',
            tbar: [
                {
                    xtype: 'agentguardButton',
                    itemId: 'editSetting',
                    text: 'Edit',
                    needs: ['Sys.Modify'],
                    applies: () => this.selectedSetting(),
                    perform: () => this.openWindow('Agentguard.SettingWindow', { setting: this.selectedSetting() }),
                },
            ],
        };
    },

    createEntriesGrid: function () {
        const { Format } = Agentguard;
        const kinds = { domain: 'Domain', lan: 'Address', inbound: 'Inbound port' };
        const selected = () => this.down('#entries').selectedRow();
        // Inherited entries can only be changed in the profile or the defaults.
        const isChangeable = () => selected() && !selected().inherited;
        const openForm = (config) => this.openWindow('Agentguard.EntryWindow', config);
        const needs = ['Sys.Modify'];
        return {
            xtype: 'agentguardGrid',
            itemId: 'entries',
            title: 'Allowed Traffic',
            flex: 1,
            emptyMessage: 'The policy has no entries.',
            textColumns: [
                { header: 'Type', width: 170, text: ({ kind }) => kinds[kind] ?? kind },
                { header: 'Entry', flex: 1, text: ({ entry }) => entry },
                {
                    header: 'Inherited From',
                    width: 160,
                    text: ({ inherited }) => (inherited ? 'Profile or defaults' : ''),
                },
                {
                    header: 'Expires',
                    width: 290,
                    text: ({ expires }) =>
                        expires ? `${Format.time(expires)} (${Format.timeLeft(expires)})` : 'Never',
                },
            ],
            tbar: {
                defaultType: 'agentguardButton',
                items: [
                    { text: 'Add Destination', needs, perform: () => openForm({ inbound: false }) },
                    { text: 'Add Inbound Port', needs, perform: () => openForm({ inbound: true }) },
                    '-',
                    {
                        itemId: 'editEntry',
                        text: 'Edit',
                        needs,
                        applies: () => isChangeable() && !selected().expires,
                        perform: () => openForm({ inbound: selected().kind === 'inbound', original: selected() }),
                    },
                    {
                        text: 'Remove',
                        needs: ['VM.PowerMgmt'],
                        applies: isChangeable,
                        perform: () => this.revoke(selected()),
                    },
                ],
            },
        };
    },

    /** @returns {Object|undefined} The selected setting, if it can be edited. */
    selectedSetting: function () {
        const [label] = this.down('#settings').selectedRow() ?? [];
        return this.editableSettings?.find((setting) => setting.label === label);
    },

    fetchData: function () {
        return this.api.get('/policy');
    },

    showData: function ({ egress, profile, profiles, secrets, entries }) {
        const { Format } = Agentguard;
        this.editableSettings = [
            {
                key: 'egress',
                label: 'Egress mode',
                value: egress,
                choices: Object.entries(Format.egressModes),
                unsetLabel: 'Inherit from the profile or the defaults',
            },
            {
                key: 'profile',
                label: 'Profile',
                value: profile,
                choices: profiles.map((name) => [name, name]),
                unsetLabel: 'None',
            },
        ];
        this.down('#settings').setProperties([
            ['Egress mode', Format.egress(egress)],
            ['Profile', profile ?? 'None'],
            ['Secrets', secrets.join(', ') || 'None'],
        ]);
        this.down('#entries').setRows(entries);
    },

    /** @param {PolicyEntry} row */
    revoke: async function ({ kind, entry }) {
        const question = `Remove ${entry} from the policy of CT ${this.api.vmid}?\n\nIts open connections will be cut.`;
        if (await Agentguard.Dialogs.confirm(question)) {
            await this.runTask('/revoke', { [kind === 'inbound' ? 'inbound' : 'target']: entry });
        }
    },
});
