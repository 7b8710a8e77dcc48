/**
 * @typedef {{target: string, count: number, first: number, last: number, allow: ?string, inbound: boolean,
 *     lan: boolean, runs: number[]}} PendingTarget
 */

// Shows the denied targets that await a decision, and the container's log.
Ext.define('Agentguard.Activity', {
    extend: 'Agentguard.Panel',
    xtype: 'agentguardActivity',

    needsGuard: true,
    layout: 'border',

    eventKinds: {
        blocked: 'Blocked packets',
        inbound: 'Blocked inbound',
        lookup: 'Denied lookup',
        learned: 'Learned name',
        request: 'Request with a secret',
        run: 'Run',
        start: 'Start',
        stop: 'Stop',
        refusal: 'Refused start',
        snapshot: 'Snapshot',
        policy: 'Policy',
        quarantine: 'Quarantine',
        repair: 'Repair',
        verify: 'Verification',
        resolver: 'Resolver failure',
        full: 'Connection limit',
        flood: 'Log limit',
    },

    initComponent: function () {
        this.items = [this.createPendingGrid(), this.createLogGrid()];
        this.callParent();
    },

    createPendingGrid: function () {
        const { Format } = Agentguard;
        const selected = () => this.down('#pending').selectedRow();
        const needs = ['Sys.Modify'];
        const applies = () => selected()?.allow;
        return {
            xtype: 'agentguardGrid',
            itemId: 'pending',
            title: 'Pending Targets',
            region: 'north',
            height: '40%',
            split: true,
            emptyMessage: 'No denied target is waiting for a decision.',
            rowKey: ({ target }) => target,
            textColumns: [
                { header: 'Target', flex: 2, text: ({ target }) => target },
                { header: 'Type', width: 130, text: this.targetType },
                { header: 'Count', width: 80, text: ({ count }) => count },
                { header: 'First Denied', width: 165, text: ({ first }) => Format.time(first) },
                { header: 'Last Denied', width: 165, text: ({ last }) => Format.time(last) },
                { header: 'Runs', width: 90, text: ({ runs }) => runs.join(', ') },
            ],
            tbar: {
                defaultType: 'agentguardButton',
                items: [
                    { text: 'Allow for an Hour', needs, applies, perform: () => this.allow(selected(), '1h') },
                    { text: 'Allow Permanently', needs, applies, perform: () => this.allow(selected()) },
                    {
                        text: 'Dismiss',
                        needs,
                        applies: selected,
                        perform: () => this.runTask('/dismiss', { target: selected().target }),
                    },
                ],
            },
        };
    },

    createLogGrid: function () {
        return {
            xtype: 'agentguardGrid',
            itemId: 'log',
            title: 'Log',
            region: 'center',
            emptyMessage: 'No such event has been logged.',
            disableSelection: true,
            textColumns: [
                { header: 'Time', width: 165, text: ({ time }) => Agentguard.Format.time(time) },
                { header: 'Kind', width: 150, text: ({ kind }) => this.eventKinds[kind] ?? kind },
                { header: 'Message', flex: 1, wrap: 'block', text: ({ text }) => text },
                { header: 'User', width: 130, text: ({ user }) => user },
            ],
            tbar: [
                {
                    xtype: 'agentguardSelector',
                    itemId: 'kind',
                    name: 'kind',
                    fieldLabel: 'Kind',
                    labelWidth: 40,
                    width: 240,
                    choices: [['all', 'All'], ...Object.entries(this.eventKinds)],
                    value: 'all',
                    listeners: { select: () => this.reload() },
                },
            ],
        };
    },

    /** @type {(pending: PendingTarget) => string} */
    targetType: function ({ allow, inbound, lan }) {
        if (!allow) {
            return 'Not recommended';
        }
        if (inbound) {
            return 'Inbound';
        }
        return lan ? 'Address' : 'Domain';
    },

    fetchData: async function () {
        const kind = this.down('#kind').getValue();
        const pending = await this.api.get('/pending');
        return { pending, log: await this.api.get('/log', kind === 'all' ? {} : { kind }) };
    },

    showData: function ({ pending, log }) {
        this.down('#pending').setRows(pending);
        this.down('#log').setRows(log);
    },

    /**
     * Always asks first, because the agent can make the rows move just before a click.
     * @param {PendingTarget} pending
     * @param {string} [duration]
     */
    allow: async function ({ allow: entry, inbound, lan }, duration) {
        const { Dialogs } = Agentguard;
        const { vmid } = this.api;
        const confirmed =
            lan || inbound
                ? await Dialogs.confirmLanAccess(vmid, { entry, inbound, duration })
                : await Dialogs.confirm(
                      `Allow CT ${vmid} to reach ${entry} ${duration ? `for ${duration}` : 'permanently'}?`,
                  );
        if (confirmed) {
            await this.runTask('/allow', {
                [inbound ? 'inbound' : 'target']: entry,
                ...(duration && { for: duration }),
            });
        }
    },
});
