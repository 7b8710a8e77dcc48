/** @typedef {{node: string, containers?: Object[], problem?: string, isLoading?: boolean}} NodeState */

// Shows the findings of `agentguard doctor` on one node.
Ext.define('Agentguard.Doctor', {
    extend: 'Agentguard.Panel',
    xtype: 'agentguardDoctor',

    nodeName: undefined,

    pollSeconds: 0,
    layout: 'fit',
    items: { xtype: 'agentguardFindingsGrid' },

    fetchPrivileges: () => Agentguard.Api.privileges('/'),

    fetchData: function () {
        return Agentguard.Api.request('GET', `/nodes/${this.nodeName}/agentguard/doctor`);
    },

    showData: function ({ findings }) {
        this.down('grid').setRows(findings);
    },
});

// Lists the guarded containers of all nodes.
Ext.define('Agentguard.Datacenter', {
    extend: 'Agentguard.Panel',
    xtype: 'agentguardDatacenter',

    pollSeconds: 10,
    layout: 'border',

    initComponent: function () {
        /** @type {Map<string, NodeState>} */
        this.nodes = new Map();
        this.items = [this.createContainersGrid(), this.createNodesGrid()];
        this.callParent();
        this.down('#containers').pressOnDoubleClick('open');
        this.down('#nodes').pressOnDoubleClick('doctor');
    },

    createContainersGrid: function () {
        const { Format } = Agentguard;
        const selected = () => this.down('#containers').selectedRow();
        return {
            xtype: 'agentguardGrid',
            itemId: 'containers',
            title: 'Guarded Containers',
            region: 'center',
            emptyMessage: 'No node has reported a guarded container. You can guard a container on its agentguard tab.',
            rowKey: ({ vmid }) => vmid,
            textColumns: [
                { header: 'ID', width: 80, text: ({ vmid }) => vmid },
                { header: 'Name', flex: 1, text: ({ name }) => name },
                { header: 'Node', width: 120, text: ({ node }) => node },
                {
                    header: 'State',
                    width: 200,
                    text: (container) => Format.confinement(container).title,
                    icon: (container) => Format.confinement(container).icon,
                },
                { header: 'Egress Mode', width: 120, text: ({ egress }) => Format.keyword(egress) },
                { header: 'Profile', width: 120, text: ({ profile }) => profile },
                {
                    header: 'Pending',
                    width: 90,
                    text: ({ pending }) => pending,
                    icon: ({ pending }) => (pending ? 'warning fa-bell' : 'faded fa-bell-o'),
                },
            ],
            tbar: [
                {
                    xtype: 'agentguardButton',
                    itemId: 'open',
                    text: 'Open',
                    applies: selected,
                    perform: () => this.openContainer(selected()),
                },
            ],
        };
    },

    createNodesGrid: function () {
        const selected = () => this.down('#nodes').selectedRow();
        const describe = ({ containers, problem }) =>
            problem ??
            (containers ? Agentguard.Format.count(containers.length, 'guarded container') : gettext('Loading...'));
        return {
            xtype: 'agentguardGrid',
            itemId: 'nodes',
            title: 'Nodes',
            region: 'south',
            height: '35%',
            split: true,
            rowKey: ({ node }) => node,
            textColumns: [
                { header: 'Node', width: 170, text: ({ node }) => node },
                {
                    header: 'Status',
                    flex: 1,
                    wrap: 'block',
                    text: describe,
                    icon: ({ containers, problem }) =>
                        problem ? 'warning fa-exclamation-triangle' : containers && 'good fa-check',
                },
            ],
            tbar: [
                {
                    xtype: 'agentguardButton',
                    itemId: 'doctor',
                    text: 'Run Doctor',
                    iconCls: 'fa fa-stethoscope',
                    needs: ['Sys.Modify'],
                    applies: selected,
                    perform: () => this.runDoctor(selected().node),
                },
            ],
        };
    },

    fetchPrivileges: () => Agentguard.Api.privileges('/'),

    fetchData: () => Agentguard.Api.request('GET', '/nodes'),

    /** Each node is queried separately, so that a slow node does not delay the others. */
    showData: function (members) {
        const names = members.map(({ node }) => node).sort();
        this.nodes = new Map(names.map((node) => [node, this.nodes.get(node) ?? { node }]));
        for (const { node, status } of members) {
            const state = this.nodes.get(node);
            if (status === 'offline') {
                Object.assign(state, { containers: undefined, problem: 'The node is offline.' });
            } else if (!state.isLoading) {
                this.loadNode(state);
            }
        }
        this.showNodes();
    },

    /** @param {NodeState} state */
    loadNode: async function (state) {
        state.isLoading = true;
        try {
            state.containers = await Agentguard.Api.request('GET', `/nodes/${state.node}/agentguard`);
            state.problem = undefined;
        } catch (error) {
            state.containers = undefined;
            state.problem = error.message;
        }
        state.isLoading = false;
        if (!this.destroyed) {
            this.showNodes();
        }
    },

    showNodes: function () {
        const nodes = [...this.nodes.values()];
        const containers = nodes.flatMap((state) => state.containers ?? []);
        this.down('#containers').setRows(containers.sort((first, second) => first.vmid - second.vmid));
        this.down('#nodes').setRows(nodes.map(({ node, containers, problem }) => ({ node, containers, problem })));
        this.updateButtons();
    },

    /** @param {{vmid: number, pending: number}} container */
    openContainer: function ({ vmid, pending }) {
        Ext.state.Manager.getProvider().set('lxctab', { value: pending ? 'agentguard-activity' : 'agentguard' });
        Ext.ComponentQuery.query('pveResourceTree')[0].selectById(`lxc/${vmid}`);
    },

    /** @param {string} nodeName */
    runDoctor: function (nodeName) {
        Ext.create('Ext.window.Window', {
            title: Agentguard.Html.encode(`Doctor: ${nodeName}`),
            width: 900,
            height: 500,
            modal: true,
            maximizable: true,
            layout: 'fit',
            items: { xtype: 'agentguardDoctor', nodeName },
        }).show();
    },
});
