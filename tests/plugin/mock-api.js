// Serves the test page, and a mock of the plugin's routes, on the loopback interface.
const fs = require('node:fs');
const http = require('node:http');
const path = require('node:path');
const { text: readBody } = require('node:stream/consumers');

const extjs = path.join(path.dirname(require.resolve('extjs-gpl/package.json')), 'build');
const sources = path.join(__dirname, '../../plugin/js');
const read = (...parts) => fs.readFileSync(path.join(...parts), 'utf8');

const files = {
    '/': `<!DOCTYPE html><meta charset="utf-8">
        <link rel="stylesheet" href="/ext/classic/theme-crisp/resources/theme-crisp-all.css">
        <script src="/ext/ext-all.js"></script>
        <script src="/proxmox.js"></script>
        <script src="/agentguard.js"></script>`,
    '/proxmox.js': read(__dirname, 'proxmox-stand-in.js'),
    '/agentguard.js': read(sources, 'files')
        .trim()
        .split('\n')
        .map((name) => read(sources, name))
        .join(''),
};

/** A route's error. Proxmox reports most errors in the body, and some in the HTTP status. */
class Failure {
    constructor(status, message, { errors, inHttpStatus = false } = {}) {
        Object.assign(this, { status, message, errors, inHttpStatus });
    }
}

class MockApi {
    /** The results by "METHOD PATH", where ~ stands for CT 101's routes. A function receives the parameters. */
    routes = {};

    /** The requests that were received, as [route, parameters]. */
    requests = [];

    async start() {
        this.server = http.createServer((request, response) => this.respond(request, response));
        await new Promise((resolve) => this.server.listen(0, '127.0.0.1', resolve));
        return `http://127.0.0.1:${this.server.address().port}/`;
    }

    stop() {
        this.server.closeAllConnections();
        this.server.close();
    }

    /** Returns the requests that started a task. */
    get changes() {
        return this.requests.filter(([route]) => !route.startsWith('GET'));
    }

    async respond(request, response) {
        const url = new URL(request.url, 'http://127.0.0.1');
        if (!url.pathname.startsWith('/api2/extjs/')) {
            return this.serveFile(url.pathname, response);
        }
        const query = request.method === 'GET' ? url.searchParams : new URLSearchParams(await readBody(request));
        query.delete('_dc');
        const parameters = Object.fromEntries(query);
        const shortPath = url.pathname.replace('/api2/extjs', '').replace('/nodes/pve1/lxc/101/agentguard', '~');
        const route = `${request.method} ${shortPath}`;
        this.requests.push([route, parameters]);

        const fallback = request.method === 'GET' ? new Failure(501, 'not implemented') : `UPID:${shortPath}`;
        const handler = this.routes[route] ?? fallback;
        const data = typeof handler === 'function' ? await handler(parameters) : handler;
        if (data instanceof Failure && data.inHttpStatus) {
            return response.writeHead(data.status, data.message).end();
        }
        response.end(JSON.stringify(data instanceof Failure ? { success: 0, ...data } : { success: 1, data }));
    }

    serveFile(name, response) {
        const file = path.join(extjs, name.replace('/ext/', ''));
        if (name.startsWith('/ext/') && fs.existsSync(file)) {
            response.setHeader('Content-Type', name.endsWith('.css') ? 'text/css' : 'application/octet-stream');
            return response.end(fs.readFileSync(file));
        }
        response.writeHead(files[name] ? 200 : 404).end(files[name]);
    }
}

module.exports = { Failure, MockApi };
