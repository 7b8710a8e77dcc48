// Shows whether a container is confined, what it may reach, and the findings about its configuration.
Ext.define('Agentguard.Overview', {
    extend: 'Agentguard.Panel',
    xtype: 'agentguardOverview',

    /** The check costs more than the status, so it is repeated less often unless the state changes. */
    checkSeconds: 30,

    scrollable: 'y',
    layout: 'anchor',
    bodyPadding: 10,
    defaults: { anchor: '100%', border: true, margin: '0 0 10 0' },
    items: [
        { xtype: 'component', itemId: 'headline', border: false, padding: '5 0' },
        { xtype: 'agentguardPropertyGrid', itemId: 'properties', title: 'Status', disableSelection: true },
        { xtype: 'agentguardFindingsGrid', itemId: 'findings', title: 'Findings', minHeight: 110 },
    ],

    initComponent: function () {
        this.tbar = { defaultType: 'agentguardButton', items: this.createButtons() };
        this.callParent();
    },

    createButtons: function () {
        const isGuarded = () => this.guard?.guarded;
        const confirmTask = async (path, question, options) => {
            if (await Agentguard.Dialogs.confirm(question, options)) {
                await this.runTask(path);
            }
        };
        const name = `CT ${this.api.vmid}`;
        return [
            {
                text: 'Guard',
                iconCls: 'fa fa-shield',
                needs: ['VM.Config.Options', 'VM.Config.Network', 'VM.Snapshot'],
                applies: () => this.guard && (!isGuarded() || this.guard.kernel === 'unconfined'),
                perform: async () => {
                    const { profiles } = this.may('Sys.Modify') ? await this.api.get('/policy') : { profiles: [] };
                    this.openWindow('Agentguard.GuardWindow', { profiles });
                },
            },
            {
                text: 'Verify',
                iconCls: 'fa fa-check',
                needs: ['VM.Console'],
                applies: () => isGuarded() && this.guard.state === 'running' && !this.guard.quarantined,
                perform: () => this.openWindow('Agentguard.VerifyWindow', { isAdmin: this.may('Sys.Modify') }),
            },
            '-',
            {
                text: 'Quarantine',
                iconCls: 'fa fa-lock',
                needs: ['VM.PowerMgmt'],
                // A quarantine must remain possible while the status cannot be read.
                applies: () => !this.guard || (isGuarded() && !this.guard.quarantined),
                perform: () =>
                    confirmTask(
                        '/quarantine',
                        `Quarantine ${name}?\n\nThis blocks all its traffic, freezes it and takes a snapshot. ` +
                            'Only an administrator can release it.',
                    ),
            },
            {
                text: 'Release',
                iconCls: 'fa fa-unlock',
                needs: ['Sys.Modify'],
                applies: () => this.guard?.quarantined,
                perform: () =>
                    confirmTask('/release', `Release ${name}?\n\nIts processes will resume and regain network access.`),
            },
            {
                text: 'Roll Back',
                iconCls: 'fa fa-undo',
                needs: ['VM.Snapshot.Rollback'],
                applies: () => isGuarded() && this.guard.last_snapshot,
                perform: async () =>
                    this.openWindow('Agentguard.RollbackWindow', { snapshots: await this.api.snapshotChoices() }),
            },
            '-',
            {
                text: 'Disable',
                iconCls: 'fa fa-ban',
                needs: ['Sys.Modify'],
                applies: isGuarded,
                perform: () =>
                    confirmTask('/disable', `Stop guarding ${name}?\n\nIt will have access to your LAN immediately.`, {
                        dangerous: true,
                    }),
            },
        ];
    },

    fetchData: function () {
        return this.api.get('');
    },

    showData: function (status) {
        this.guard = status;
        this.check ??= { findings: [{ severity: 'note', message: 'Checking the configuration...' }] };
        this.showOverview(status, this.check);
        this.updateCheck();
    },

    /** Runs the check separately, so that a slow or failed check does not hide the status. */
    updateCheck: async function () {
        const state = [this.guard.guarded, this.guard.kernel, this.guard.quarantined].join();
        if (this.isChecking || (this.check.state === state && Date.now() < this.check.expires)) {
            return;
        }
        this.isChecking = true;
        try {
            this.check = { ...(await this.api.get('/check')), state, expires: Date.now() + this.checkSeconds * 1000 };
        } catch (error) {
            const message = `The configuration could not be checked: ${error.message}`;
            this.check = { findings: [{ severity: 'warn', message }], state, expires: Date.now() + 10 * 1000 };
        }
        this.isChecking = false;
        if (!this.destroyed) {
            this.showOverview(this.guard, this.check);
        }
    },

    /** @type {(status: Object, check: {verdict?: string, findings: Finding[]}) => void} */
    showOverview: function (status, check) {
        this.down('#headline').setHtml(Agentguard.Html.headline(this.summarize(status, check.verdict)));
        this.down('#properties').setHidden(!status.guarded);
        this.down('#properties').setProperties(status.guarded ? this.describe(status) : []);
        // The headline already says that the container is not guarded.
        const findings = check.findings.filter(({ id }) => id !== 'unguarded');
        this.down('#findings').setRows([...(status.guarded ? this.statusFindings(status) : []), ...findings]);
    },

    /** @type {(status: Object, verdict?: string) => {icon: string, title: string, text: string}} */
    summarize: function (status, verdict) {
        if (!status.guarded) {
            const outlook = {
                start: 'This container passes the checks, and can be guarded.',
                refuse: 'This container would not pass the checks. Fix the errors below before you guard it.',
            };
            return { icon: 'faded fa-shield', title: 'Not guarded', text: outlook[verdict] ?? '' };
        }
        const summary = Agentguard.Format.confinement(status);
        if (verdict === 'refuse') {
            const text = 'Its next start will be refused until you fix the errors below.';
            return status.kernel === 'idle' && !status.quarantined
                ? { icon: 'warning fa-shield', title: summary.title, text }
                : { ...summary, text: `${summary.text} ${text}` };
        }
        return summary;
    },

    /** @type {(status: Object) => Array} */
    describe: function (status) {
        const { Format } = Agentguard;
        const dropped = status.blocked && Object.values(status.blocked).reduce((sum, packets) => sum + packets, 0);
        const temporary = (status.expiring ?? []).map(
            ({ entry, inbound, expires }) => `${inbound ? 'Inbound ' : ''}${entry} (${Format.timeLeft(expires)})`,
        );
        const refusal = status.last_refusal;
        return [
            ['Egress mode', status.quarantined ? 'None during the quarantine' : Format.egress(status.egress)],
            ['Profile', status.profile],
            ['Allowed domains', status.domains.join(', ')],
            ['Allowed addresses', status.doors.join(', ') || 'None; the local network is blocked'],
            ['Inbound ports', status.inbound.join(', ') || 'None'],
            ['Temporary access', temporary],
            ['Secrets', status.secrets.join(', ')],
            ['Waivers', status.waivers],
            ['Own addresses', status.addresses.join(', ')],
            ['Blocked since start', status.blocked && Format.count(dropped, 'packet')],
            [
                'Proxmox firewall',
                status.proxmox_layer_off.map((reason) => `Not applied: ${reason}`).join('\n') || 'Applied',
            ],
            [
                'Last snapshot',
                status.last_snapshot ? `${status.last_snapshot} (${Format.time(status.last_snapshot_time)})` : 'None',
            ],
            ['Next snapshot', Format.time(status.next_snapshot_time)],
            ['Last refused start', refusal && [Format.time(refusal.time), refusal.text ?? '']],
        ];
    },

    /** @type {(status: Object) => Finding[]} */
    statusFindings: function (status) {
        const warning = (message, fix) => ({ severity: 'warn', message, fix });
        return [
            !status.service && warning('The agentguard service is not running.', 'systemctl start agentguard'),
            status.proxy_down,
            status.snapshot_problem && warning(`Scheduled snapshots are not being taken: ${status.snapshot_problem}`),
            ...status.full.map((effect) => warning(`In the last ten minutes, ${effect}`)),
        ].filter(Boolean);
    },
});
