// The window that shows one run's report, changes and output.

// Describes runs as plain text.
Ext.define('Agentguard.RunFormat', {
    singleton: true,

    /** @type {(run: {state: string}) => boolean} */
    isActive: ({ state }) => ['preparing', 'running', 'finishing'].includes(state),

    /** @type {(run: {state: string, status: ?number}) => string} */
    outcome: function ({ state, status }) {
        if (state === 'finished' && Number.isInteger(status)) {
            return status === 0 ? 'OK' : `Exit status ${status}`;
        }
        return Agentguard.Format.keyword(state);
    },

    /** @type {(run: {state: string, status: ?number}) => string} */
    icon: function (run) {
        if (this.isActive(run)) {
            return 'fa-play';
        }
        return run.state === 'finished' && run.status === 0 ? 'good fa-check' : 'critical fa-times';
    },

    /** @type {(run: {started: ?number, ended: ?number}) => number} */
    seconds: ({ started, ended }) => (started ? (ended ?? Date.now() / 1000) - started : 0),

    /** @type {(run: Object) => string} */
    duration: function (run) {
        return run.started && (run.ended || this.isActive(run)) ? Agentguard.Format.duration(this.seconds(run)) : '';
    },

    /** @type {(run: Object) => Array} */
    properties: function (run) {
        const { Format } = Agentguard;
        return [
            ['Status', this.outcome(run)],
            ['Command', Format.commandLine(run.command)],
            ['Started', Format.time(run.started ?? run.created)],
            ['Duration', this.duration(run)],
            ['Deadline', this.isActive(run) && Format.time(run.deadline)],
            ['Copy', run.kept && `CT ${run.vmid} is kept, because ${run.kept}`],
            ['Also allowed', run.allow.join(', ')],
            ...(run.report ? this.reportProperties(run.report) : []),
        ];
    },

    /** @type {(report: Object) => Array} */
    reportProperties: function (report) {
        const { count } = Agentguard.Format;
        const size = (bytes) => Proxmox.Utils.format_size(bytes);
        const copied = ({ from, to, entries }) => `${from} to ${to} (${count(entries, 'item')})`;
        const requests = ([host, { count: total, refused, tokens }]) =>
            `${count(total, 'request')} to ${host}, ${refused} refused` +
            (tokens ? `; tokens: ${tokens.input} in (${tokens.cached_input} cached), ${tokens.output} out` : '');
        const copyNotes = [...report.copied_in, ...report.copied_out].flatMap(({ notes }) => notes);
        return [
            ['Errors', report.errors],
            ['Network', report.bytes && `Sent ${size(report.bytes.sent)}, received ${size(report.bytes.received)}`],
            ['Resolved names', report.names?.join(', ')],
            ['Denied', report.denied.map((denied) => `${denied.target} (${count(denied.count, 'time')})`)],
            ['Requests with a secret', Object.entries(report.requests).map(requests)],
            ['Commits', report.commits.map(({ repository, id, subject }) => `${repository}: ${id} ${subject}`)],
            ['Copied in', report.copied_in.map(copied)],
            ['Copied out', report.copied_out.map(copied)],
            ['Discarded', report.discarded && 'Changes that were not copied out were discarded with the copy.'],
            ['Salvaged', Object.entries(report.salvaged).map(([path, saved]) => `${path} is now in ${saved}`)],
            ['Transcript', report.transcript],
            ['Notes', [...copyNotes, ...report.notes]],
        ];
    },
});

Ext.define('Agentguard.RunDetails', {
    extend: 'Agentguard.Panel',
    xtype: 'agentguardRunDetails',

    runNumber: undefined,

    layout: 'fit',
    items: {
        xtype: 'tabpanel',
        border: false,
        items: [
            { xtype: 'agentguardPropertyGrid', itemId: 'report', title: 'Report', disableSelection: true },
            { xtype: 'agentguardChangesGrid', itemId: 'changes', title: 'Changes', disabled: true },
            { xtype: 'panel', itemId: 'output', title: 'Output', border: false, bodyPadding: 5, scrollable: true },
        ],
    },

    fetchData: async function () {
        const run = await this.api.get(`/runs/${this.runNumber}`);
        // The report is still useful if the output cannot be read.
        const output = await this.api.get(`/runs/${this.runNumber}/output`).catch((error) => ({ text: error.message }));
        return { run, output };
    },

    showData: function ({ run, output }) {
        if (!Agentguard.RunFormat.isActive(run)) {
            this.pollSeconds = 0;
        }
        this.down('#report').setProperties(Agentguard.RunFormat.properties(run));
        if (run.report?.changes) {
            this.down('#changes').enable();
            this.down('#changes').setChanges(run.report.changes);
        }
        const notice = `Earlier output is omitted. To see it, run: agentguard runs logs ${this.runNumber}\n\n`;
        const text = (output.truncated ? notice : '') + (output.text || 'The command has written no output.');
        if (text !== this.outputText) {
            this.outputText = text;
            this.down('#output').setHtml(Agentguard.Html.code(text));
        }
    },
});

Ext.define('Agentguard.RunWindow', {
    extend: 'Ext.window.Window',

    /** @type {Agentguard.ContainerApi} */
    api: undefined,

    /** @type {{run: number, name: string}} */
    run: undefined,

    width: 800,
    height: 500,
    modal: true,
    maximizable: true,
    layout: 'fit',

    initComponent: function () {
        this.title = Agentguard.Html.encode(`Run ${this.run.run} (${this.run.name})`);
        this.items = { xtype: 'agentguardRunDetails', api: this.api, runNumber: this.run.run };
        this.callParent();
    },
});
