/** @typedef {[value: string, label: string]} Choice */

// A toolbar button. The enclosing Agentguard.Panel enables it.
Ext.define('Agentguard.Button', {
    extend: 'Ext.button.Button',
    xtype: 'agentguardButton',

    disabled: true,

    /** @type {string[]} The privileges that the action requires. */
    needs: [],

    /** @type {() => *} Returns a true value if the action applies to the current state and selection. */
    applies: () => true,

    /** @type {() => (Promise<void>|void)} An error is shown in a message box. */
    perform: undefined,

    handler: async function (button) {
        try {
            await button.perform();
        } catch (error) {
            Agentguard.Dialogs.showError(error);
        }
    },
});

// A drop-down list. Unlike proxmoxKVComboBox, it encodes its labels.
Ext.define('Agentguard.Selector', {
    extend: 'Ext.form.field.ComboBox',
    xtype: 'agentguardSelector',

    /** @type {Choice[]} */
    choices: [],

    editable: false,
    queryMode: 'local',
    valueField: 'value',
    displayField: 'label',
    listConfig: { getInnerTpl: () => '{label:htmlEncode}' },

    initComponent: function () {
        this.store = Ext.create('Ext.data.ArrayStore', { fields: ['value', 'label'], data: this.choices });
        this.callParent();
    },
});

// A paragraph of plain text.
Ext.define('Agentguard.Paragraph', {
    extend: 'Ext.Component',
    xtype: 'agentguardParagraph',

    text: '',
    margin: '0 0 10 0',

    initComponent: function () {
        this.html = Agentguard.Html.block(this.text);
        this.callParent();
    },
});
