/**
 * @typedef {Object} Column
 * @property {string} header
 * @property {number} [width]
 * @property {number} [flex]
 * @property {(row: Object) => ?(string|number)} text Returns the cell's plain text.
 * @property {(row: Object) => ?string} [icon] Returns the classes of an icon that precedes the text.
 * @property {(row: Object) => number} [order] Returns the value to sort by, instead of the text.
 * @property {'block'|'code'} [wrap] Wraps the text in this style. Otherwise, the cell has a tooltip.
 */

/*
 * A grid of plain text. Cells are computed before ExtJS renders them, because an exception during rendering would
 * leave the layouts of Proxmox's whole UI suspended.
 */
Ext.define('Agentguard.Grid', {
    extend: 'Ext.grid.Panel',
    xtype: 'agentguardGrid',

    /** @type {Column[]} */
    textColumns: [],

    /** @type {(row: Object) => *} Identifies a row, so that it stays selected after an update. */
    rowKey: (row) => JSON.stringify(row),

    /** The plain text of an empty grid. */
    emptyMessage: '',

    border: false,
    bufferedRenderer: false,
    enableColumnHide: false,
    enableColumnMove: false,

    initComponent: function () {
        this.store = Ext.create('Ext.data.Store', { fields: ['key', 'row', 'cells'] });
        this.columns = this.textColumns.map((column, index) => this.createColumn(column, index));
        this.viewConfig = { enableTextSelection: true, preserveScrollOnReload: true, deferEmptyText: true };
        this.emptyText = Agentguard.Html.block(this.emptyMessage);
        this.callParent();
        this.on('selectionchange', () => this.up('agentguardPanel')?.updateButtons());
    },

    /** @type {(column: Column, index: number) => Object} */
    createColumn: function ({ header, width, flex, wrap }, index) {
        const { Html } = Agentguard;
        return {
            text: header,
            width,
            flex,
            dataIndex: `order${index}`,
            cellWrap: Boolean(wrap),
            renderer: (_order, cell, record) => {
                const { text, icon } = record.data.cells[index];
                if (!wrap && text) {
                    cell.tdAttr = Html.tooltipAttribute(text);
                }
                return (icon ? Html.icon(icon) : '') + Html[wrap ?? 'encode'](text);
            },
        };
    },

    /** @type {(row: Object) => Object} */
    toRecordData: function (row) {
        const data = { key: this.rowKey(row), row, cells: [] };
        this.textColumns.forEach((column, index) => {
            const text = column.text(row) ?? '';
            data.cells.push({ text: String(text), icon: column.icon?.(row) });
            data[`order${index}`] = column.order ? column.order(row) : text;
        });
        return data;
    },

    /** @param {Object[]} rows */
    setRows: function (rows) {
        const data = rows.map((row) => this.toRecordData(row));
        // Rendering the same rows again would clear any text that the user has selected.
        const serialized = JSON.stringify(data);
        if (serialized === this.serializedRows) {
            return;
        }
        this.serializedRows = serialized;

        const selectedKey = this.getSelection()[0]?.data.key;
        this.getSelectionModel().deselectAll(true);
        this.store.loadData(data);
        const selected = this.store.getRange().find((record) => record.data.key === selectedKey);
        if (selected) {
            this.getSelectionModel().select(selected, false, true);
        }
    },

    /** @returns {Object|undefined} */
    selectedRow: function () {
        return this.getSelection()[0]?.data.row;
    },

    /**
     * Makes a double click on a row press a button, if that button is enabled.
     * @param {string} itemId
     */
    pressOnDoubleClick: function (itemId) {
        this.on('itemdblclick', () => {
            const button = this.up('agentguardPanel').down(`#${itemId}`);
            if (!button.isDisabled()) {
                button.handler(button);
            }
        });
    },
});

// A list of labelled values, like Proxmox's Options tab. Its rows are [label, text] pairs.
Ext.define('Agentguard.PropertyGrid', {
    extend: 'Agentguard.Grid',
    xtype: 'agentguardPropertyGrid',

    hideHeaders: true,
    rowKey: ([label]) => label,
    textColumns: [
        { header: 'Name', width: 170, text: ([label]) => label },
        { header: 'Value', flex: 1, wrap: 'block', text: ([, text]) => text },
    ],

    /**
     * Omits the properties that have no text, and shows a list with one item on each line.
     * @param {[string, ?(string|string[])][]} properties
     */
    setProperties: function (properties) {
        const rows = properties.map(([label, text]) => [label, Array.isArray(text) ? text.join('\n') : text]);
        this.setRows(rows.filter(([, text]) => text));
    },
});
