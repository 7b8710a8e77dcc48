/**
 * A failed request. The message and the parameter errors are plain text.
 * @typedef {Error & {status: number, errors: Object<string, string>}} ApiError
 */

// Sends requests to Proxmox's API.
Ext.define('Agentguard.Api', {
    singleton: true,

    /**
     * @param {string} method
     * @param {string} url
     * @param {Object} [params]
     * @returns {Promise<*>} The response's data. Rejects with an {@link ApiError}.
     */
    request: function (method, url, params) {
        return new Promise((resolve, reject) => {
            Proxmox.Utils.API2Request({
                method,
                url,
                params,
                success: (response) => resolve(response.result.data),
                failure: (response) => reject(this.toError(response, url)),
            });
        });
    },

    /** @type {(response: Object, url: string) => ApiError} */
    toError: function (response, url) {
        const status = Number(response.result?.status ?? response.status);
        const errors = response.result?.errors ?? {};
        let message = response.result?.message?.trim();
        if (status === 501) {
            const node = url.split('/')[2];
            message = `The package agentguard-plugin is not installed on node ${node}, or needs an upgrade.`;
        } else if (response.timedout) {
            message = 'The node did not answer in time.';
        } else if (!message) {
            message = status ? `Connection error ${status}: ${response.statusText}` : 'The node cannot be reached.';
        }
        return Object.assign(new Error([message, ...Object.values(errors)].join('\n')), { status, errors });
    },

    /**
     * Returns the user's privileges. Proxmox's GuiCap cannot be used, because it merges those of all containers.
     * @param {string} path
     * @returns {Promise<string[]>}
     */
    privileges: async function (path) {
        const permissions = await this.request('GET', '/access/permissions', { path });
        // Each value only says whether the privilege propagates.
        return Object.keys(permissions[path] ?? {});
    },
});

// The routes of one container.
Ext.define('Agentguard.ContainerApi', {
    /** @param {{node: string, vmid: number}} container */
    constructor: function ({ node, vmid }) {
        this.vmid = vmid;
        this.containerUrl = `/nodes/${node}/lxc/${vmid}`;
        this.url = `${this.containerUrl}/agentguard`;
    },

    /** @type {(path: string, params?: Object) => Promise<*>} */
    get: function (path, params) {
        return Agentguard.Api.request('GET', this.url + path, params);
    },

    /** @type {(path: string, params?: Object) => Promise<string>} */
    post: function (path, params) {
        return Agentguard.Api.request('POST', this.url + path, params);
    },

    /** @type {(path: string, params: Object) => Promise<string>} */
    put: function (path, params) {
        return Agentguard.Api.request('PUT', this.url + path, params);
    },

    /**
     * Returns the privileges on the container. Sys.Modify counts only if it is held on the root path.
     * @returns {Promise<string[]>}
     */
    privileges: async function () {
        const [own, root] = await Promise.all(
            [`/vms/${this.vmid}`, '/'].map((path) => Agentguard.Api.privileges(path)),
        );
        return [...own.filter((name) => name.startsWith('VM.')), ...root.filter((name) => name === 'Sys.Modify')];
    },

    /**
     * Returns the complete snapshots, newest first, as the choices of a selector.
     * @returns {Promise<Choice[]>}
     */
    snapshotChoices: async function () {
        const snapshots = await Agentguard.Api.request('GET', `${this.containerUrl}/snapshot`);
        return snapshots
            .filter(({ name, snapstate }) => name !== 'current' && !snapstate)
            .sort((first, second) => second.snaptime - first.snaptime)
            .map(({ name, snaptime }) => [name, `${name} (${Agentguard.Format.time(snaptime)})`]);
    },
});
