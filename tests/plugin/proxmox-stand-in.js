// Runs in the browser, and stands in for the few Proxmox classes that the panels use. Like the real classes, these
// treat titles, messages and masks as HTML. tests/scenarios/proxmox/web-ui.sh tests against the real ones.

window.gettext = (text) => text;
Ext.ns('Proxmox', 'PVE');

Proxmox.Utils = {
    taskDescriptions: {},
    override_task_descriptions: (extra) => Object.assign(Proxmox.Utils.taskDescriptions, extra),
    render_timestamp: (epoch) => Ext.Date.format(new Date(epoch * 1000), 'Y-m-d H:i:s'),
    format_duration_human: (seconds) => `${seconds}s`,
    format_size: (bytes) => `${bytes} B`,

    API2Request: function ({ url, success, failure, ...options }) {
        Ext.Ajax.request({
            ...options,
            url: `/api2/extjs${url}`,
            callback: (_options, succeeded, response) => {
                response.result = Ext.decode(response.responseText, true) ?? {};
                (succeeded && response.result.success ? success : failure)(response);
            },
        });
    },
};

Ext.define('Proxmox.window.Edit', {
    extend: 'Ext.window.Window',
    modal: true,

    initComponent: function () {
        this.title ??= `${this.isCreate ? 'Add' : 'Edit'}: ${this.subject}`;
        this.formPanel = Ext.create('Ext.form.Panel', {
            items: this.items,
            fieldDefaults: { anchor: '100%', ...this.fieldDefaults },
        });
        this.items = [this.formPanel];
        this.buttons = [{ text: this.submitText ?? (this.isCreate ? 'Add' : 'OK'), handler: () => this.submit() }];
        this.callParent();
        this.on('afterlayout', () => {
            this.suspendLayout = true;
            this.formPanel.isValid();
            this.suspendLayout = false;
        });
    },

    getValues: function () {
        return this.formPanel.getForm().getFieldValues();
    },
});

// The task windows record their task, which succeeds at once.
for (const name of ['TaskProgress', 'TaskViewer']) {
    Ext.define(`Proxmox.window.${name}`, {
        constructor: function (config) {
            Object.assign(this, config);
        },

        show: function () {
            window.shownTasks.push(`${name} ${this.upid}`);
            this.taskDone(true);
        },
    });
}

Ext.define('PVE.panel.Config', {
    extend: 'Ext.panel.Panel',
    layout: 'fit',

    initComponent: function () {
        this.tabs = this.items;
        this.items = this.tabs.filter(({ itemId }) => itemId === this.activeTab);
        this.defaults = { pveSelNode: this.pveSelNode, header: false };
        this.callParent();
    },
});

for (const name of ['PVE.lxc.Config', 'PVE.qemu.Config', 'PVE.dc.Config']) {
    Ext.define(name, {
        extend: 'PVE.panel.Config',

        initComponent: function () {
            this.items = [{ itemId: 'summary', title: 'Summary', html: 'The summary' }];
            this.callParent();
        },
    });
}

Ext.define('PVE.tree.ResourceTree', { extend: 'Ext.Component', xtype: 'pveResourceTree' });

Ext.onReady(() => {
    Ext.tip.QuickTipManager.init(true, { showDelay: 0 });
    Ext.create('PVE.tree.ResourceTree', { selectById: (id) => (window.selectedResource = id) });
    const viewport = Ext.create('Ext.container.Viewport', { layout: 'fit' });

    // Shows one tab of a resource, and returns the titles of all its tabs.
    window.showResource = (className, data, activeTab, guiCaps = { 'VM.Audit': 1 }) => {
        Ext.Msg.hide();
        Ext.ComponentQuery.query('window:not(messagebox)').forEach((dialog) => dialog.destroy());
        viewport.removeAll();
        window.shownTasks = [];
        Ext.state.Manager.set('GuiCap', guiCaps && { vms: guiCaps });
        return viewport.add(Ext.create(className, { pveSelNode: { data }, activeTab })).tabs.map(({ title }) => title);
    };
});
