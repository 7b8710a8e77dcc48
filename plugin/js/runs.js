// Lists the runs of a container.
Ext.define('Agentguard.Runs', {
    extend: 'Agentguard.Panel',
    xtype: 'agentguardRuns',

    needsGuard: true,
    layout: 'fit',

    initComponent: function () {
        const { Format, RunFormat } = Agentguard;
        const selected = () => this.down('#runs').selectedRow();
        this.tbar = [
            {
                xtype: 'agentguardButton',
                itemId: 'view',
                text: 'View',
                needs: ['VM.Console'],
                applies: selected,
                perform: () => Ext.create('Agentguard.RunWindow', { api: this.api, run: selected() }).show(),
            },
        ];
        this.items = {
            xtype: 'agentguardGrid',
            itemId: 'runs',
            emptyMessage: `This container has no runs. Start one with: agentguard run ${this.api.vmid} -- COMMAND`,
            rowKey: ({ run }) => run,
            textColumns: [
                { header: 'Run', width: 70, text: ({ run }) => run },
                { header: 'Name', flex: 1, text: ({ name }) => name },
                { header: 'Started', width: 165, text: ({ started, created }) => Format.time(started ?? created) },
                { header: 'Duration', width: 110, text: (run) => RunFormat.duration(run), order: RunFormat.seconds },
                { header: 'Copy', width: 130, text: this.describeCopy },
                { header: 'Status', width: 170, text: RunFormat.outcome, icon: (run) => RunFormat.icon(run) },
            ],
        };
        this.callParent();
        this.down('#runs').pressOnDoubleClick('view');
    },

    /** @type {(run: Object) => string} */
    describeCopy: function (run) {
        if (run.vmid && run.kept) {
            return `CT ${run.vmid} (kept)`;
        }
        return run.vmid && Agentguard.RunFormat.isActive(run) ? `CT ${run.vmid}` : '';
    },

    fetchData: function () {
        return this.api.get('/runs');
    },

    showData: function (runs) {
        this.down('#runs').setRows(runs);
    },
});
