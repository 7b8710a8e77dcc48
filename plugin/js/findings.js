/**
 * @typedef {{severity: string, message: string, because?: string, fix?: string, file?: string, line?: number}} Finding
 */

// Lists findings with their fixes.
Ext.define('Agentguard.FindingsGrid', {
    extend: 'Agentguard.Grid',
    xtype: 'agentguardFindingsGrid',

    emptyMessage: 'No problems were found.',
    disableSelection: true,

    initComponent: function () {
        const severities = {
            refuse: { label: 'Error', icon: 'critical fa-times-circle' },
            warn: { label: 'Warning', icon: 'warning fa-exclamation-triangle' },
            note: { label: 'Note', icon: 'info-blue fa-info-circle' },
        };
        this.textColumns = [
            {
                header: 'Severity',
                width: 100,
                text: ({ severity }) => severities[severity]?.label ?? severity,
                icon: ({ severity }) => severities[severity]?.icon,
                order: ({ severity }) => Object.keys(severities).indexOf(severity),
            },
            { header: 'Finding', flex: 1, wrap: 'block', text: this.describe },
            { header: 'Fix', flex: 1, wrap: 'code', text: ({ fix }) => fix },
        ];
        this.callParent();
    },

    /** @type {(finding: Finding) => string} */
    describe: function ({ message, because, file, line }) {
        const place = file && (line ? `In ${file}, line ${line}` : `In ${file}`);
        return [message, because && `Reason: ${because}`, place].filter(Boolean).join('\n');
    },
});
