/*
 * Converts text to HTML. The agent chooses much of the text in the panels, and Proxmox's UI has no content security
 * policy. All markup is therefore built in this file, and every other file handles plain text only.
 *
 * Do not enable strict mode in any of these files, because it breaks ExtJS's callParent().
 */
Ext.define('Agentguard.Html', {
    singleton: true,

    /**
     * Encodes text. Characters that change the direction of text are shown as escapes, since they can disguise a name.
     * @param {string|number} text
     * @returns {string}
     */
    encode: function (text) {
        const escape = (character) => `\\u{${character.codePointAt(0).toString(16)}}`;
        return Ext.htmlEncode(String(text).replace(/\p{Bidi_Control}/gu, escape));
    },

    /**
     * Encodes text that may have several lines or long words.
     * @param {string} text
     * @returns {string}
     */
    block: function (text) {
        return `<span style="white-space: pre-wrap; overflow-wrap: anywhere">${this.encode(text)}</span>`;
    },

    /**
     * Encodes commands or their output.
     * @param {string} text
     * @returns {string}
     */
    code: function (text) {
        return `<span style="font-family: monospace">${this.block(text)}</span>`;
    },

    /**
     * @param {string} classes Font Awesome and colour classes.
     * @returns {string}
     */
    icon: function (classes) {
        return `<i class="fa fa-fw ${this.encode(classes)}"></i> `;
    },

    /**
     * Returns the attribute for a tooltip. It is decoded twice: once as an attribute, and once as the tooltip's HTML.
     * @param {string} text
     * @returns {string}
     */
    tooltipAttribute: function (text) {
        return `data-qtip="${Ext.htmlEncode(this.block(text))}"`;
    },

    /**
     * @param {{icon: string, title: string, text: string}} summary
     * @returns {string}
     */
    headline: function ({ icon, title, text }) {
        return `<div style="display: flex; align-items: center; gap: 10px">
            ${this.icon(`fa-3x ${icon}`)}
            <div><h3 style="margin: 0 0 4px">${this.encode(title)}</h3>${this.block(text)}</div>
        </div>`;
    },
});
