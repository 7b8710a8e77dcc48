// Adds the panels to Proxmox's UI. This file comes last, so that no tab is added if an earlier file has failed.

// Holds one panel. Proxmox reopens the last tab for each container, so a panel that fails must not throw an exception.
Ext.define('Agentguard.Tab', {
    extend: 'Ext.panel.Panel',
    xtype: 'agentguardTab',

    layout: 'fit',

    /** @type {string} */
    panelClass: undefined,

    initComponent: function () {
        try {
            const { data } = this.pveSelNode;
            const api = data.vmid ? Ext.create('Agentguard.ContainerApi', data) : undefined;
            this.items = [Ext.create(this.panelClass, { api })];
        } catch (error) {
            console.error('agentguard: cannot create a panel', error);
            this.bodyPadding = 10;
            this.html = Agentguard.Html.block(`This panel could not be opened: ${error.message}`);
        }
        this.callParent();
    },
});

Ext.define('Agentguard.Tabs', {
    singleton: true,

    /**
     * @param {Ext.panel.Panel} config The PVE.panel.Config of a container, the datacenter or another resource.
     * @returns {Object[]}
     */
    tabsFor: function (config) {
        if (!Ext.state.Manager.get('GuiCap').vms['VM.Audit']) {
            return [];
        }
        const main = {
            xtype: 'agentguardTab',
            itemId: 'agentguard',
            title: 'agentguard',
            iconCls: 'fa fa-user-secret',
        };
        if (config.$className === 'PVE.dc.Config') {
            return [{ ...main, panelClass: 'Agentguard.Datacenter' }];
        }
        if (config.$className !== 'PVE.lxc.Config' || config.pveSelNode.data.template) {
            return [];
        }
        const child = (title, icon) => ({
            xtype: 'agentguardTab',
            itemId: `agentguard-${title.toLowerCase()}`,
            title,
            iconCls: `fa ${icon}`,
            groups: ['agentguard'],
            panelClass: `Agentguard.${title}`,
        });
        return [
            { ...main, panelClass: 'Agentguard.Overview', expandedOnInit: true },
            child('Activity', 'fa-list'),
            child('Policy', 'fa-sliders'),
            child('Changes', 'fa-files-o'),
            child('Runs', 'fa-play-circle'),
        ];
    },

    install: function () {
        const actions = {
            enable: 'Guard',
            disable: 'Disable Guard',
            verify: 'Verify Confinement',
            quarantine: 'Quarantine',
            release: 'Release from Quarantine',
            rollback: 'Roll Back',
            allow: 'Allow Traffic',
            revoke: 'Revoke Access',
            dismiss: 'Dismiss Pending Target',
            policy: 'Change Policy',
            diff: 'Compare with Snapshot',
        };
        const descriptions = Object.entries(actions).map(([action, text]) => [`agentguard-${action}`, ['CT', text]]);
        Proxmox.Utils.override_task_descriptions(Object.fromEntries(descriptions));

        Ext.override(PVE.panel.Config, {
            initComponent: function () {
                try {
                    const tabs = Agentguard.Tabs.tabsFor(this);
                    if (tabs.length > 0) {
                        this.items = [...this.items, ...tabs];
                    }
                } catch (error) {
                    console.error('agentguard: cannot add the tabs', error);
                }
                this.callParent();
            },
        });
    },
});

Agentguard.Tabs.install();
