// The base of all panels. It loads data while it is visible, shows the loading and error states, and enables buttons.
Ext.define('Agentguard.Panel', {
    extend: 'Ext.panel.Panel',
    xtype: 'agentguardPanel',

    border: false,

    /** @type {Agentguard.ContainerApi|undefined} */
    api: undefined,

    /** Whether the panel has nothing to show for an unguarded container. */
    needsGuard: false,

    /** The pause between updates in seconds, or 0 to load only once. Each request occupies a pvedaemon worker. */
    pollSeconds: 5,

    /** @type {string[]|undefined} */
    privileges: undefined,

    /** @type {() => Promise<*>} Loads the panel's data. */
    fetchData: undefined,

    /** @type {(data: *) => void} Displays the result of fetchData(). */
    showData: undefined,

    initComponent: function () {
        this.callParent();
        this.on('boxready', () => {
            this.body.mask(gettext('Loading...'), 'x-mask-loading');
            this.reload();
        });
        this.on('destroy', () => clearTimeout(this.pollTimer));
    },

    /** @returns {Promise<string[]>} */
    fetchPrivileges: function () {
        return this.api.privileges();
    },

    /** @type {(...needed: string[]) => boolean} */
    may: function (...needed) {
        return needed.every((name) => this.privileges?.includes(name));
    },

    /** Updates the panel now. If updates overlap, only the newest one is displayed. */
    reload: async function () {
        if (this.destroyed) {
            return;
        }
        clearTimeout(this.pollTimer);
        const update = (this.newestUpdate = Symbol());
        const isCurrent = () => !this.destroyed && this.newestUpdate === update;
        let failed = false;
        try {
            this.privileges ??= await this.fetchPrivileges();
            await this.requireGuard();
            const data = await this.fetchData();
            if (!isCurrent()) {
                return;
            }
            this.showData(data);
            this.body.unmask();
        } catch (error) {
            if (!isCurrent()) {
                return;
            }
            failed = true;
            this.isGuarded = false;
            this.body.mask(Agentguard.Html.block(error.message), 'pve-static-mask');
        }
        this.updateButtons();
        if (failed || this.pollSeconds) {
            this.schedulePoll(failed ? 10 : this.pollSeconds);
        }
    },

    requireGuard: async function () {
        if (this.needsGuard && !this.isGuarded) {
            this.isGuarded = (await this.api.get('')).guarded;
            if (!this.isGuarded) {
                throw new Error('This container is not guarded. You can guard it on the agentguard tab.');
            }
        }
    },

    /** @param {number} seconds */
    schedulePoll: function (seconds) {
        const poll = () => (document.hidden || !this.isVisible(true) ? this.schedulePoll(1) : this.reload());
        this.pollTimer = setTimeout(poll, seconds * 1000);
    },

    updateButtons: function () {
        for (const button of this.query('agentguardButton')) {
            button.setDisabled(!(this.may(...button.needs) && button.applies()));
        }
    },

    /**
     * Starts a task, shows its progress or log, and updates the panel when it ends.
     * @param {string} path
     * @param {Object} [params]
     * @param {{showLog?: boolean}} [options]
     */
    runTask: async function (path, params, options) {
        const upid = await this.api.post(path, params);
        Agentguard.Dialogs.showTask(upid, { ...options, done: () => this.reload() });
    },

    /**
     * Opens an Agentguard.TaskWindow, and updates the panel when its task ends.
     * @param {string} className
     * @param {Object} [config]
     */
    openWindow: function (className, config) {
        Ext.create(className, { api: this.api, taskDone: () => this.reload(), ...config }).show();
    },
});
