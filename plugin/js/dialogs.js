// Opens Proxmox's message boxes and task windows. All arguments are plain text.
Ext.define('Agentguard.Dialogs', {
    singleton: true,

    /** @param {Error} error */
    showError: function (error) {
        Ext.Msg.alert(gettext('Error'), Agentguard.Html.block(error.message));
    },

    /**
     * @param {string} question
     * @param {{dangerous?: boolean}} [options] A dangerous action has a warning icon, and defaults to No.
     * @returns {Promise<boolean>}
     */
    confirm: function (question, { dangerous = false } = {}) {
        return new Promise((resolve) => {
            Ext.Msg.show({
                title: gettext('Confirm'),
                message: Agentguard.Html.block(question),
                icon: dangerous ? Ext.Msg.WARNING : Ext.Msg.QUESTION,
                buttons: Ext.Msg.YESNO,
                defaultFocus: dangerous ? 'no' : 'yes',
                callback: (button) => resolve(button === 'yes'),
            });
        });
    },

    /**
     * Asks before an entry opens part of the local network.
     * @param {number} vmid
     * @param {{entry: string, inbound?: boolean, duration?: string}} access
     * @returns {Promise<boolean>}
     */
    confirmLanAccess: function (vmid, { entry, inbound, duration }) {
        const access = inbound ? `accept connections on port ${entry}` : `reach ${entry}`;
        const period = duration ? `for ${duration}` : 'permanently';
        const warning = 'This can connect the agent with a host on your local network.';
        return this.confirm(`Allow CT ${vmid} to ${access} ${period}?\n\n${warning}`, { dangerous: true });
    },

    /**
     * @param {string} upid
     * @param {{showLog?: boolean, done: (success: boolean) => void}} options
     */
    showTask: function (upid, { showLog = false, done }) {
        Ext.create(showLog ? 'Proxmox.window.TaskViewer' : 'Proxmox.window.TaskProgress', {
            upid,
            taskDone: done,
        }).show();
    },
});
