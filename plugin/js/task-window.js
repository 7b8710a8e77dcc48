/*
 * A form that starts a task. It replaces the submit() method of Proxmox's edit window, which displays the server's
 * parameter errors as HTML.
 */
Ext.define('Agentguard.TaskWindow', {
    extend: 'Proxmox.window.Edit',

    width: 520,
    isCreate: true,
    fieldDefaults: { msgTarget: 'under' },

    /** @type {Agentguard.ContainerApi} */
    api: undefined,

    /** @type {() => Object[]} Returns the form's items. */
    createItems: undefined,

    /** @type {(values: Object<string, string>) => Promise<?string>} Returns the task id, or null if declined. */
    startTask: undefined,

    initComponent: function () {
        this.url = this.api.url;
        this.items = this.createItems();
        this.callParent();
        // The window validates its fields after each layout, which would clear an error that markInvalid() has set.
        for (const field of this.query('textfield')) {
            field.validator = (value) => (field.rejected?.value === value ? field.rejected.html : true);
        }
    },

    submit: async function () {
        const values = Object.entries(this.getValues())
            .map(([name, value]) => [name, value.trim()])
            .filter(([, value]) => value);
        this.setLoading(true);
        try {
            const upid = await this.startTask(Object.fromEntries(values));
            if (upid) {
                Agentguard.Dialogs.showTask(upid, { showLog: this.showTaskViewer, done: this.taskDone });
                this.close();
            }
        } catch (error) {
            if (this.destroyed || !this.showAtFields(error.errors ?? {})) {
                Agentguard.Dialogs.showError(error);
            }
        }
        if (!this.destroyed) {
            this.setLoading(false);
        }
    },

    /**
     * @param {Object<string, string>} errors
     * @returns {boolean} Whether any error belongs to a field.
     */
    showAtFields: function (errors) {
        const fields = this.query('textfield').filter((field) => errors[field.name]);
        for (const field of fields) {
            field.rejected = { value: field.getRawValue(), html: Agentguard.Html.block(errors[field.name].trim()) };
            field.validate();
        }
        return fields.length > 0;
    },
});
