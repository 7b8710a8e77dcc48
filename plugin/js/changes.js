/**
 * @typedef {{packages: Object[], files: Object[], files_of_packages: number, logs_and_caches: number,
 *     omitted?: number}} Changes
 */

// Lists changed packages and files.
Ext.define('Agentguard.ChangesGrid', {
    extend: 'Agentguard.Grid',
    xtype: 'agentguardChangesGrid',

    emptyMessage: 'No significant files have changed.',
    bufferedRenderer: true,

    /** The categories of files, with the most sensitive first. */
    categories: {
        startup: 'Startup and access',
        repository: 'Git repository',
        other: 'Other files',
        package: 'Files of packages',
        noise: 'Logs and caches',
    },

    initComponent: function () {
        const icons = {
            added: 'good fa-plus',
            removed: 'critical fa-minus',
            changed: 'info-blue fa-pencil',
            unread: 'warning fa-question',
        };
        this.textColumns = [
            { header: 'Category', width: 150, text: ({ category }) => category },
            {
                header: 'Change',
                width: 120,
                text: ({ change }) => (change === 'unread' ? 'Unreadable' : Agentguard.Format.keyword(change)),
                icon: ({ change }) => icons[change],
            },
            { header: 'Name', flex: 2, text: ({ name }) => name },
            { header: 'Details', flex: 1, text: ({ details }) => details },
        ];
        this.bbar = [{ xtype: 'tbtext', itemId: 'totals', flex: 1, minHeight: 16 }];
        this.callParent();
    },

    /** @param {Changes} changes */
    setChanges: function (changes) {
        const rank = ({ area }) => Object.keys(this.categories).indexOf(area);
        const files = [...changes.files].sort((first, second) => rank(first) - rank(second));
        this.setRows([...changes.packages.map(this.packageRow), ...files.map((file) => this.fileRow(file))]);
        this.down('#totals').setHtml(Agentguard.Html.encode(this.describeTotals(changes)));
    },

    packageRow: function ({ manager, name, from, to }) {
        const row = { category: `Package (${manager})`, name };
        if (from && to) {
            return { ...row, change: 'changed', details: `${from} to ${to}` };
        }
        return { ...row, change: to ? 'added' : 'removed', details: to ?? from };
    },

    fileRow: function ({ path, change, kind, area, details = [] }) {
        const type = { directory: 'directory', link: 'symbolic link', special: 'special file' }[kind];
        return {
            category: this.categories[area] ?? area,
            change,
            name: path,
            details: [type, ...details].filter(Boolean).join(', '),
        };
    },

    /** @type {(changes: Changes) => string} */
    describeTotals: function (changes) {
        const { count } = Agentguard.Format;
        const unlisted = [
            changes.omitted && `${count(changes.omitted, 'change')} over the limit of this list`,
            changes.files_of_packages && `${count(changes.files_of_packages, 'file')} of packages`,
            changes.logs_and_caches && `${count(changes.logs_and_caches, 'change')} in logs and caches`,
        ].filter(Boolean);
        const listed = `${count(changes.packages.length, 'package')} and ${count(changes.files.length, 'file')}.`;
        return unlisted.length ? `${listed} Not listed: ${unlisted.join(', ')}.` : listed;
    },
});

// Compares a container with one of its snapshots.
Ext.define('Agentguard.Changes', {
    extend: 'Agentguard.Panel',
    xtype: 'agentguardChanges',

    needsGuard: true,
    pollSeconds: 0,
    layout: 'card',
    items: [
        { xtype: 'component', itemId: 'hint', padding: 10 },
        { xtype: 'agentguardChangesGrid', itemId: 'changes' },
    ],

    initComponent: function () {
        this.tbar = [
            {
                xtype: 'agentguardSelector',
                itemId: 'snapshot',
                name: 'from',
                fieldLabel: 'Snapshot',
                labelWidth: 65,
                width: 460,
                listeners: { select: () => this.showHint() },
            },
            {
                xtype: 'agentguardButton',
                text: 'Compare',
                iconCls: 'fa fa-search',
                needs: ['VM.Console'],
                applies: () => this.down('#snapshot').getValue(),
                perform: () => this.compare(),
            },
        ];
        this.callParent();
    },

    fetchData: function () {
        return this.api.snapshotChoices();
    },

    /** @param {Choice[]} snapshots */
    showData: function (snapshots) {
        const names = snapshots.map(([name]) => name);
        const selector = this.down('#snapshot');
        selector.getStore().loadData(snapshots);
        selector.setValue(names.includes('agentguard-base') ? 'agentguard-base' : names[0]);
        this.showHint();
    },

    showHint: function () {
        let hint = 'Click Compare to list the packages and files that have changed since the snapshot.';
        if (!this.may('VM.Console')) {
            hint = "You need the VM.Console privilege to see this container's files.";
        } else if (!this.down('#snapshot').getValue()) {
            hint = 'This container has no snapshot to compare with.';
        }
        this.down('#hint').setHtml(Agentguard.Html.block(hint));
        this.setActiveItem('hint');
    },

    compare: async function () {
        const upid = await this.api.post('/diff', { from: this.down('#snapshot').getValue() });
        const done = (success) => success && this.showResult(upid).catch(Agentguard.Dialogs.showError);
        Agentguard.Dialogs.showTask(upid, { done });
    },

    /** @param {string} upid */
    showResult: async function (upid) {
        const changes = await this.api.get('/diff', { upid });
        if (!this.destroyed) {
            this.setActiveItem('changes');
            this.down('#changes').setChanges(changes);
        }
    },
});
