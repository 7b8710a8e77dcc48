// Formats the API's values as plain text. A value that a newer node adds is shown as it is.
Ext.define('Agentguard.Format', {
    singleton: true,

    egressModes: {
        internet: 'Internet: every public address',
        learn: 'Learn: any name that it resolves',
        allowlist: 'Allowlist: the addresses of the allowed domains',
        strict: 'Strict: the allowed domains, checked by host name',
        none: 'None: no internet access',
    },

    confinements: {
        confined: {
            icon: 'good fa-shield',
            title: 'Confined',
            text: 'The kernel enforces the policy of this container.',
        },
        outdated: {
            icon: 'warning fa-shield',
            title: 'Confined by earlier rules',
            text: 'The policy or the configuration has changed, and the container runs under its last good rules.',
        },
        'cut-off': {
            icon: 'warning fa-chain-broken',
            title: 'Cut off',
            text: 'All network traffic of this container is blocked.',
        },
        unconfined: {
            icon: 'critical fa-exclamation-triangle',
            title: 'Not confined',
            text: 'The container is running without its rules. Click Guard to load them.',
        },
        idle: {
            icon: 'faded fa-shield',
            title: 'Stopped',
            text: 'The container will be confined when it starts.',
        },
    },

    /**
     * @param {{kernel: string, quarantined: boolean}} status
     * @returns {{icon: string, title: string, text: string}}
     */
    confinement: function ({ kernel, quarantined }) {
        // A quarantine must not hide that the rules are missing.
        if (quarantined && kernel !== 'unconfined') {
            return {
                icon: 'critical fa-lock',
                title: 'Quarantined',
                text: 'The container has no network access until it is released.',
            };
        }
        const unknown = {
            icon: 'faded fa-question-circle',
            title: 'Unknown',
            text: 'The node did not report a state.',
        };
        return this.confinements[kernel] ?? unknown;
    },

    /** @type {(mode: string) => string} */
    egress: function (mode) {
        return this.egressModes[mode] ?? mode;
    },

    /** @type {(keyword: string) => string} */
    keyword: (keyword) => Ext.String.capitalize(keyword.replaceAll('-', ' ')),

    /** @type {(epoch: ?number) => string} */
    time: (epoch) => (epoch ? Proxmox.Utils.render_timestamp(epoch) : ''),

    /** @type {(seconds: number) => string} */
    duration: (seconds) => (seconds < 1 ? '<1s' : Proxmox.Utils.format_duration_human(Math.round(seconds))),

    /** @type {(epoch: number) => string} */
    timeLeft: function (epoch) {
        const minutes = Math.round((epoch - Date.now() / 1000) / 60);
        return minutes < 1 ? 'less than a minute left' : `${this.duration(minutes * 60)} left`;
    },

    /** @type {(number: number, noun: string) => string} */
    count: (number, noun) => `${number} ${noun}${number === 1 ? '' : 's'}`,

    /** @type {(words: string[]) => string} */
    commandLine: (words) =>
        words.map((word) => (/^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`)).join(' '),
});
