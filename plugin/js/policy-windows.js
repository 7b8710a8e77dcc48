// The forms that the policy panel opens.

/** @typedef {{kind: 'domain'|'lan'|'inbound', entry: string, inherited: boolean, expires: ?number}} PolicyEntry */

// Changes one key of the container's policy.
Ext.define('Agentguard.SettingWindow', {
    extend: 'Agentguard.TaskWindow',

    isCreate: false,

    /** @type {{key: string, label: string, value: ?string, choices: Choice[], unsetLabel: string}} */
    setting: undefined,

    createItems: function () {
        const { key, label, value, choices, unsetLabel } = this.setting;
        this.subject = label;
        return [
            {
                xtype: 'agentguardSelector',
                name: key,
                fieldLabel: label,
                choices: [['__default__', unsetLabel], ...choices],
                value: value ?? '__default__',
            },
        ];
    },

    startTask: function (values) {
        const { key } = this.setting;
        return this.api.put('/policy', values[key] === '__default__' ? { delete: key } : values);
    },
});

// Adds an entry, or replaces one.
Ext.define('Agentguard.EntryWindow', {
    extend: 'Agentguard.TaskWindow',

    isAdd: true,

    /** Whether the entry is an inbound port instead of a destination. */
    inbound: false,

    /** @type {PolicyEntry|undefined} The entry to replace. */
    original: undefined,

    createItems: function () {
        this.isCreate = !this.original;
        this.subject = this.inbound ? 'Inbound Port' : 'Destination';
        this.parameter = this.inbound ? 'inbound' : 'target';
        const entryField = {
            xtype: 'textfield',
            name: this.parameter,
            fieldLabel: this.inbound ? 'Port' : 'Destination',
            emptyText: this.inbound ? '3000 from 192.168.1.0/24' : 'example.org, @github or 192.168.1.20:11434',
            allowBlank: false,
            allowOnlyWhitespace: false,
            value: this.original?.entry,
        };
        const durationField = {
            xtype: 'textfield',
            name: 'for',
            fieldLabel: 'Expires after',
            emptyText: 'Never, or a duration such as 30m, 8h or 2d',
        };
        return this.original ? [entryField] : [entryField, durationField];
    },

    startTask: async function (values) {
        const { entry, kind } = await this.api.get('/entry', { [this.parameter]: values[this.parameter] });
        if (this.original && kind !== this.original.kind) {
            const message = 'A domain and an address cannot replace each other. Add a new entry instead.';
            throw Object.assign(new Error(message), { errors: { target: message } });
        }
        if (
            kind === 'lan' &&
            !(await Agentguard.Dialogs.confirmLanAccess(this.api.vmid, { entry, duration: values.for }))
        ) {
            return null;
        }
        return this.original
            ? this.replaceWith(entry)
            : this.api.post('/allow', { ...values, [this.parameter]: entry });
    },

    /**
     * Writes the whole list, so that the change is atomic.
     * @param {string} replacement
     * @returns {Promise<string>}
     */
    replaceWith: async function (replacement) {
        const { kind, entry: replaced } = this.original;
        // The list is read again, because another user may have changed it while this window was open.
        const { entries } = await this.api.get('/policy');
        const list = entries
            .filter((row) => row.kind === kind && !row.expires && !row.inherited)
            .map((row) => row.entry);
        if (!list.includes(replaced)) {
            throw new Error(`${replaced} is no longer in the policy.`);
        }
        const key = { domain: 'domains', lan: 'allow', inbound: 'inbound' }[kind];
        const updated = new Set(list.map((entry) => (entry === replaced ? replacement : entry)));
        return this.api.put('/policy', { [key]: [...updated].join(',') });
    },
});
